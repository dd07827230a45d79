"""A study as independent streams of cases."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from medtta.config.study import Config, MethodSpec, Reset
from medtta.data.cohorts.case import Case
from medtta.runs.plan.fingerprints import Fingerprints, digest
from medtta.runs.store.folder import Slot

Cohort = Mapping[str, Sequence[Case]]


@dataclass(frozen=True)
class Lane:
    """One method under one seed."""

    method: MethodSpec
    seed: int
    name: str


@dataclass(frozen=True)
class Visit:
    """One case's turn in a stream."""

    case: Case
    round: int
    slot: Slot
    inputs: dict[str, str]

    def added_to(self, history: str) -> str:
        """The digest of what a method has learnt from, once it has seen this scan too."""
        return digest(history, self.inputs)


@dataclass(frozen=True)
class Stream:
    """Cases for one adapter, in order. Streams share nothing, so any process can run any one."""

    lane: Lane
    reset: Reset
    visits: tuple[Visit, ...]

    @property
    def carries_state(self) -> bool:
        return self.reset != "case"

    def pieces(self) -> list[Self]:
        """The smallest parts that can run apart."""
        if self.carries_state:
            return [self]
        return [replace(self, visits=(visit,)) for visit in self.visits]


@dataclass(frozen=True)
class Plan:
    rows: list[tuple[Lane, list[Visit]]]
    """What cases.csv lists."""
    streams: list[Stream]
    """What is computed: each slot once."""

    def slots_by_case(self) -> Iterator[tuple[Case, list[Slot]]]:
        groups: dict[tuple[str, str], tuple[Case, list[Slot]]] = {}
        for stream in self.streams:
            for visit in stream.visits:
                key = visit.slot.site, visit.slot.case
                groups.setdefault(key, (visit.case, []))[1].append(visit.slot)
        return iter(groups.values())


def lanes(config: Config) -> list[Lane]:
    several = len(config.seeds) > 1
    return [
        Lane(method, seed, f"{method.label}.seed{seed}" if several else method.label)
        for method in config.methods
        for seed in config.seeds
    ]


def site_order(config: Config, seed: int) -> list[tuple[str, int]]:
    """Each (site, round) in turn. A shuffle is drawn anew for each round."""
    return [
        (site, round_)
        for round_ in range(1, config.rounds + 1)
        for site in _ordered(list(config.sites), config, seed, round_)
    ]


def _ordered(sites: list[str], config: Config, seed: int, round_: int) -> list[str]:
    if config.site_order == "listed":
        return sites
    # Of the random module, only random() is promised to repeat in every version of Python.
    return sorted(sites, key=lambda site: random.Random(f"{seed}/{round_}/{site}").random())


def plan(
    config: Config, cohort: Cohort, resets: Mapping[str, Reset], fingerprints: Fingerprints
) -> Plan:
    rows, streams = [], []
    for lane in lanes(config):
        reset = resets[lane.method.label]
        visits = list(_visits(config, cohort, lane, reset, fingerprints))
        rows.append((lane, visits))
        streams += _streams(lane, reset, visits)
    return Plan(rows, streams)


def _visits(
    config: Config, cohort: Cohort, lane: Lane, reset: Reset, fingerprints: Fingerprints
) -> Iterator[Visit]:
    """Where a reset comes between rounds, each would repeat the last, so they share a slot."""
    inputs = fingerprints.shared | fingerprints.of_method(lane.method, lane.seed)
    for site, round_ in site_order(config, lane.seed):
        earlier_round = round_ if reset == "never" and round_ < config.rounds else None
        for case in cohort[site]:
            slot = Slot(lane.name, site, case.name, earlier_round)
            yield Visit(case, round_, slot, inputs | fingerprints.of_case(case))


def _streams(lane: Lane, reset: Reset, visits: Sequence[Visit]) -> list[Stream]:
    groups: dict[str, dict[Slot, Visit]] = {}
    for visit in visits:
        groups.setdefault(visit.slot.site if reset == "site" else "", {})[visit.slot] = visit
    return [Stream(lane, reset, tuple(group.values())) for group in groups.values()]

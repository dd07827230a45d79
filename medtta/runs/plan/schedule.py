"""A study as independent streams of cases."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from medtta.config.study import Reset
from medtta.data.cohorts.case import Case
from medtta.runs.plan.fingerprints import Fingerprints, digest
from medtta.runs.plan.resolving import Method, Plan

Cohort = Mapping[str, Sequence[Case]]


class Lane(NamedTuple):
    """One method under one seed."""

    method: Method
    seed: int
    name: str
    """The method's label, with `.seed<N>` where there are several seeds."""


class Slot(NamedTuple):
    """The place of one result in a run's folder."""

    lane: str
    site: str
    case: str
    earlier_round: int | None = None
    """None for the last round, whose masks are the ones that users see."""


@dataclass(frozen=True)
class Visit:
    """One case's turn in a lane: a row of cases.csv."""

    lane: Lane
    reset: Reset
    position: int
    case: Case
    round: int
    slot: Slot
    inputs: dict[str, str]
    code: dict[str, str]

    def added_to(self, history: str) -> str:
        """The digest of what a method has learnt from, once it has seen this scan too."""
        return history if self.reset == "case" else digest(history, self.inputs)


def lanes(methods: Iterable[Method], seeds: Sequence[int]) -> list[Lane]:
    return [
        Lane(method, seed, f"{method.label}.seed{seed}" if seeds[1:] else method.label)
        for method in methods
        for seed in seeds
    ]


def site_order(plan: Plan, seed: int) -> list[tuple[str, int]]:
    """Each (site, round) in turn. A shuffle is drawn anew for each round."""
    turns = [(site, round_) for round_ in range(1, plan.rounds + 1) for site in plan.sites]
    if plan.shuffled:
        # Of the random module, only random() is promised to repeat in every version of Python.
        turns.sort(
            key=lambda turn: (turn[1], random.Random(f"{seed}/{turn[1]}/{turn[0]}").random())
        )
    return turns


def visits_of(
    plan: Plan, cohort: Cohort, resets: Mapping[str, Reset], fingerprints: Fingerprints
) -> Iterator[Visit]:
    """Where a reset comes between rounds, each would repeat the last, so they share a slot."""
    for lane in lanes(plan.methods, plan.seeds):
        reset = resets[lane.method.label]
        inputs = fingerprints.shared | fingerprints.of_method(lane.method, lane.seed)
        order, code = site_order(plan, lane.seed), fingerprints.code_of(lane.method)
        turns = ((case, round_) for site, round_ in order for case in cohort[site])
        for position, (case, round_) in enumerate(turns):
            earlier_round = round_ if reset == "never" and round_ < plan.rounds else None
            slot = Slot(lane.name, case.site, case.name, earlier_round)
            yield Visit(
                lane, reset, position, case, round_, slot, inputs | fingerprints.of_case(case), code
            )


def streams_of(visits: Iterable[Visit], *, split: bool = False) -> list[list[Visit]]:
    """Visits for one adapter, in order and each slot once. Any process can run any stream.

    With `split`, a case that depends on no other is a stream by itself.
    """
    streams: dict[tuple[object, ...], dict[Slot, Visit]] = {}
    for visit in visits:
        shared_parts = {"never": 1, "site": 2, "case": 3 if split else 1}[visit.reset]
        streams.setdefault(visit.slot[:shared_parts], {})[visit.slot] = visit
    return [list(stream.values()) for stream in streams.values()]

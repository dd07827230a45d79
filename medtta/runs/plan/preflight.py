"""Trying every method on the first usable scan, so that a study fails before any work."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from medtta.adapter.base import Adapter
from medtta.adapter.calibration import Calibration
from medtta.config.study import Config, MethodSpec, Reset
from medtta.data.cohorts.case import Case
from medtta.data.preprocessing.prepared import Prepared
from medtta.errors import InputError
from medtta.models.outputs import Output
from medtta.names import class_name
from medtta.runs.failures import blamed_on
from medtta.runs.plan.schedule import Cohort
from medtta.runs.plan.setup import Setup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classes:
    """The structures that a study's masks hold."""

    names: dict[int, str]
    """Every label that the network can draw."""
    scored: dict[int, str]
    """Those that the config names, or all of them where it names none."""
    overlapping: bool


@dataclass(frozen=True)
class Tryout:
    """What trying a method showed."""

    reset: Reset
    settings: dict[str, Any]
    """With every default filled in."""
    notes: list[str]


def first_usable(setup: Setup, cohort: Cohort) -> tuple[Prepared, Output]:
    """A bad scan fails alone, later; only a study without one usable scan is refused."""
    errors = []
    for case in _cases(cohort):
        try:
            prepared = setup.read(case).prepared
            with blamed_on(case):
                return prepared, setup.output(prepared)
        except InputError as error:
            errors.append(str(error))
    others = f"\nNone of the other {len(errors) - 1} scan(s) can be used either."
    raise InputError(errors[0] + (others if errors[1:] else ""))


def classes_of(setup: Setup, prepared: Prepared, output: Output) -> Classes:
    highest = output.channels - (output.kind == "softmax")
    values = sorted(set(prepared.painted)) or list(range(1, highest + 1))
    given = setup.classes or {}
    if impossible := sorted(set(given) - set(values)):
        raise InputError(
            f"`classes` names the label {impossible[0]}, but the network draws only {values}. "
            "Use its numbers here, and a site's `label_map` for labels that are numbered otherwise."
        )
    names = {value: given.get(value, class_name(value)) for value in values}
    overlapping = output.kind == "sigmoid" and output.channels > 1 and not prepared.painted
    setup.config.evaluation.check(names)
    return Classes(names, given or names, overlapping)


def try_methods(
    setup: Setup, cohort: Cohort, prepared: Prepared, calibration: Path | Calibration | None
) -> dict[str, Tryout]:
    config = setup.config
    trials = {}
    for method in config.methods:
        try:
            adapter = setup.adapter(method, calibration=calibration)
            adapter.inspect(prepared.slices)
            reset = _reset_of(config, method, adapter)
            idle = adapter.idle_reason(adapter.as_case(prepared.slices))
            if idle and _meets_each_case_afresh(config, cohort, reset):
                _refuse_if_always_idle(adapter, _volumes(setup, cohort), idle)
        except InputError as error:
            raise InputError(f"Method {method.label}: {error}") from error
        settings = adapter.settings.model_dump(mode="json") | {"reset": reset}
        trials[method.label] = Tryout(reset, settings, list(adapter.notes))
        for note in adapter.notes:
            logger.warning("%s: %s", method.label, note)
    return trials


def _reset_of(config: Config, method: MethodSpec, adapter: Adapter[Any]) -> Reset:
    if adapter.learns:
        return method.reset or config.reset or "site"
    if method.reset not in (None, "case"):
        logger.warning(
            "%s: treats each case on its own, so `reset: %s` changes nothing.",
            method.label,
            method.reset,
        )
    return "case"


def _meets_each_case_afresh(config: Config, cohort: Cohort, reset: Reset) -> bool:
    sizes = [len(cases) for cases in cohort.values()]
    return {"case": 1, "site": max(sizes), "never": sum(sizes) * config.rounds}[reset] == 1


def _refuse_if_always_idle(adapter: Adapter[Any], volumes: Iterator[Tensor], why: str) -> None:
    if all(adapter.idle_reason(adapter.as_case(volume)) for volume in volumes):
        raise InputError(f"would give every case the mask of `source`, because {why}.")


def _volumes(setup: Setup, cohort: Cohort) -> Iterator[Tensor]:
    for case in _cases(cohort):
        with suppress(InputError):
            yield setup.read(case).prepared.slices


def _cases(cohort: Cohort) -> Iterator[Case]:
    return (case for cases in cohort.values() for case in cases)

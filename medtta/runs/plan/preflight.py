"""Trying every method on the first usable scan, so that a study fails before any work."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from medtta.adapter.base import Adapter
from medtta.adapter.calibration import Calibration
from medtta.config.study import Reset
from medtta.data.cohorts.case import Case
from medtta.errors import InputError
from medtta.models.outputs import Output
from medtta.names import class_name, file_safe
from medtta.preprocessing.prepared import Prepared
from medtta.runs.plan.resolving import Method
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
    assumed: bool
    """Whether nothing says which labels the network's channels stand for."""
    ignored: tuple[int, ...]
    """The values that mark unlabelled voxels, where the model names any."""

    @property
    def with_own_files(self) -> list[str]:
        return list(self.names.values()) if self.overlapping else []

    def check_file_names(self, cases: Iterable[Case]) -> None:
        """Refuse the cases of a site if two masks would share a `<case>_<class>` file."""
        owners: dict[str, str] = {}
        for case, name in product(cases, self.with_own_files):
            stem, mask = f"{case.name}_{file_safe(name)}", f"the class {name} of {case.name}"
            if stem.casefold() in owners:
                raise InputError(
                    f"Site {case.site}: {owners[stem.casefold()]} and {mask} would both be saved "
                    f"as {stem}. Rename one of the cases, or one of the `classes`."
                )
            owners[stem.casefold()] = mask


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
    for case in chain(*cohort.values()):
        try:
            return setup.probe(case)
        except InputError as error:
            errors.append(str(error))
    others = f"\nNone of the other {len(errors) - 1} scan(s) can be used either."
    raise InputError(errors[0] + (others if errors[1:] else ""))


def classes_of(setup: Setup, prepared: Prepared, output: Output) -> Classes:
    channel_labels = prepared.channel_labels.fitted(output.kind, output.channels)
    values = channel_labels.labels
    given = setup.classes or {}
    if impossible := sorted(set(given) - set(values)):
        raise InputError(
            f"`classes` names the label {impossible[0]}, but the network draws only {values}. "
            "Use its numbers here, and a site's `label_map` for labels that are numbered otherwise."
        )
    names = {value: given.get(value, class_name(value)) for value in values}
    return Classes(
        names,
        given or names,
        channel_labels.overlapping(output.kind),
        not prepared.channel_labels.drawn,
        prepared.ignored,
    )


def try_method(
    method: Method,
    setup: Setup,
    calibration: Path | Calibration | None,
    probe: Prepared,
    cohort: Cohort,
    rounds: int,
) -> Tryout:
    sizes = [len(cases) for cases in cohort.values()]
    longest_stream = {"case": 1, "site": max(sizes), "never": sum(sizes) * rounds}
    try:
        adapter = setup.adapter(method, calibration=calibration)
        adapter.inspect(probe.slices)
        reset = method.reset if adapter.learns else "case"
        idle = adapter.idle_reason(adapter.as_case(probe.slices))
        if idle and longest_stream[reset] == 1 and _always_idle(adapter, setup, cohort):
            raise InputError(f"would give every case the mask of `source`, because {idle}.")
    except InputError as error:
        raise InputError(f"Method {method.label}: {error}") from error
    if method.own_reset and method.reset != reset:
        message = "%s: treats each case on its own, so `reset: %s` changes nothing."
        logger.warning(message, method.label, method.reset)
    for note in adapter.notes:
        logger.warning("%s: %s", method.label, note)
    settings = adapter.settings.model_dump(mode="json") | {"reset": reset}
    return Tryout(reset, settings, list(adapter.notes))


def _always_idle(adapter: Adapter[Any], setup: Setup, cohort: Cohort) -> bool:
    for case in chain(*cohort.values()):
        with suppress(InputError):
            if not adapter.idle_reason(adapter.as_case(setup.read(case).prepared.slices)):
                return False
    return True

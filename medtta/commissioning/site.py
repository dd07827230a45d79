"""A site's scans and labels, checked once and then read whenever they are needed."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from medtta.commissioning.labels import with_gaps_marked
from medtta.commissioning.roles import Roles, without_copies
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.runs.failures import blamed_on
from medtta.runs.plan import preflight
from medtta.runs.plan.fingerprints import ChangedError, digest_label, digest_scan
from medtta.runs.plan.setup import Scan, Setup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surveyed:
    grid: Grid
    slice_axis: int
    mask_suffix: str
    scan_digest: str
    label_digest: str


class SiteScans:
    """A bad scan is left out, and a bad label ignored. `problems` says which."""

    def __init__(
        self,
        setup: Setup,
        cases: Sequence[Case],
        source_scans: Collection[str],
        keep_aside: int | None,
        seed: int,
    ) -> None:
        self._setup, self.found = setup, len(cases)
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.surveyed: dict[str, Surveyed] = {}
        probe, self.output = preflight.first_usable(setup, {"": list(cases)})
        self.classes = preflight.classes_of(setup, probe, self.output)
        self.classes.check_file_names(cases)
        self.pictures = setup.baseline.as_case(probe.slices).is_picture
        self._content = cache(digest_scan)
        distinct = without_copies(cases, self._content)
        if copies := len(cases) - len(distinct):
            self.notes.append(f"{copies} scan(s) were copies of others, and were left out.")
        if seen := {c for c in distinct if c.label and self._content(c) in source_scans}:
            self.notes.append(f"{len(seen)} label(s) were not used: their scans are source scans.")
        distinct = [replace(case, label=None) if case in seen else case for case in distinct]
        roles = Roles.of(distinct, len(probe.slices), keep_aside, seed)
        self.working = self._usable(roles.working)
        self.kept_aside = [case for case in self._usable(roles.kept_aside) if case.label]
        if not self.working:
            raise InputError(
                f"Site {cases[0].site}: no usable scan is left to work with. "
                + (self.problems[0] if self.problems else "Lower --keep-aside.")
            )

    def read(self, case: Case) -> Scan:
        scan = self._setup.read(case)
        if digest_scan(case) != self.surveyed[case.name].scan_digest:
            raise ChangedError.of(case.images[0])
        return scan

    def label(self, case: Case, predicted: Mask | None, organs: bool) -> Mask:
        """`predicted` helps to tell a label that was left unfinished from a small structure."""
        surveyed = self.surveyed[case.name]
        label = case.read_label(surveyed.grid, self._setup.classes).ignoring(self.classes.ignored)
        if digest_label(case) != surveyed.label_digest:
            raise ChangedError.of(case.label)
        predicted = predicted or Mask(np.zeros(label.grid.shape, np.uint8), label.grid)
        return with_gaps_marked(label, predicted, surveyed.slice_axis, organs)

    def report(self, problem: str) -> None:
        logger.warning("%s", problem)
        self.problems.append(problem)

    def _usable(self, cases: Sequence[Case]) -> list[Case]:
        return [usable for case in cases if (usable := self._survey(case))]

    def _survey(self, case: Case) -> Case | None:
        scan_digest, label_digest = self._content(case), digest_label(case)
        try:
            scan = self._setup.read(case)
            with blamed_on(case):
                self._setup.output(scan.prepared)
        except InputError as error:
            self.report(f"{error} The scan was left out.")
            return None
        grid, axis = scan.prepared.grid, scan.prepared.axes.order[0]
        self.surveyed[case.name] = Surveyed(grid, axis, scan.mask_suffix, scan_digest, label_digest)
        try:
            if case.label:
                label = case.read_label(grid, self._setup.classes)
                with blamed_on(case):
                    self._setup.example(scan.prepared, label)
        except InputError as error:
            self.report(f"{error} The label was not used.")
            return replace(case, label=None)
        return case

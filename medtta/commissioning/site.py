"""A site's scans and labels, checked once and then read whenever they are needed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from medtta.commissioning.roles import Roles, bounded_sample, without_copies
from medtta.data.cohorts.case import Case, Signature, as_one_patient
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.runs.failures import blamed_on, reading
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
    signature: Signature
    label_values: tuple[int, ...] = ()


class SiteScans:
    """A bad scan is left out, and a bad label ignored. `problems` says which."""

    def __init__(
        self,
        setup: Setup,
        cases: Sequence[Case],
        source_signs: Callable[[], np.ndarray],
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
        self.channel_labels = probe.channel_labels.fitted(self.output.kind, self.output.channels)
        self.pictures = setup.baseline.as_case(probe.slices).is_picture
        self._content = cache(digest_scan)
        distinct = without_copies(cases, self._content)
        if copies := len(cases) - len(distinct):
            self.notes.append(f"{copies} scan(s) were copies of others, and were left out.")
        # Taken without regard to labels, so that adding one leaves the sample as it was.
        sample = set(bounded_sample(distinct, len(probe.slices)))
        wanted = [case for case in distinct if case.label or case in sample]
        usable = [usable for case in wanted if (usable := self._survey(case))]
        if usable:
            usable = self._without_source_labels(self._by_true_patient(usable), source_signs)
        roles = Roles.of(usable, keep_aside, seed)
        self.working, self.kept_aside = roles.working, roles.kept_aside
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

    def label(self, case: Case) -> Mask:
        surveyed = self.surveyed[case.name]
        label = case.read_label(surveyed.grid, self.classes.scored).ignoring(self.classes.ignored)
        if digest_label(case) != surveyed.label_digest:
            raise ChangedError.of(case.label)
        return label

    def report(self, problem: str) -> None:
        if problem not in self.problems:
            logger.warning("%s", problem)
            self.problems.append(problem)

    def _by_true_patient(self, cases: Sequence[Case]) -> list[Case]:
        joined = as_one_patient(cases, [self.surveyed[case.name].signature for case in cases])
        self.notes += [
            f"{new.name} counts as a scan of {new.patient}, since the two patients share a scan."
            for old, new in zip(cases, joined, strict=True)
            if old.patient != new.patient
        ]
        return joined

    def _without_source_labels(
        self, cases: Sequence[Case], source_signs: Callable[[], np.ndarray]
    ) -> list[Case]:
        """The network has been trained on those, so they cannot score it."""
        seen = {
            case
            for case in cases
            if case.label and self.surveyed[case.name].signature.matches(source_signs()).any()
        }
        if seen:
            self.notes.append(f"{len(seen)} label(s) were not used: their scans are source scans.")
        return [replace(case, label=None) if case in seen else case for case in cases]

    def _survey(self, case: Case) -> Case | None:
        digests = self._content(case), digest_label(case)
        try:
            signature, scan = signature_of(case), self._setup.read(case)
            with blamed_on(case):
                self._setup.output(scan.prepared)
        except InputError as error:
            self.report(f"{error} The scan was left out.")
            return None
        grid, axis = scan.prepared.grid, scan.prepared.axes.order[0]
        found = Surveyed(grid, axis, scan.mask_suffix, *digests, signature)
        self.surveyed[case.name] = found
        try:
            if case.label:
                with reading(case.label):
                    label = self.label(case)
                with blamed_on(case):
                    self._setup.example(scan.prepared, label)
                self.surveyed[case.name] = replace(found, label_values=tuple(label.values()))
        except ChangedError:
            raise
        except InputError as error:
            self.report(f"{error} The label was not used.")
            return replace(case, label=None)
        return case


def signature_of(case: Case) -> Signature:
    with reading(case.images[0]):
        return Signature.of(case.read_scan())

"""What every site starts from: the config's methods, its calibration and its source scans."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from medtta import __version__
from medtta.adapter.calibration import Calibration
from medtta.commissioning.choosing import DEFAULT
from medtta.commissioning.fine_tuning import TUNED
from medtta.commissioning.roles import bounded_sample
from medtta.commissioning.site import signature_of
from medtta.commissioning.trials import CandidateModel
from medtta.data.cohorts.case import Case, signs_of
from medtta.data.cohorts.sites import find_cases
from medtta.errors import InputError
from medtta.models.hardware import choose_device
from medtta.runs.calibrating import calibration_files
from medtta.runs.execution.workbench import load_calibration
from medtta.runs.plan.fingerprints import Fingerprints, digest, digest_label, digest_scan
from medtta.runs.plan.resolving import Method, Plan
from medtta.runs.plan.setup import Setup, SourceCases


class StartingPoint:
    def __init__(self, plan: Plan) -> None:
        self.methods, self.seed = _with_default(plan.methods), plan.seeds[0]
        self._fingerprints = Fingerprints(plan.setup, self.methods)
        self.setup = Setup(plan.setup)
        self._fingerprints.loaded(self.setup.model.network)

    def candidates(self, cache: Path) -> list[CandidateModel]:
        prints = self._fingerprints
        found = load_calibration(calibration_files(self.setup, self.methods, prints, cache))
        calibration = Calibration.load(found) if isinstance(found, Path) else found or Calibration()
        device = choose_device(self.setup.spec.device).type
        shared = digest(__version__, prints.shared, prints.calibration, device)
        keys = [(prints.of_method(m, self.seed), prints.code_of(m)) for m in self.methods]
        return [
            CandidateModel(method, self.setup, calibration, digest(shared, key))
            for method, key in zip(self.methods, keys, strict=True)
        ]

    @property
    def source_patients(self) -> list[Case]:
        """The cases of `source.train` and, if they are at hand, of `source.val`."""
        source, validation = self.setup.spec.source, []
        with suppress(InputError):
            validation = find_cases("source.val", source.val) if source and source.val else []
        return [*self._source_cases, *validation]

    @cached_property
    def source_signatures(self) -> dict[Case, str]:
        signatures = {}
        for case in self._source_cases:
            with suppress(InputError):  # whatever needs that scan gives the cause
                signatures[case] = str(signature_of(case))
        return signatures

    @cached_property
    def source_signs(self) -> np.ndarray:
        return signs_of(self.source_signatures.values())

    @cached_property
    def rehearsal(self) -> tuple[SourceCases, str]:
        """A sample of the labelled source scans, to fine-tune on, and its digest."""
        labelled = [case for case in self._source_cases if case.label]
        if labelled:
            labelled = bounded_sample(labelled, len(self.setup.read(labelled[0]).prepared.slices))
        key = digest([(digest_scan(case), digest_label(case)) for case in labelled])
        return SourceCases(self.setup, labelled), key

    @cached_property
    def _source_cases(self) -> Sequence[Case]:
        return self.setup.source_cases().cases if self.setup.spec.source else []


def _with_default(methods: Sequence[Method]) -> list[Method]:
    for method in methods:
        method.settings()
        if method.label == TUNED or (method.label == DEFAULT and method.name != DEFAULT):
            raise InputError(f"Commissioning uses the label {method.label} itself. Choose another.")
    labels = [method.label for method in methods]
    return [*methods] if DEFAULT in labels else [*methods, Method(DEFAULT, DEFAULT)]

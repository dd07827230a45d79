"""What one process keeps in memory while it works on a study's streams."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from medtta.adapter.base import Adapter
from medtta.adapter.calibration import Calibration
from medtta.config.study import Evaluation, Extra, SetupSpec
from medtta.runs.plan.fingerprints import Snapshot, check_scan, check_unchanged
from medtta.runs.plan.preflight import Classes
from medtta.runs.plan.schedule import Lane, Visit
from medtta.runs.plan.setup import Scan, Setup
from medtta.runs.store.folder import RunFolder


@dataclass(frozen=True)
class Job:
    """All that a worker needs besides its task. It travels with each task, so it is small."""

    setup: SetupSpec
    save: list[Extra]
    evaluation: Evaluation
    folder: RunFolder
    classes: Classes
    calibration_files: tuple[Path, ...]
    model_files: Snapshot
    reread_files: Snapshot
    assigned_classes: dict[str, type[Adapter[Any]]]


class Workbench:
    """Loads the model when a task first needs it, and keeps the latest adapter for the next."""

    def __init__(self, job: Job, setup: Setup | None = None) -> None:
        self.job = job
        self._setup = setup
        self._adapters: dict[str, Adapter[Any]] = {}

    @property
    def setup(self) -> Setup:
        if self._setup is None:
            try:
                setup = Setup(self.job.setup)
            finally:
                check_unchanged(self.job.model_files)
            self._setup = setup
        return self._setup

    def read(self, visit: Visit) -> Scan:
        """The very scan that was fingerprinted, through the very code."""
        try:
            return self.setup.read(visit.case)
        finally:
            check_scan(visit.case, visit.inputs)
            check_unchanged(self.job.reread_files)

    def adapter(self, lane: Lane) -> Adapter[Any]:
        """In whatever state the last task left it."""
        if lane.name not in self._adapters:
            self._adapters.clear()
            try:
                calibration = load_calibration(self.job.calibration_files)
                adapter = self.setup.adapter(lane.method, lane.seed, calibration)
            finally:
                check_unchanged(self.job.reread_files)
            self._adapters[lane.name] = adapter
        return self._adapters[lane.name]


def load_calibration(files: tuple[Path, ...]) -> Path | Calibration | None:
    """A lone file stays a path, so that a message about it can name it."""
    if len(files) > 1:
        return reduce(or_, map(Calibration.load, files))
    return files[0] if files else None

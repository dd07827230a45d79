"""One model and method that turn scans into masks and rows, for `segment` and `serve` alike."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from medtta.config.loading import ConfigSource, load_config
from medtta.config.study import Config
from medtta.data.cohorts.case import Case
from medtta.engine.failures import blamed_on
from medtta.errors import InputError
from medtta.preprocessing.prepared import Prepared
from medtta.runs.calibrating import calibration_files
from medtta.runs.execution.saving import ResultFiles
from medtta.runs.execution.workbench import load_calibration
from medtta.runs.plan import preflight
from medtta.runs.plan.fingerprints import (
    Fingerprints,
    check_scan,
    check_unchanged,
    digest,
    digest_files,
    digest_scan,
)
from medtta.runs.plan.resolving import resolve_plan
from medtta.runs.plan.schedule import Lane, Slot, Visit
from medtta.runs.plan.setup import Scan, Setup
from medtta.runs.store.record import Record, case_row
from medtta.service.mask_folder import MaskFolder
from medtta.service.receipts import OutputSettings
from medtta.service.state import StateFolder, digest_voxels
from medtta.service.stream import Stream

logger = logging.getLogger(__name__)

# Replaced before the config is checked, so that they may name what this computer lacks.
_STUDY_ONLY = {"sites": None, "out": "unused", "rounds": 1, "site_order": "listed"}


def daily_config(config: ConfigSource, method: str | None) -> Config:
    loaded = load_config(config, _STUDY_ONLY)
    if method and method not in (entry.label for entry in loaded.expanded_methods()):
        loaded = load_config(config, _STUDY_ONLY, [method])
    serve = loaded.serve.model_copy(update={"series": loaded.serve.series or _channels(config)})
    return loaded.model_copy(update={"serve": serve})


def _channels(config: ConfigSource) -> list[str]:
    """The series that all of the config's sites name as the network's channels, if they do."""
    with suppress(InputError):
        sites = load_config(config, {"out": "unused"}).sites
        named = {site.wanted_series for site in sites.values()} if isinstance(sites, dict) else ()
        if len(named) == 1 and len(series := next(iter(named))) > 1:
            return list(series)
    return []


class Segmenter:
    """Loads the model at once. Call `start` before `segment`."""

    def __init__(self, config: Config, label: str | None) -> None:
        self._plan = plan = resolve_plan(config)
        baseline, *others = plan.methods
        method = baseline if label == baseline.label or not others else others[0]
        method = next((other for other in others if other.label == label), method)
        self.lane, self.extras = Lane(method, plan.seeds[0], method.label), config.save
        self._fingerprints = fingerprints = Fingerprints(plan.setup, plan.methods)
        self.setup = Setup(plan.setup)
        fingerprints.loaded(self.setup.model.network)
        self._inputs = fingerprints.shared | fingerprints.of_method(method, self.lane.seed)
        self._code = fingerprints.code_of(method)
        self.state_inputs = self._inputs | self._code
        """What a state can be carried on under."""
        del self.state_inputs["`largest_component`"]
        self.classes: preflight.Classes | None = None
        """Known from the first usable scan on."""

    def start(self, cache: Path) -> None:
        """Make the adapter, calibrating first unless `cache` holds the calibration."""
        lane = self.lane
        # For all of the config's methods, as in a run: what one asks for also rates the others.
        files = calibration_files(self.setup, self._plan.methods, self._fingerprints, cache)
        try:
            self.adapter = self.setup.adapter(lane.method, lane.seed, load_calibration(files))
        except InputError as error:
            raise InputError(f"Method {lane.name}: {error}") from error
        for note in self.adapter.notes:
            logger.warning("%s: %s", lane.name, note)
        self.recipe = OutputSettings(
            extras=sorted(self.extras),
            classes=self.setup.classes or {},
            label=lane.name,
            others=digest(lane.method.reset, self._code, digest_files(files)),
        )

    def check_code(self) -> None:
        """The user's code and the calibration must stay as they were at the start."""
        check_unchanged(self._fingerprints.reread_files)

    def _classes_for(self, scan: Scan) -> preflight.Classes:
        with blamed_on(scan.case):
            return preflight.classes_of(self.setup, scan.prepared, self.setup.output(scan.prepared))

    def visit(self, case: Case, position: int = 0) -> Visit:
        inputs = self._inputs | {"the scan": digest_scan(case)}
        slot = Slot(self.lane.name, case.site, case.name)
        return Visit(self.lane, self.lane.method.reset, position, case, 1, slot, inputs, self._code)

    def segment(
        self,
        visit: Visit,
        folder: MaskFolder,
        state: StateFolder | None = None,
        series: str = "",
        *,
        revised: bool = False,
        on_read: Callable[[Prepared], object] = lambda scan: None,
    ) -> dict[str, Any]:
        """Give the folder this case's files and row, and only then the state its lesson.

        `series` names a scan whose files may have grown since it was last segmented. With
        `revised`, an archive may hold an earlier result of it.
        """
        case = visit.case
        folder.clear_staging()
        try:
            scan = self.setup.read(case)
            check_scan(case, visit.inputs)
            self.check_code()
            classes = self.classes = self.classes or self._classes_for(scan)
            on_read(scan.prepared)
            largest = self._plan.setup.largest_component
            stream = Stream(self.adapter, visit.reset, classes.names, self.extras, largest)
            if state is not None:
                names = {digest_voxels(scan.prepared), series} - {""}
                visit = replace(visit, position=state.position(names))
                if visit.position < len(state) and (row := folder.row_if_whole(visit, self.recipe)):
                    logger.info("%s: was seen before, and keeps its mask.", case.name)
                    return row
                state.restore(self.adapter, visit.position)
            result = stream.segment(scan)
        except InputError as error:
            return self.fail(visit, folder, str(error), grown=bool(series))
        place = partial(folder.staged, case.name)
        label = self.lane.name + (", revised" if revised or folder.holds_another(visit) else "")
        files = ResultFiles(case, result, self.extras, label, place)
        made = _record(
            visit, mask=files.mask.name, columns=result.columns, extras_error=files.write()
        )
        row = case_row(visit, made, classes.scored)
        folder.add(visit, row, self.recipe, grown=bool(series))
        if state is not None and state.teaches(visit.position):
            state.record(None if stream.reset == "case" else self.adapter, visit.position, names)
        return row

    def fail(self, visit: Visit, folder: MaskFolder, error: str, *, grown: bool) -> dict[str, Any]:
        """Give the folder this failure. A mask that the case already has stays."""
        folder.clear_staging()
        scored = self.classes.scored if self.classes else {}
        row = case_row(visit, _record(visit, error=error), scored)
        folder.add(visit, row, self.recipe, grown=grown)
        return row


def _record(visit: Visit, **outcome: Any) -> Record:
    return Record(slot=visit.slot, inputs=visit.inputs, history="", **outcome)

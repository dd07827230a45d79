"""Segmenting the scans of one call, from the config to the masks and their rows."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from medtta.config.loading import ConfigSource, load_config
from medtta.config.study import Extra
from medtta.data.cohorts.case import Case
from medtta.data.preprocessing.prepared import Prepared
from medtta.errors import InputError
from medtta.runs.calibrating import calibration_files
from medtta.runs.execution.saving import ResultFiles
from medtta.runs.execution.workbench import load_calibration
from medtta.runs.failures import memory_explained
from medtta.runs.plan import preflight
from medtta.runs.plan.fingerprints import Fingerprints, check_scan
from medtta.runs.plan.resolving import Plan, resolve_plan
from medtta.runs.plan.schedule import Lane, Slot, Visit
from medtta.runs.plan.setup import Setup
from medtta.runs.store.record import Record, case_row
from medtta.service.mask_folder import MaskFolder, opened, output_test
from medtta.service.scans import find_scans
from medtta.service.stream import Stream

logger = logging.getLogger(__name__)

# Replaced before the config is checked, so that they may name what this computer lacks.
_STUDY_ONLY = {"sites": None, "out": "unused", "rounds": 1, "site_order": "listed"}


@memory_explained()
def segment_scans(
    config: ConfigSource,
    scans: Sequence[str | Path],
    out: str | Path,
    method: str | None = None,
    on_row: Callable[[dict[str, Any]], object] = lambda row: None,
) -> list[dict[str, Any]]:
    """`medtta segment`. Returns its rows of cases.csv, and gives each to `on_row` when it is made.

    A scan that fails is marked in its row. Input that makes the call unusable raises InputError.
    """
    loaded = load_config(config, _STUDY_ONLY)
    if method and method not in (entry.label for entry in loaded.methods):
        loaded = load_config(config, _STUDY_ONLY, [method])
    plan = resolve_plan(loaded)
    lane = _lane(plan, method)
    paths, root = [_absolute(scan, "SCAN") for scan in scans], _absolute(out, "--out")
    cases = find_scans(paths, output_test())
    _check_apart(root, paths, cases)

    fingerprints, setup = Fingerprints(plan.setup, plan.methods), Setup(plan.setup)
    fingerprints.loaded(setup.model.network)
    probe, output = preflight.first_usable(setup, {"": cases})
    classes = preflight.classes_of(setup, probe, output)
    classes.check_file_names(cases)
    inputs = fingerprints.shared | fingerprints.of_method(lane.method, lane.seed)
    visits = [
        Visit(
            lane,
            lane.method.reset,
            position,
            case,
            round=1,
            slot=Slot(lane.name, case.site, case.name),
            inputs=inputs | fingerprints.of_case(case),
            code=fingerprints.code_of(lane.method),
        )
        for position, case in enumerate(cases)
    ]
    rows = []
    with opened(root) as folder:
        folder.check_free(visits, classes.with_own_files, loaded.save)
        # For all of the config's methods, as in a run: what one asks for also rates the others.
        files = calibration_files(setup, plan.methods, fingerprints, folder.private / "calibration")
        try:
            adapter = setup.adapter(lane.method, lane.seed, load_calibration(files))
            adapter.inspect(probe.slices)
        except InputError as error:
            raise InputError(f"Method {lane.name}: {error}") from error
        largest = plan.setup.largest_component
        stream = Stream(adapter, lane.method.reset, classes.names, loaded.save, largest)
        _log_notes(lane.name, stream, probe, len(cases))
        del probe
        for visit in visits:
            record = _staged(visit, setup, stream, folder, loaded.save)
            rows.append(case_row(visit, record, classes.scored))
            folder.add(visit, rows[-1])
            on_row(rows[-1])
    return rows


def _lane(plan: Plan, label: str | None) -> Lane:
    baseline, *others = plan.methods
    method = baseline if label == baseline.label or not others else others[0]
    method = next((other for other in others if other.label == label), method)
    return Lane(method, plan.seeds[0], method.label)


def _absolute(path: str | Path, argument: str) -> Path:
    # An unset shell variable would otherwise stand for the working folder.
    if not str(path).strip():
        raise InputError(f"{argument} is empty. Give a path.")
    full = Path(path).expanduser().absolute()
    return full.resolve() if full.name == ".." else full


def _check_apart(root: Path, paths: Sequence[Path], cases: Sequence[Case]) -> None:
    folders = {*paths, *(file.parent for case in cases for file in case.image_files)}
    if root.is_dir() and any(folder.is_dir() and folder.samefile(root) for folder in folders):
        raise InputError(
            f"{root}: is the scans' own folder, and masks are named like their scans. "
            f"Choose another --out, such as {root / 'segmented'}."
        )


def _log_notes(label: str, stream: Stream, probe: Prepared, scans: int) -> None:
    adapter = stream.adapter
    for note in adapter.notes:
        logger.warning("%s: %s", label, note)
    # A study refuses this, as there is nothing to compare. Here the mask is still wanted.
    if scans == 1 and (idle := adapter.idle_reason(adapter.as_case(probe.slices))):
        logger.warning("%s gives this scan the mask of `source`, because %s.", label, idle)


def _staged(
    visit: Visit, setup: Setup, stream: Stream, folder: MaskFolder, extras: Sequence[Extra]
) -> Record:
    """Segment one case, and leave its files for the folder to take in."""
    case, record = visit.case, partial(Record, slot=visit.slot, inputs=visit.inputs, history="")
    try:
        scan = setup.read(case)
        check_scan(case, visit.inputs)
        result = stream.segment(scan)
    except InputError as error:
        return record(error=str(error))
    files = ResultFiles(case, result, extras, visit.lane.name, partial(folder.staged, case.name))
    return record(mask=files.mask.name, columns=result.columns, extras_error=files.write())

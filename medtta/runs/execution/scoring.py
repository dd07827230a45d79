"""Scoring the masks on disk. Apart from adapting, so that labels can be added or mended later."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from medtta import __version__
from medtta.data.cohorts.case import Case
from medtta.data.io.files import Structures, is_dicom
from medtta.data.io.labels import ignored_by_dataset
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.engine.failures import reading
from medtta.errors import InputError
from medtta.evaluation.doubts import check_reference
from medtta.evaluation.metrics import score_masks
from medtta.preprocessing.channel_labels import check_regions
from medtta.report.results import read_saved_mask
from medtta.runs.execution.executors import Task, Tick
from medtta.runs.execution.workbench import Job, Workbench
from medtta.runs.plan.fingerprints import ChangedError, digest, digest_label
from medtta.runs.plan.learnt import check_not_learnt
from medtta.runs.plan.preflight import Classes
from medtta.runs.plan.schedule import Visit
from medtta.runs.store.record import Record


def scoring_tasks(job: Job, visits: Sequence[Visit]) -> dict[Task, int]:
    records = job.folder.records()
    made: dict[Case, list[Record]] = {}
    for visit in {visit.slot: visit for visit in visits}.values():
        if visit.case.label and not records[visit.slot].error:
            made.setdefault(visit.case, []).append(records[visit.slot])
    tasks: dict[Task, int] = {}
    for case, results in made.items():
        basis = _basis(job, case)
        if unscored := [record for record in results if record.scored_against != basis]:
            tasks[partial(_score_case, case, basis, unscored)] = 1
    return tasks


def _basis(job: Job, case: Case) -> str:
    assert case.label
    structures = list(dict(case.label.parts)) if isinstance(case.label, Structures) else []
    meaning = structures, ignored_by_dataset(case.label, case.label_map), job.classes.scored
    # Scores are quick to make again, and a new version may read a label better.
    return digest(digest_label(case), meaning, job.evaluation, __version__)


def _score_case(
    case: Case, basis: str, records: Sequence[Record], bench: Workbench, tick: Tick
) -> None:
    """Score each method's mask of one case, reading its label once."""
    job = bench.job
    classes = job.classes.scored
    reference, outcomes = None, []
    for record in records:
        try:
            check_not_learnt(record.columns.label_learnt, case.label)
            path = job.folder.root / record.mask
            prediction = read_saved_mask(path, classes, job.classes.overlapping)
            reference = reference or _reference(case, prediction.grid, job.classes)
            if job.classes.assumed:
                check_regions(prediction, reference, job.classes.names)
            scores = score_masks(prediction, reference, classes, job.evaluation)
            outcome = {"scores": scores, "scored_against": basis, "label_error": ""}
        except InputError as error:
            outcome = {"scores": [], "scored_against": "", "label_error": str(error)}
        outcomes.append(record.model_copy(update=outcome))
    if _basis(job, case) != basis:
        raise ChangedError.of(case.label)
    for record in outcomes:
        job.folder.write(record)
    tick(1)


def _reference(case: Case, grid: Grid, classes: Classes) -> Mask:
    with reading(case.label_files[0]):
        if any(map(is_dicom, case.label_files)):
            # A saved mask does not say in which DICOM frame of reference its scan lies, nor
            # where the slices of an uneven or tilted series were.
            scan = case.read_scan().grid
            own = replace(grid, frame_of_reference=scan.frame_of_reference)
            grid = scan if scan.originals else own
        label = case.read_label(grid, classes.scored).ignoring(classes.ignored)
    check_reference(label, case.label, classes.names)
    return label

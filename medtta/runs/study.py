"""Running a study from its config to its report."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from medtta.data.sites import find_cases
from medtta.errors import InputError
from medtta.evaluation.tables import write_table
from medtta.report.page import write_report
from medtta.report.results import Results, load_results
from medtta.runs import changes, preflight, schedule
from medtta.runs.calibrating import calibration_files, load_calibration
from medtta.runs.config import Config
from medtta.runs.executors import Executor, Task, executor
from medtta.runs.failures import memory_explained
from medtta.runs.fingerprints import Fingerprints
from medtta.runs.folder import RunFolder
from medtta.runs.loading import ConfigSource, load_config
from medtta.runs.methods import parsed_settings
from medtta.runs.notices import log_failures, log_surprises
from medtta.runs.records import Record, Slot
from medtta.runs.saving import is_finished
from medtta.runs.scoring import score_case, scoring_basis
from medtta.runs.setup import Setup
from medtta.runs.streaming import run_stream
from medtta.runs.tables import write_provenance, write_tables
from medtta.runs.workbench import Job, Workbench


def run(
    config: ConfigSource,
    *,
    methods: Sequence[str] | None = None,
    sites: Mapping[str, str | Path] | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int = 1,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> Results:
    """Run every method on every site, or whatever of that the run's folder still lacks.

    `config` is a YAML file or a dict, and the other arguments are the flags of `medtta run`;
    `overrides` is `--set`, as in `{"model.patch": [256, 256]}`. A case that fails is logged and
    marked in `results.cases`. Input that makes the whole study unusable raises InputError.
    """
    overrides = dict(overrides or {})
    if sites:
        folders = {name: Path(folder).expanduser().absolute() for name, folder in sites.items()}
        overrides = {"sites": folders} | overrides
    if out:
        overrides["out"] = Path(out).expanduser().absolute()
    loaded = load_config(config, overrides, [methods] if isinstance(methods, str) else methods)
    with memory_explained(), executor(workers, scheduler) as where:
        return _conduct(loaded, where, overwrite)


def _conduct(config: Config, where: Executor, overwrite: bool) -> Results:
    for method in config.methods:
        parsed_settings(config, method)
    cohort = _find_cohort(config)
    setup = Setup(config)
    prepared, output = preflight.first_usable(setup, cohort)
    classes = preflight.classes_of(setup, prepared, output)
    folder = RunFolder(config.out)
    with folder.locked():
        fingerprints = Fingerprints(config)
        outdated = list(changes.changed_inputs(folder.records(), config, cohort, fingerprints))
        if not overwrite:
            changes.refuse(folder, outdated)
        calibrations = calibration_files(setup, fingerprints, folder.state / "calibration")
        trials = preflight.try_methods(setup, cohort, prepared, load_calibration(calibrations))
        del prepared
        resets = {label: trial.reset for label, trial in trials.items()}
        plan = schedule.plan(config, cohort, resets, fingerprints)
        outdated += changes.changed_histories(_records(folder), plan.streams)
        if not overwrite:
            changes.refuse(folder, outdated)
        changes.discard(folder, outdated)

        # Workers get their cases with each task, and have no use for the others.
        bare = config.model_copy(update={"sites": {}, "source": None})
        bench = Workbench(Job(bare, folder, classes, calibrations), setup)
        _execute("Adapting", _adapting_tasks(bench.job, plan, where.parallel), bench, where)
        _execute("Scoring", _scoring_tasks(bench.job, plan), bench, where)

        records = _records(folder)
        write_tables(bench.job, plan, records)
        write_provenance(bench.job, setup, cohort, trials)
        results = load_results(folder.root)
        write_table(results.summary, folder.root / "summary.csv")
        write_report(results, pictures=config.report.pictures)
    log_surprises(config, plan, records)
    log_failures(results.cases)
    return results


def _find_cohort(config: Config) -> schedule.Cohort:
    if not config.sites:
        raise InputError("The config has no `sites`. Add one, as in `sites: {milan: scans/milan}`.")
    return {name: find_cases(name, spec) for name, spec in config.sites.items()}


def _records(folder: RunFolder) -> dict[Slot, Record]:
    return {record.slot: record for record in folder.records()}


def _adapting_tasks(job: Job, plan: schedule.Plan, split: bool) -> dict[Task, int]:
    records = _records(job.folder)
    tasks: dict[Task, int] = {}
    for stream in plan.streams:
        for piece in stream.pieces() if split else [stream]:
            if left := sum(not is_finished(job, records.get(v.slot)) for v in piece.visits):
                tasks[partial(run_stream, piece)] = left
    return tasks


def _scoring_tasks(job: Job, plan: schedule.Plan) -> dict[Task, int]:
    records = _records(job.folder)
    tasks: dict[Task, int] = {}
    for case, slots in plan.slots_by_case():
        if case.label:
            basis = scoring_basis(job, case)
            made = (records[slot] for slot in slots if not records[slot].error)
            if unscored := [record for record in made if record.scored_against != basis]:
                tasks[partial(score_case, case, basis, unscored)] = 1
    return tasks


def _execute(title: str, tasks: Mapping[Task, int], bench: Workbench, where: Executor) -> None:
    if tasks:
        total = sum(tasks.values())
        with tqdm(desc=title, total=total, unit="case", mininterval=1, leave=False) as bar:
            where.run(bench, tasks, bar.update)

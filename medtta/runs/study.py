"""Running a study from its config to its report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from medtta.config.loading import ConfigSource, load_config
from medtta.config.study import Config
from medtta.data.cohorts.sites import find_cases
from medtta.data.preprocessing.prepared import Prepared
from medtta.errors import InputError
from medtta.evaluation.tables import write_table
from medtta.models.network import weights_hash
from medtta.report.page import write_report
from medtta.report.results import Results, load_results
from medtta.runs.calibrating import calibration_files, load_calibration
from medtta.runs.execution.executors import Executor, Task, executor
from medtta.runs.execution.scoring import scoring_tasks
from medtta.runs.execution.streaming import adapting_tasks
from medtta.runs.execution.workbench import Job, Workbench
from medtta.runs.failures import memory_explained
from medtta.runs.notices import log_failures, log_surprises
from medtta.runs.plan import changes, preflight, schedule
from medtta.runs.plan.fingerprints import Fingerprints
from medtta.runs.plan.methods import parsed_settings
from medtta.runs.plan.setup import Setup
from medtta.runs.store.folder import RunFolder
from medtta.runs.store.tables import write_provenance, write_tables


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
        return _Study(loaded).run(where, overwrite)


class _Study:
    """Checks all that it can before it touches the folder, and the folder before it computes."""

    def __init__(self, config: Config) -> None:
        for method in config.methods:
            parsed_settings(config, method)
        self._config = config
        self._cohort = _find_cohort(config)
        self._setup = Setup(config)
        self._folder = RunFolder(config.out)

    def run(self, where: Executor, overwrite: bool) -> Results:
        probe, output = preflight.first_usable(self._setup, self._cohort)
        classes = preflight.classes_of(self._setup, probe, output)
        with self._folder.locked():
            plan, trials, calibrations = self._plan(probe, overwrite)
            del probe
            job = self._job(classes, calibrations)
            # run.json marks a run's folder from the start, but stays true to any tables there.
            if not (self._folder.root / "cases.csv").exists():
                write_provenance(job, self._config, self._cohort, trials)
            bench = Workbench(job, self._setup)
            _execute("Adapting", adapting_tasks(job, plan, split=where.parallel), bench, where)
            _execute("Scoring", scoring_tasks(job, plan), bench, where)
            del bench
            records = self._folder.records()
            write_tables(job, plan, records)
            write_provenance(job, self._config, self._cohort, trials)
            results = load_results(self._folder.root)
            _write_comparison(results, self._config)
        log_surprises(self._config, plan, records)
        log_failures(results.cases)
        return results

    def _plan(
        self, probe: Prepared, overwrite: bool
    ) -> tuple[schedule.Plan, dict[str, preflight.Tryout], tuple[Path, ...]]:
        """Refuses outdated results as early as it can, and removes them as late as it can."""
        config, cohort, folder = self._config, self._cohort, self._folder
        fingerprints, records = Fingerprints(config), folder.records()
        outdated = list(changes.changed_inputs(records.values(), config, cohort, fingerprints))
        if not overwrite:
            changes.refuse(folder, outdated)
        calibrations = calibration_files(self._setup, fingerprints, folder.state / "calibration")
        trials = preflight.try_methods(self._setup, cohort, probe, load_calibration(calibrations))
        resets = {label: trial.reset for label, trial in trials.items()}
        plan = schedule.plan(config, cohort, resets, fingerprints)
        outdated += changes.changed_histories(records, plan.streams)
        if not overwrite:
            changes.refuse(folder, outdated)
        changes.discard(folder, outdated)
        return plan, trials, calibrations

    def _job(self, classes: preflight.Classes, calibrations: tuple[Path, ...]) -> Job:
        # Workers get their cases with each task, and have no use for the others.
        config = self._config.model_copy(update={"sites": {}, "source": None})
        weights = weights_hash(self._setup.model.network)
        return Job(config, self._folder, classes, calibrations, weights)


def _find_cohort(config: Config) -> schedule.Cohort:
    if not config.sites:
        raise InputError("The config has no `sites`. Add one, as in `sites: {milan: scans/milan}`.")
    return {name: find_cases(name, spec) for name, spec in config.sites.items()}


def _execute(title: str, tasks: Mapping[Task, int], bench: Workbench, where: Executor) -> None:
    if tasks:
        total = sum(tasks.values())
        with tqdm(desc=title, total=total, unit="case", mininterval=1, leave=False) as bar:
            where.run(bench, tasks, bar.update)


def _write_comparison(results: Results, config: Config) -> None:
    write_table(results.summary, results.folder / "summary.csv")
    write_report(results, pictures=config.report.pictures)

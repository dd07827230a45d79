"""Running a study from its config to its report."""

import logging
import platform
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from medtta import __version__
from medtta.config.loading import ConfigSource, load_config
from medtta.config.study import Config, Extra
from medtta.data.cohorts.sites import find_cases
from medtta.engine.failures import memory_explained
from medtta.errors import InputError
from medtta.evaluation.doubts import log_run_doubts
from medtta.evaluation.tables import write_table
from medtta.models.network import weights_hash
from medtta.report.page import write_report
from medtta.report.results import Provenance, Results, load_results
from medtta.runs.calibrating import calibration_files
from medtta.runs.execution.executors import execute, worker_pool
from medtta.runs.execution.misread import without_misread
from medtta.runs.execution.scoring import scoring_tasks
from medtta.runs.execution.streaming import adapting_tasks
from medtta.runs.execution.workbench import Job, Workbench, load_calibration
from medtta.runs.plan import preflight
from medtta.runs.plan.fingerprints import Fingerprints, check_scan, check_unchanged, snapshot
from medtta.runs.plan.resolving import Plan, resolve_plan
from medtta.runs.plan.schedule import Slot, Visit, lanes, site_order, visits_of
from medtta.runs.plan.setup import Setup
from medtta.runs.store.changes import Changes
from medtta.runs.store.folder import ASIDE, RunFolder
from medtta.runs.store.record import Record, write_tables

logger = logging.getLogger(__name__)

_LIBRARIES = ("torch", "monai", "segmentation-models-pytorch", "numpy", "nibabel", "simpleitk")
_WHY_NONE = {
    "corrected": "no method changed its input",
    "dicom_seg": "no scan is DICOM",
    "rtstruct": "no scan is DICOM with a place in the patient",
}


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
    if out is not None:
        overrides["out"] = Path(out).expanduser().absolute() if str(out).strip() else ""
    loaded = load_config(config, overrides, [methods] if isinstance(methods, str) else methods)
    plan = resolve_plan(loaded)
    for method in plan.methods:
        method.settings()
    if not plan.sites:
        raise InputError("The config has no `sites`. Add one, as in `sites: {milan: scans/milan}`.")
    with memory_explained(), worker_pool(workers, scheduler, plan.live_code()) as pool:
        results = _run(loaded, plan, pool, overwrite)
    log_run_doubts(results.scores)
    # One message for a bad scan, however many methods met it.
    problems = results.cases.query("status != 'ok'")[["site", "case", "status", "error"]]
    for problem in problems.drop_duplicates().itertuples(index=False):
        logger.error("%s/%s (%s): %s", *problem)
    return results


def _run(config: Config, plan: Plan, pool: Executor | None, overwrite: bool) -> Results:
    """Checks all that it can before it touches the folder, and the folder before it computes."""
    cohort = {name: find_cases(name, spec) for name, spec in plan.sites.items()}
    fingerprints, folder = Fingerprints(plan.setup, plan.methods), RunFolder(config.out)
    setup = Setup(plan.setup)
    fingerprints.loaded(setup.model.network)
    probe, output = preflight.first_usable(setup, cohort)
    classes = preflight.classes_of(setup, probe, output)
    config.evaluation.check(classes.names)
    for cases in cohort.values():
        classes.check_file_names(cases)
    with folder.locked():
        changes = Changes(folder, overwrite)
        changes.find_in_precision(plan.setup, fingerprints)
        changes.find_in_inputs(lanes(plan.methods, plan.seeds), cohort, fingerprints, setup.probe)
        files = calibration_files(setup, plan.methods, fingerprints, folder.state / "calibration")
        calibration = load_calibration(files)
        tryouts = {
            method.label: preflight.try_method(
                method, setup, calibration, probe, cohort, plan.rounds
            )
            for method in plan.methods
        }
        del probe, calibration
        resets = {label: tryout.reset for label, tryout in tryouts.items()}
        visits = list(visits_of(plan, cohort, resets, fingerprints))
        changes.find_in_results(visits, classes.with_own_files)
        check_unchanged(fingerprints.model_files)
        changes.apply(visits, classes.names)

        provenance = Provenance(
            versions={"medtta": __version__, "python": platform.python_version()}
            | {name: version(name) for name in _LIBRARIES},
            config=config.model_copy(update={"sites": plan.sites}).model_dump(
                mode="json", by_alias=True, fallback=repr
            ),
            checkpoint_hash=weights_hash(setup.model.network),
            seeds=plan.seeds,
            methods=list(tryouts),
            settings={label: tryout.settings for label, tryout in tryouts.items()},
            notes={label: tryout.notes for label, tryout in tryouts.items()},
            classes=classes.scored,
            overlapping=classes.overlapping,
            order={seed: site_order(plan, seed) for seed in plan.seeds},
            cases=cohort,
            digests=fingerprints.of_study(plan.methods, chain(*cohort.values())),
        )
        # run.json marks a run's folder from the start, but stays true to any tables there.
        if not (folder.root / "cases.csv").exists():
            provenance.save(folder.root)
        job = Job(
            setup=plan.setup,
            save=config.save,
            evaluation=config.evaluation,
            folder=folder,
            classes=classes,
            calibration_files=files,
            model_files=fingerprints.model_files,
            reread_files=snapshot(files) | fingerprints.reread_files,
            assigned_classes=plan.assigned_classes(),
        )
        bench = Workbench(job, setup)
        tasks = adapting_tasks(job, visits, split=pool is not None)
        execute("Adapting", tasks, bench, pool)
        # A scan may have been replaced after its last turn.
        for case, inputs in {visit.case: visit.inputs for visit in visits if tasks}.items():
            check_scan(case, inputs)
        execute("Scoring", scoring_tasks(job, visits), bench, pool)
        del bench

        records = without_misread(visits, folder.records(), classes.scored)
        folder.tidy(records.values())
        write_tables(folder.root, visits, records, classes.scored)
        provenance.save(folder.root)
        results = load_results(folder.root)
        _write_comparison(results, config.report.pictures)
    _log_surprises(config.save, visits, records)
    if (aside := folder.root / ASIDE).exists():
        logger.info("%s: keeps the earlier masks that nothing has replaced.", aside)
    return results


def _write_comparison(results: Results, pictures: bool) -> None:
    write_table(results.summary, results.folder / "summary.csv")
    write_report(results, pictures=pictures)


def _log_surprises(save: list[Extra], visits: list[Visit], records: Mapping[Slot, Record]) -> None:
    """Where the folder is not quite what the config would lead one to expect."""
    listed = {visit.slot for visit in visits}
    if unlisted := [slot for slot in records if slot not in listed and not records[slot].error]:
        logger.warning(
            "The folder also holds %d mask(s) that this config does not list, such as %s. They "
            "are kept, but left out of the tables.",
            len(unlisted),
            "/".join(unlisted[0][:3]),
        )
    if earlier := {records[slot].version for slot in listed} - {__version__}:
        logger.warning(
            "Some results were made by medtta %s, whose methods and default precision may differ "
            "from this version's. cases.csv gives each row's `version`. "
            "Use a new --out to compute them all alike.",
            ", ".join(sorted(earlier)),
        )
    saved = {name.partition("/")[0] for slot in listed for name in records[slot].files}
    for extra, why in _WHY_NONE.items():
        if extra in save and extra not in saved:
            logger.warning("`save: %s` wrote nothing, because %s.", extra, why)

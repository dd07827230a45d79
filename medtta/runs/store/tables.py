"""cases.csv, scores.csv and run.json, made afresh from the records after every run."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from medtta.config.study import Config
from medtta.data.cohorts.case import Case
from medtta.evaluation.tables import write_table
from medtta.runs.execution.workbench import Job
from medtta.runs.plan.preflight import Tryout
from medtta.runs.plan.schedule import Cohort, Lane, Plan, Visit, site_order
from medtta.runs.store.folder import Record, Slot, write_text
from medtta.version import __version__

FORMAT = 1
_CASES = TypeAdapter(list[Case])
_LIBRARIES = ("torch", "monai", "segmentation-models-pytorch", "numpy", "nibabel", "simpleitk")


def write_tables(job: Job, plan: Plan, records: Mapping[Slot, Record]) -> None:
    cases, scores = [], []
    for lane, visits in plan.rows:
        for position, visit in enumerate(visits):
            record = records[visit.slot]
            key = _key(lane, visit)
            cases.append({**key, "position": position, **_case_columns(job, visit, record)})
            if visit.case.label:
                scores += [key | row for row in record.scores]
    write_table(pd.DataFrame(cases), job.folder.root / "cases.csv")
    if scores:
        write_table(pd.DataFrame(scores), job.folder.root / "scores.csv")
    else:
        (job.folder.root / "scores.csv").unlink(missing_ok=True)


def _key(lane: Lane, visit: Visit) -> dict[str, Any]:
    return {
        "method": lane.method.label,
        "site": visit.slot.site,
        "case": visit.case.name,
        "patient": visit.case.patient,
        "seed": lane.seed,
        "round": visit.round,
    }


def _case_columns(job: Job, visit: Visit, record: Record) -> dict[str, Any]:
    status, error = record.status(labelled=visit.case.label is not None)
    volumes = record.columns.get("volumes", {})
    shared = ("quality", "decision", "reason", "seconds", "volume_unit")
    return {
        "status": status,
        **{name: record.columns.get(name) for name in shared},
        **{f"volume_{name}": volumes.get(str(value)) for value, name in job.classes.scored.items()},
        "mask": record.mask if visit.round == job.config.rounds else "",
        "error": error,
    }


def write_provenance(
    job: Job, config: Config, cohort: Cohort, trials: Mapping[str, Tryout]
) -> None:
    provenance = {
        "format": FORMAT,
        "versions": {"medtta": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        "config": config.model_dump(mode="json", by_alias=True, fallback=repr),
        "checkpoint_hash": job.weights_hash,
        "seeds": config.seeds,
        "methods": list(trials),
        "settings": {label: trial.settings for label, trial in trials.items()},
        "notes": {label: trial.notes for label, trial in trials.items()},
        "classes": job.classes.scored,
        "overlapping": job.classes.overlapping,
        "order": {seed: site_order(config, seed) for seed in config.seeds},
        "cases": {site: _CASES.dump_python(list(cohort[site]), mode="json") for site in cohort},
    }
    write_text(job.folder.root / "run.json", json.dumps(provenance, indent=1))

"""Tuning a config's methods on `source.val`. The sites are never opened."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import yaml
from tqdm import tqdm

from medtta.adapter.calibration import Calibration
from medtta.atomic import write_text
from medtta.config.study import Config
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.engine.failures import memory_explained
from medtta.errors import InputError
from medtta.evaluation.doubts import check_reference
from medtta.preprocessing.prepared import Prepared
from medtta.runs.calibrating import calibration_for
from medtta.runs.execution.misread import check_source_labels
from medtta.runs.execution.segmenting import with_largest_components
from medtta.runs.plan.resolving import Method, resolve_plan
from medtta.runs.plan.setup import Setup
from medtta.training.tuning import CONDITIONS, candidates, dice_under_shifts

logger = logging.getLogger(__name__)

# A few validation cases cannot tell apart settings that score closer than this.
LEAST_GAIN = 0.002
HEADER = "# Written by `medtta tune`: settings chosen on source.val under simulated shifts.\n"


@dataclass(frozen=True)
class Trial:
    label: str
    tried: dict[str, Any]
    dice: dict[str, float]

    @property
    def mean(self) -> float:
        return fmean(self.dice.values())


@memory_explained()
def tune(config: Config, out: Path, *, overwrite: bool = False) -> pd.DataFrame:
    """Write a config with each method's best settings, and return every trial's Dice."""
    if out.exists() and not overwrite:
        raise InputError(f"{out}: exists already. Give --out a new name, or pass --overwrite.")
    plan = resolve_plan(config)
    grids = [(method, _grid(method)) for method in plan.methods]
    if all(len(grid) == 1 for _, grid in grids):
        raise InputError(
            "None of the methods has a setting left to tune. List one that has, such as tsd, "
            "and leave out the settings that tuning should choose."
        )
    setup = Setup(plan.setup)
    cases = setup.source_cases("val", labelled=True).cases
    check_source_labels(setup, cases)
    variants = [_variant(method, tried) for method, grid in grids for tried in grid]
    calibration = calibration_for(setup, variants)
    trials = [
        _try_all(setup, method, grid, cases, calibration, plan.seeds[0]) for method, grid in grids
    ]
    chosen = [_best(group) for group in trials]
    pairs = zip(config.expanded_methods(), chosen, strict=True)
    methods = [method.model_copy(update=trial.tried) for method, trial in pairs]
    # With absolute paths, and a run folder of its own, since its results will differ.
    changes = {"methods": methods, "out": config.out.with_name(f"{config.out.name}-tuned")}
    content = config.model_copy(update=changes).model_dump(mode="json", exclude_unset=True)
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None)
    write_text(out, HEADER + text)
    return pd.DataFrame(
        [
            (t.label, _as_text(t.tried), *t.dice.values(), t.mean, t is best)
            for group, best in zip(trials, chosen, strict=True)
            for t in group
        ],
        columns=["method", "settings", *CONDITIONS, "mean", "chosen"],
    )


def _variant(method: Method, settings: dict[str, Any]) -> Method:
    return replace(method, given=method.given | settings)


def _grid(method: Method) -> list[dict[str, Any]]:
    current = method.settings().model_dump()
    return list(candidates(method.kind.search_space, current, fixed=method.given))


def _try_all(
    setup: Setup,
    method: Method,
    grid: list[dict[str, Any]],
    cases: Sequence[Case],
    calibration: Calibration | None,
    seed: int,
) -> list[Trial]:
    trials, each_case = [], method.reset == "case"
    labelled = partial(_labelled, setup, cases)
    for tried in tqdm(grid, desc=method.label, unit="trial", disable=None, leave=False):
        try:
            adapter = setup.adapter(_variant(method, tried), seed, calibration)
            dice = dice_under_shifts(adapter, labelled, reset_each_case=each_case, seed=seed)
            trials.append(Trial(method.label, tried, dice))
        except InputError as error:
            if not trials:
                raise InputError(f"Method {method.label}: {error}") from error
            logger.warning("%s with %s is left out: %s", method.label, _as_text(tried), error)
    return trials


def _labelled(setup: Setup, cases: Sequence[Case]) -> Iterator[tuple[Prepared, Mask]]:
    for case in cases:
        scan, output = setup.probe(case)
        label = case.read_label(scan.grid, setup.classes).ignoring(scan.ignored)
        check_reference(
            label, case.label, scan.channel_labels.fitted(output.kind, output.channels).labels
        )
        yield with_largest_components(scan) if setup.spec.largest_component else scan, label


def _best(trials: list[Trial]) -> Trial:
    current, best = trials[0], max(trials, key=lambda trial: trial.mean)
    return best if best.mean >= current.mean + LEAST_GAIN else current


def _as_text(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())

"""Tuning a config's methods on `source.val`. The sites are never opened."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import yaml
from tqdm import tqdm

from medtta.adapter.calibration import Calibration
from medtta.adapter.registry import method_class
from medtta.atomic import written_whole
from medtta.config.study import Config, MethodSpec
from medtta.errors import InputError
from medtta.runs.calibrating import calibration_for
from medtta.runs.failures import memory_explained
from medtta.runs.plan.methods import parsed_settings
from medtta.runs.plan.setup import Setup
from medtta.runs.training import labelled_cases
from medtta.source.cases import SourceCase
from medtta.source.tuning import CONDITIONS, candidates, dice_under_shifts

logger = logging.getLogger(__name__)

# A few validation cases cannot tell apart settings that score closer than this.
LEAST_GAIN = 0.002
HEADER = "# Written by `medtta tune`: settings chosen on source.val under simulated shifts.\n"


@dataclass(frozen=True)
class Trial:
    method: MethodSpec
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
    grids = [(method, _grid(config, method)) for method in config.methods]
    if all(len(grid) == 1 for _, grid in grids):
        raise InputError(
            "None of the methods has a setting left to tune. List one that has, such as tsd, "
            "and leave out the settings that tuning should choose."
        )
    setup = Setup(config)
    cases = labelled_cases(setup, "val")
    variants = [_variant(method, tried) for method, grid in grids for tried in grid]
    calibration = calibration_for(setup, variants)
    trials = [_try_all(setup, method, grid, cases, calibration) for method, grid in grids]
    chosen = [_best(group) for group in trials]
    _write_config(config, [trial.method for trial in chosen], out)
    return pd.DataFrame(
        [
            (t.method.label, _as_text(t.tried), *t.dice.values(), t.mean, t is best)
            for group, best in zip(trials, chosen, strict=True)
            for t in group
        ],
        columns=["method", "settings", *CONDITIONS, "mean", "chosen"],
    )


def _variant(method: MethodSpec, settings: dict[str, Any]) -> MethodSpec:
    return MethodSpec.model_validate(method.model_dump(exclude_unset=True) | settings)


def _grid(config: Config, method: MethodSpec) -> list[dict[str, Any]]:
    current = parsed_settings(config, method).model_dump()
    space = method_class(method.name).search_space
    return list(candidates(space, current, fixed=config.settings_of(method)))


def _try_all(
    setup: Setup,
    method: MethodSpec,
    grid: list[dict[str, Any]],
    cases: Sequence[SourceCase],
    calibration: Calibration | None,
) -> list[Trial]:
    config, trials = setup.config, []
    seed, each_case = config.seeds[0], (method.reset or config.reset) == "case"
    for tried in tqdm(grid, desc=method.label, unit="trial", disable=None, leave=False):
        variant = _variant(method, tried)
        try:
            adapter = setup.adapter(variant, seed, calibration)
            dice = dice_under_shifts(adapter, cases, reset_each_case=each_case, seed=seed)
            trials.append(Trial(variant, tried, dice))
        except InputError as error:
            if not trials:
                raise InputError(f"Method {method.label}: {error}") from error
            logger.warning("%s with %s is left out: %s", method.label, _as_text(tried), error)
    return trials


def _best(trials: list[Trial]) -> Trial:
    current, best = trials[0], max(trials, key=lambda trial: trial.mean)
    return best if best.mean >= current.mean + LEAST_GAIN else current


def _as_text(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _write_config(config: Config, methods: list[MethodSpec], path: Path) -> None:
    """With absolute paths, and a run folder of its own, since its results will differ."""
    out = config.out.with_name(f"{config.out.name}-tuned")
    tuned = config.model_copy(update={"methods": methods, "out": out})
    content = tuned.model_dump(mode="json", exclude_unset=True)
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None)
    with written_whole(path) as scratch:
        scratch.write_text(HEADER + text, encoding="utf-8")

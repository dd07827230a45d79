"""The commands that read the source site's scans: `train`, `calibrate` and `tune`.

Tuning chooses a method's settings on `source.val` under simulated shifts, and opens no other site.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch
import yaml
from torch import nn
from tqdm import tqdm

from medtta.adapter.base import Adapter
from medtta.adapter.calibration import Calibration
from medtta.atomic import write_text
from medtta.config.model import ModelSpec
from medtta.config.study import Config
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.engine.calibration import calibration_for, check_source_labels, measure_calibration
from medtta.engine.failures import memory_explained
from medtta.engine.labels import mask_dice
from medtta.engine.pipeline import Method, Pipeline, resolve_plan
from medtta.engine.prediction import predict
from medtta.errors import InputError
from medtta.evaluation.doubts import check_reference
from medtta.models.checkpoints import SUFFIXES, build_network, write_checkpoint
from medtta.models.loaded import LoadedModel
from medtta.norms import batch_norm_layers, with_iabn
from medtta.preprocessing.prepared import Prepared
from medtta.quality.perturbations import SHIFTS
from medtta.training.cases import case_dice
from medtta.training.fitting import Augment, Lesson, Recipe, train

logger = logging.getLogger(__name__)

IABN_ALPHA = 4.0
# A few validation cases cannot tell apart settings that score closer than this.
LEAST_GAIN = 0.002
HEADER = "# Written by `medtta tune`: settings chosen on source.val under simulated shifts.\n"
CONDITIONS = ("none", *SHIFTS)


@memory_explained()
def train_model(
    config: Config,
    recipe: Recipe,
    *,
    augment: Augment = "plain",
    iabn: bool = False,
    overwrite: bool = False,
) -> float | None:
    """Write `model.path`, and return its mean Dice on `source.val` if the config has that."""
    spec = config.model
    _check_destination(spec, overwrite)
    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        network = _untrained(spec, iabn)
        pipeline = Pipeline(config, LoadedModel(network, (), spec.adapter_options()))
        cases = pipeline.source_cases("train", labelled=True)
        has_val = config.source and config.source.val
        validation = pipeline.source_cases("val", labelled=True) if has_val else []
        logger.info("Training for %d steps on %d scans.", recipe.steps, len(cases))
        hardware = config.model_dump(include={"device", "precision"})
        train(
            network, [Lesson(cases, augment)], recipe, **pipeline.model.source_options, **hardware
        )
    write_checkpoint(network, spec.path, iabn_alpha=IABN_ALPHA if iabn else None)
    logger.info("Wrote %s.", spec.path)
    # The first pipeline's adapter holds a copy of the network as it was before training.
    trained = Pipeline(config, pipeline.model).baseline
    return fmean(case_dice(trained, case) for case in validation) if validation else None


def _check_destination(spec: ModelSpec, overwrite: bool) -> None:
    if spec.class_name is None or spec.path.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"{spec.path}: to train, `model` needs the network's `class` and `args`, and a `path` "
            "for the new checkpoint, such as model.safetensors."
        )
    if spec.path.exists() and not overwrite:
        raise InputError(
            f"{spec.path}: exists already. Give `model.path` a new name, or pass --overwrite."
        )
    # Better to learn of a read-only folder now than after hours of training.
    folder = next(parent for parent in spec.path.absolute().parents if parent.exists())
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder}: cannot be written. Give `model.path` another folder.")


def _untrained(spec: ModelSpec, iabn: bool) -> nn.Module:
    network = build_network(spec, pretrained=True)
    if not iabn:
        return network
    if not batch_norm_layers(network):
        raise InputError(
            f"{spec.class_name} has no batch norm for IABN to replace. Choose batch norm in "
            "`args`, as with `norm: batch`, or train without --iabn."
        )
    return with_iabn(network, IABN_ALPHA)


@memory_explained()
def write_calibration(config: Config, path: Path | None = None) -> Path:
    """Measure everything that any method can use. The default place is beside the model."""
    model = config.model.path
    stem = model.name if model.is_dir() else model.stem
    path = path or model.with_name(f"{stem}.calibration.safetensors")
    pipeline = Pipeline(config)
    if path.resolve() in (file.resolve() for file in pipeline.model.files):
        raise InputError(f"{path}: is the model itself. Give --out another name.")
    measure_calibration(pipeline, parts=None).save(path)
    return path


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
    pipeline = Pipeline(plan.setup)
    cases = pipeline.source_cases("val", labelled=True).cases
    check_source_labels(pipeline, cases)
    variants = [_variant(method, tried) for method, grid in grids for tried in grid]
    calibration = calibration_for(pipeline, variants)
    trials = [
        _try_all(pipeline, method, grid, cases, calibration, plan.seeds[0])
        for method, grid in grids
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


def candidates(
    space: Mapping[str, Sequence[Any]], current: Mapping[str, Any], fixed: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The current values first, then every other combination of the settings not `fixed`."""
    free = [key for key in space if key not in fixed]
    first = {key: current[key] for key in free}
    yield first
    for values in product(*(space[key] for key in free)):
        if (candidate := dict(zip(free, values, strict=True))) != first:
            yield candidate


def _try_all(
    pipeline: Pipeline,
    method: Method,
    grid: list[dict[str, Any]],
    cases: Sequence[Case],
    calibration: Calibration | None,
    seed: int,
) -> list[Trial]:
    trials, each_case = [], method.reset == "case"
    labelled = partial(_labelled, pipeline, cases)
    for tried in tqdm(grid, desc=method.label, unit="trial", disable=None, leave=False):
        try:
            adapter = pipeline.adapter(_variant(method, tried), seed, calibration)
            dice = dice_under_shifts(adapter, labelled, reset_each_case=each_case, seed=seed)
            trials.append(Trial(method.label, tried, dice))
        except InputError as error:
            if not trials:
                raise InputError(f"Method {method.label}: {error}") from error
            logger.warning("%s with %s is left out: %s", method.label, _as_text(tried), error)
    return trials


def dice_under_shifts(
    adapter: Adapter,
    cases: Callable[[], Iterable[tuple[Prepared, Mask]]],
    *,
    reset_each_case: bool,
    seed: int,
) -> dict[str, float]:
    """Mean Dice of the masks that a run would save, in each of `CONDITIONS`.

    `cases` gives the scans and their labels anew for each, which is streamed as a site of its own.
    The seed alone decides the shifts, so that all candidates meet the same scans.
    """
    scores = {}
    for condition in CONDITIONS:
        generator = torch.Generator().manual_seed(seed)
        dices = []
        for number, (scan, label) in enumerate(cases()):
            if number == 0 or reset_each_case:
                adapter.reset()
            shift = SHIFTS.get(condition)
            shifted = replace(scan, slices=shift(scan.slices, generator)) if shift else scan
            dices.append(mask_dice(predict(shifted, adapter).mask, label))
        scores[condition] = fmean(dices)
    return scores


def _labelled(pipeline: Pipeline, cases: Sequence[Case]) -> Iterator[tuple[Prepared, Mask]]:
    for case in cases:
        scan = pipeline.probe(case)
        label = case.read_label(scan.grid, pipeline.classes).ignoring(scan.ignored)
        check_reference(label, case.label, pipeline.classes_of(scan).names)
        yield scan, label


def _best(trials: list[Trial]) -> Trial:
    current, best = trials[0], max(trials, key=lambda trial: trial.mean)
    return best if best.mean >= current.mean + LEAST_GAIN else current


def _as_text(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())

"""Training the model that a config describes, into the file that it names."""

import logging
import os
from statistics import fmean

import torch
from torch import nn

from medtta.config.model import ModelSpec
from medtta.config.study import Config
from medtta.engine.failures import memory_explained
from medtta.errors import InputError
from medtta.models.checkpoints import SUFFIXES, build_network, write_checkpoint
from medtta.models.loaded import LoadedModel
from medtta.norms import batch_norm_layers, with_iabn
from medtta.runs.plan.setup import Setup
from medtta.training.cases import case_dice
from medtta.training.fitting import Augment, Lesson, Recipe, train

logger = logging.getLogger(__name__)

IABN_ALPHA = 4.0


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
        setup = Setup(config, LoadedModel(network, (), spec.adapter_options()))
        cases = setup.source_cases("train", labelled=True)
        has_val = config.source and config.source.val
        validation = setup.source_cases("val", labelled=True) if has_val else []
        logger.info("Training for %d steps on %d scans.", recipe.steps, len(cases))
        hardware = config.model_dump(include={"device", "precision"})
        train(network, [Lesson(cases, augment)], recipe, **setup.model.source_options, **hardware)
    write_checkpoint(network, spec.path, iabn_alpha=IABN_ALPHA if iabn else None)
    logger.info("Wrote %s.", spec.path)
    # The first setup's adapter holds a copy of the network as it was before training.
    trained = Setup(config, setup.model).baseline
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

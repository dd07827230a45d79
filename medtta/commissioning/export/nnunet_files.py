"""Writing an nnU-Net's results folder, with its previous stage and its post-processing."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from medtta.commissioning.export.code_files import copy_file
from medtta.errors import InputError
from medtta.models.checkpoints import read_checkpoint
from medtta.models.loaded import read_description
from medtta.models.nnunet.folder import (
    DATASET,
    FINAL,
    PLANS,
    Postprocessing,
    ResultsFolder,
    inherited,
)
from medtta.models.nnunet.loading import STOCK_TRAINER, Ensemble, trainer_of, unmirrored
from medtta.models.nnunet.readers import RECORDED, TrainingOrientation
from medtta.user_code import is_own_module

# All that nnU-Net reads to predict. Other keys hold case lists and free text.
_DATASET_KEYS = ("channel_names", "modality", "labels", "regions_class_order", "file_ending")
_PLANS_KEYS = (
    *("plans_name", "image_reader_writer", "label_manager", "original_median_spacing_after_transp"),
    *("transpose_forward", "transpose_backward", "foreground_intensity_properties_per_channel"),
)


def write_nnunet(original: ResultsFolder, network: nn.Module | None, folder: Path) -> None:
    """Without a `network`, the folds keep their own weights. A previous stage goes inside."""
    first = read_checkpoint(original.checkpoints[0], trust=original.spec.trust)
    trainer = trainer_of(first, original.spec)
    folder.mkdir(parents=True, exist_ok=True)
    _write_descriptions(original, folder, whole_plans=trainer is not None)
    shared = {
        "trainer_name": trainer.__name__ if trainer else STOCK_TRAINER,
        "inference_allowed_mirroring_axes": first.content.get("inference_allowed_mirroring_axes"),
        "init_args": {"configuration": original.configuration},
    }
    for fold, weights in enumerate(_weights(original, network)):
        (folder / f"fold_{fold}").mkdir()
        torch.save(shared | {"network_weights": weights}, folder / f"fold_{fold}" / FINAL)
    if original.postprocessing:
        _copy_postprocessing(original.postprocessing, folder)
    if earlier := original.previous:
        write_nnunet(earlier, None, folder / earlier.configuration)


def _weights(original: ResultsFolder, network: nn.Module | None) -> list[dict[str, Any]]:
    if network is None:
        checkpoints = (read_checkpoint(f, trust=original.spec.trust) for f in original.checkpoints)
        return [checkpoint.content["network_weights"] for checkpoint in checkpoints]
    network = unmirrored(network)
    members = network.members if isinstance(network, Ensemble) else [network]
    return [member.state_dict() for member in members]


def _write_descriptions(original: ResultsFolder, folder: Path, whole_plans: bool) -> None:
    """A trainer that builds its own network may read any key of the plans."""
    plans, dataset = read_description(original.plans), read_description(original.dataset)
    if not whole_plans:
        used = inherited(plans, original.configuration)
        plans = {key: plans[key] for key in _PLANS_KEYS if key in plans} | {"configurations": used}
    dataset = {key: dataset[key] for key in _DATASET_KEYS if key in dataset}
    if known := TrainingOrientation(original.path, None).known:
        dataset[RECORDED] = known
    for name, description in ((PLANS, plans), (DATASET, dataset)):
        (folder / name).write_text(json.dumps(description, indent=2))


def _copy_postprocessing(postprocessing: Postprocessing, folder: Path) -> None:
    for function, _ in postprocessing.steps:
        if is_own_module(function.__module__):
            raise InputError(
                f"{postprocessing.file}: calls {function.__module__}.{function.__name__}, which "
                "another machine would lack. Install that code as a package, or set "
                "`postprocessing: false` under `model`."
            )
    copy_file(postprocessing.file, folder / postprocessing.file.name)

"""Writing a network in the form that it came in, and the user's code that goes with it."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from medtta.config.model import ModelSpec
from medtta.models import hugging_face
from medtta.models.bundles.bundle import METADATA, Bundle
from medtta.models.checkpoints import read_checkpoint, write_checkpoint
from medtta.models.loaded import read_description
from medtta.models.loading import smp_spec
from medtta.models.nnunet.averaging import Ensemble, unmirrored
from medtta.models.nnunet.folder import FINAL, ResultsFolder, results_folder
from medtta.user_code import file_of, sources

logger = logging.getLogger(__name__)

_CASE_LISTS = {"training", "test", "dataset"}  # in an nnU-Net's dataset.json


def write_model(spec: ModelSpec, network: nn.Module, folder: Path) -> dict[str, Any]:
    """Returns the config's `model`, with paths from `folder`.

    Only the weights are taken from a checkpoint, which may also name its training patients.
    """
    path = Path("model")
    if nnunet := results_folder(spec):
        _write_nnunet(nnunet, spec.trust, network, folder / path)
    elif (spec.path / METADATA).is_file():
        _write_bundle(Bundle(spec), network, folder / path)
    elif hugging_face.is_folder(spec):
        hugging_face.save(network, spec.path, folder / path)
    elif spec.class_name or spec.path.is_dir():
        spec, path = smp_spec(spec) if spec.path.is_dir() else spec, Path("model.safetensors")
        alpha = read_checkpoint(spec.path, trust=spec.trust).iabn_alpha
        write_checkpoint(network, folder / path, iabn_alpha=alpha)
    else:
        torch.save(network, folder / (path := Path("model.pt")))
    stated = spec.model_dump(mode="json", exclude={"folds", "weights_key"}, exclude_defaults=True)
    if spec.class_name:
        stated["class"] = copy_code(spec.class_name, folder, "network")
    return stated | {"path": str(path)}


def copy_code(reference: str, folder: Path, role: str) -> str:
    """Copy a `file.py:name` and the neighbours that it imports, and return the new reference."""
    file, needed = file_of(reference), sources(reference)
    beside = [one for one in needed if file and one.is_relative_to(file.resolve().parent)]
    for elsewhere in needed:
        if elsewhere not in beside:
            logger.warning(
                "%s: is imported by name, so install it wherever the model goes.", elsewhere
            )
    if file is None:
        return reference
    for one in beside:
        _copy(one, folder / "code" / role / one.relative_to(file.resolve().parent))
    return f"code/{role}/{file.resolve().name}:{reference.rpartition(':')[2]}"


def _write_bundle(bundle: Bundle, network: nn.Module, folder: Path) -> None:
    for file in set(bundle.files) - {bundle.weights, bundle.spec.class_file}:
        _copy(file, folder / file.relative_to(bundle.spec.path))
    name = "model.pt" if bundle.weights.suffix == ".ts" else bundle.weights.name
    write_checkpoint(network, folder / "models" / name)


def _write_nnunet(original: ResultsFolder, trust: bool, network: nn.Module, folder: Path) -> None:
    _copy(original.plans, folder / original.plans.name)
    dataset = {k: v for k, v in read_description(original.dataset).items() if k not in _CASE_LISTS}
    (folder / original.dataset.name).write_text(json.dumps(dataset, indent=2))
    first = read_checkpoint(original.checkpoints[0], trust=trust).content
    shared = {key: first.get(key) for key in ("trainer_name", "inference_allowed_mirroring_axes")}
    shared["init_args"] = {"configuration": first["init_args"]["configuration"]}
    network = unmirrored(network)
    for fold, member in enumerate(network.members if isinstance(network, Ensemble) else [network]):
        (folder / f"fold_{fold}").mkdir()
        torch.save(
            shared | {"network_weights": member.state_dict()}, folder / f"fold_{fold}" / FINAL
        )


def _copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)

"""From a config's `model` to a network that is ready to adapt."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from medtta.errors import InputError
from medtta.models.building import beside_class_file, build_network
from medtta.models.checkpoints import Checkpoint, read_checkpoint
from medtta.models.loaded import LoadedModel
from medtta.models.spec import ModelSpec
from medtta.models.weights import load_weights


def load_model(spec: ModelSpec) -> LoadedModel:
    """Load the network strictly and offline, in eval mode."""
    files = model_files(spec)
    network = _load_checkpoint(_smp_spec(spec) if spec.path.is_dir() else spec)
    loaded = LoadedModel(network.eval(), files)
    return replace(loaded, options=loaded.options | spec.adapter_options())


def model_files(spec: ModelSpec) -> tuple[Path, ...]:
    """The files that decide the model's predictions, found without loading it."""
    if not spec.path.exists():
        raise InputError(f"{spec.path}: no such model. Check `path` under `model`.")
    if spec.path.is_dir():
        return (spec.path / "config.json", _smp_spec(spec).path)
    return (spec.path, spec.class_file) if spec.class_file else (spec.path,)


def _smp_spec(spec: ModelSpec) -> ModelSpec:
    file = spec.path / "config.json"
    arguments = json.loads(file.read_bytes())
    name = f"segmentation_models_pytorch.{arguments.pop('_model_class')}"
    changes = {"path": spec.path / "model.safetensors", "class_name": name, "args": arguments}
    return spec.model_copy(update=changes)


def _load_checkpoint(spec: ModelSpec) -> nn.Module:
    with beside_class_file(spec):
        checkpoint = read_checkpoint(spec.path, trust=spec.trust)
    if spec.class_name is None:
        return _pickled_network(checkpoint)
    network = build_network(spec)
    load_weights(network, checkpoint, spec.weights_key)
    return network


def _pickled_network(checkpoint: Checkpoint) -> nn.Module:
    network = checkpoint.content
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise InputError(
            f"{checkpoint.path}: holds weights but not the network's class. Add `class` and "
            "`args` under `model`, such as `class: monai.networks.nets.UNet`."
        )
    return network.module if isinstance(network, nn.DataParallel) else network

"""Copying out, and putting back, all that an adapter has learnt."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medtta.adapter.tensor_file import TensorFormat
from medtta.errors import InputError

State = dict[str, Tensor]

_FORMAT = TensorFormat("adapter state", version=1)


class Stateful:
    """An object whose tensors, modules, optimisers and generators make up its state."""


def capture(owner: Stateful) -> State:
    return {key: value.detach().clone() for key, value in _tensors(owner)}


@torch.no_grad()
def restore(owner: Stateful, state: State, device: torch.device) -> None:
    for name, value in list(vars(owner).items()):
        prefix = f"{name}/"
        own = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        if isinstance(value, Stateful):
            restore(value, own, device)
        elif isinstance(value, torch.Generator):
            value.set_state(own["state"])
        elif isinstance(value, torch.optim.Optimizer):
            _restore_optimizer(value, own)
        elif isinstance(value, nn.Module):
            _restore_module(value, own, device)
        elif isinstance(value, nn.Parameter):
            value.copy_(own["value"])
        elif isinstance(value, Tensor):
            setattr(owner, name, own["value"].to(value.device, copy=True))


def changes(owner: Stateful, initial: State) -> State:
    """What differs from `initial`, which is seldom more than a few thousand values."""
    return {
        key: value.detach().clone()
        for key, value in _tensors(owner)
        if key not in initial or not torch.equal(value, initial[key].to(value.device))
    }


def is_finite(owner: Stateful) -> bool:
    """Whether all the weights that are being trained are."""
    sums = [value.sum() for _, value in _tensors(owner) if value.requires_grad]
    return not sums or bool(torch.stack(sums).isfinite().all())


def save(learnt: State, path: str | Path, identity: dict[str, str]) -> None:
    _FORMAT.write(path, learnt, **identity)


def load(path: str | Path, identity: dict[str, str]) -> State:
    stored, saved_by = _FORMAT.read(path)
    if saved_by.get("weights") != identity["weights"]:
        raise InputError(f"{path}: saved for other weights. Load it with its own checkpoint.")
    if saved_by.get("calibration") != identity["calibration"]:
        raise InputError(f"{path}: saved with another calibration. Load it with that one.")
    # Settings added by a later release are absent from the file, and so do not count.
    then = {"method": saved_by["method"], **json.loads(saved_by["settings"])}
    now = {"method": identity["method"], **json.loads(identity["settings"])}
    for key, value in then.items():
        if now.get(key) != value:
            raise InputError(
                f"{path}: saved with {key}={value!r}, but this adapter has {now.get(key)!r}. "
                "Make the adapter as it was made then."
            )
    return stored


def _tensors(value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Stateful):
        for name, inner in vars(value).items():
            yield from ((f"{name}/{key}", tensor) for key, tensor in _tensors(inner))
    elif isinstance(value, torch.Generator):
        yield "state", value.get_state()
    elif isinstance(value, torch.optim.Optimizer):
        for index, moments in value.state_dict()["state"].items():
            yield from ((f"{index}.{key}", t) for key, t in moments.items() if t is not None)
    elif isinstance(value, nn.Module):
        yield from value.named_parameters()
        yield from value.named_buffers()
    elif isinstance(value, Tensor):
        yield "value", value


def _restore_module(module: nn.Module, state: State, device: torch.device) -> None:
    for name, parameter in module.named_parameters():
        parameter.copy_(state[name])
    for name, buffer in list(module.named_buffers()):
        if buffer.shape == state[name].shape:
            buffer.copy_(state[name])
        else:  # memories take their shapes from the data
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, state[name].to(device, copy=True))


def _restore_optimizer(optimizer: torch.optim.Optimizer, state: State) -> None:
    optimizer.zero_grad()  # a step may have failed halfway
    optimizer.state.clear()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for key, value in state.items():
        index, _, name = key.partition(".")
        parameter = parameters[int(index)]
        # Moments share their parameter's memory layout; a step count stays on the CPU.
        like = value if name == "step" else parameter
        optimizer.state[parameter][name] = torch.empty_like(like).copy_(value)

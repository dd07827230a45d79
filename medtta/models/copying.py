"""Making a copy of a user's module that can adapt, or saying why there can be none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from medtta.errors import InputError

_GIVE_THE_ORIGINAL = "Give the torch.nn.Module that it was made from, with its weights loaded."
_EXPORTS = {
    "ExportedProgram": "a torch.export program",
    "InferenceSession": "an ONNX session",
    "ModelProto": "an ONNX graph",
}


def adaptable(module: Any) -> nn.Module:
    """The network inside `torch.compile` and the data-parallel wrappers."""
    if exported := _EXPORTS.get(type(module).__name__):
        raise InputError(f"This is {exported}, which cannot be adapted. {_GIVE_THE_ORIGINAL}")
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module; got {type(module).__name__}.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return adaptable(module.module)
    if hasattr(module, "_orig_mod"):
        return adaptable(module.get_submodule("_orig_mod"))
    for name, layer in module.named_modules():
        if form := _compiled_form(layer, whole=not name):
            part = f"The network's `{name}`" if name else "The network"
            raise InputError(f"{part} is {form}, whose layers cannot adapt. {_GIVE_THE_ORIGINAL}")
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"The network's `{name}` has no values yet. Load its weights first.")
    return module


def _compiled_form(layer: nn.Module, *, whole: bool) -> str | None:
    # A scripted activation hides nothing that could adapt.
    if isinstance(layer, torch.jit.ScriptModule) and (whole or layer.state_dict()):
        return "TorchScript"
    if isinstance(layer, torch.fx.GraphModule):
        operations = (node.target for node in layer.graph.nodes)
        if any(getattr(operation, "namespace", "") == "aten" for operation in operations):
            return "a torch.export graph"
    return "quantised" if ".quantized." in type(layer).__module__ and _packed(layer) else None


def _packed(layer: nn.Module) -> bool:
    return any("_packed_params" in name for name in dir(layer))


def copy_of(module: nn.Module) -> nn.Module:
    # Weight norm and pruning leave computed tensors on a layer, which deepcopy refuses.
    held = (value for layer in module.modules() for value in _held(vars(layer)))
    computed = {id(value): value.detach().clone() for value in held if not value.is_leaf}
    try:
        return deepcopy(module, computed)
    except Exception as error:
        raise InputError(
            f"medtta adapts a copy of the network, and this one cannot be copied ({error}). "
            "Remove that attribute, or give the module inside it that does the segmenting."
        ) from error


def _held(value: Any, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _held(item, depth - 1)


class _Direct:
    @staticmethod
    def apply(function: Callable[..., Any], _preserve_rng_state: bool, *inputs: Any) -> Any:
        return function(*inputs)


def _around_nothing(*_: Any, **__: Any) -> Iterator[None]:
    yield


# What `checkpoint` looks up in its own module, however a network imported it.
_CHECKPOINTING = {
    name: (value, _Direct if name == "CheckpointFunction" else _around_nothing)
    for name, value in vars(checkpoint).items()
    if name == "CheckpointFunction" or name.startswith("_checkpoint_without_reentrant_generator")
}


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """Let gradient checkpointing just call its block. torch has no switch for that.

    A reentrant block hides its layers from a frozen input's gradient, and either kind runs twice,
    which would move a method's statistics twice and miss its hooks.
    """
    with ExitStack() as undo:
        for name, (original, direct) in _CHECKPOINTING.items():
            undo.callback(setattr, checkpoint, name, original)
            setattr(checkpoint, name, direct)
        yield

"""Copying out, and putting back, all that an adapter keeps.

Objects are put back in place, so an optimiser still holds the network's own weights afterwards.
"""

import logging
import operator
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from functools import partial
from inspect import isclass, ismodule, isroutine
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from medtta.models.folding import FoldedNetwork
from medtta.models.network import Network

_LITERALS = {type(None), bool, int, float, complex, str, bytes}
_CONSTANTS = (BaseModel, Enum, FoldedNetwork, PurePath, logging.Logger, partial, range, slice)
_CONSTANTS += (torch.device, torch.dtype, np.dtype)  # type: ignore[assignment]
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}


@dataclass
class State:
    """Every value that can be reached from an object, by a path such as `.bank.features`."""

    objects: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, list[Any]] = field(default_factory=dict)
    """Each one's kind, then what else it takes to restore it. See `_walk`."""
    tensors: dict[str, Tensor] = field(default_factory=dict)


def capture(owner: object, earlier: State | None = None) -> State:
    """Tensors that are as they were in `earlier` are shared with it, not copied again."""
    state, known = State(), earlier.tensors if earlier else {}
    for path, value, entry in _walk(owner, "", {}):
        state.objects[path], state.entries[path] = value, entry
        if entry[0] in ("tensor", "array"):
            now = value.detach() if entry[0] == "tensor" else torch.from_numpy(np.array(value))
            state.tensors[path] = known[path] if _equal(now, known.get(path)) else now.clone()
    return state


@torch.no_grad()
def restore(state: State, path: str = "") -> Any:
    """Give each object the content that it had, and return the one at `path`."""
    value, (kind, *details) = state.objects[path], state.entries[path]
    if kind == "alias":
        return state.objects[details[0]]
    if kind == "array":
        array = state.tensors[path].numpy()
        if not isinstance(value, np.ndarray):
            return array[()]
        if not np.array_equal(value, array):
            value[...] = array
    elif kind == "tensor":
        overwrite(value, state.tensors[path])
        if value.is_leaf:
            value.requires_grad, has_grad = details
            value.grad = restore(state, f"{path}.grad") if has_grad else None
    elif kind == "parts":
        parts = {name: restore(state, f"{path}.{name}") for name in details}
        value = state.objects[path] = _refilled(value, parts)
    return value


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    if not _equal(tensor, saved):
        alike = (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype)
        tensor.data = tensor.data.copy_(saved) if alike else saved.to(tensor.device, copy=True)


def is_finite(owner: object) -> bool:
    """Whether all the weights that are being trained are."""
    tensors = (value for _, value, entry in _walk(owner, "", {}) if entry[0] == "tensor")
    sums = [tensor.detach().sum().to("cpu") for tensor in tensors if tensor.requires_grad]
    return not sums or bool(torch.stack(sums).isfinite().all())


def _walk(value: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any, list[Any]]]:
    if _is_literal(value):
        yield path, value, ["literal", repr(value)]
    elif id(value) in seen:
        yield path, value, ["alias", seen[id(value)][0]]
    elif isinstance(value, _CONSTANTS) or isroutine(value) or isclass(value) or ismodule(value):
        yield path, value, ["constant"]
    elif isinstance(value, Tensor):
        seen[id(value)] = path, value
        has_grad = value.is_leaf and value.grad is not None
        yield path, value, ["tensor", value.is_leaf and value.requires_grad, has_grad]
        yield from _walk(value.grad, f"{path}.grad", seen) if has_grad else ()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        yield path, value, ["array"]
    elif (parts := _parts(value)) is None:
        yield path, value, ["opaque"]
    else:
        seen[id(value)] = path, value  # held, so that no later object gets this id
        yield path, value, ["parts", *parts]
        for name, part in parts.items():
            yield from _walk(part, f"{path}.{name}", seen)


def _is_literal(value: Any) -> bool:
    return type(value) in _LITERALS or (type(value) is tuple and all(map(_is_literal, value)))


def _equal(now: Tensor, then: Tensor | None) -> bool:
    return then is not None and now.dtype == then.dtype and torch.equal(now, then.to(now.device))


def _parts(value: Any) -> dict[str, Any] | None:
    """What an object holds, by name; None if there is no seeing inside it."""
    if isinstance(value, (dict, *_SEQUENCES)):
        items = [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
        return {str(position): item for position, item in enumerate(items)}
    if isinstance(value, torch.optim.Optimizer):
        return {"param_groups": value.state_dict()["param_groups"], **moments(value)}
    if isinstance(value, Network):  # the rest is what it has found out about the module
        return {"module": value.module}
    if isinstance(value, nn.Module):
        own = {name: part for name, part in vars(value).items() if name not in _MODULE_INTERNALS}
        return own | value._parameters | value._buffers | value._modules
    if isinstance(value, torch.Generator | np.random.RandomState):
        return {"state": value.get_state()}
    if isinstance(value, np.random.Generator):
        return {"state": value.bit_generator.state}
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if hasattr(value, "__dict__"):
        untracked = getattr(type(value), "untracked", ())
        return {name: part for name, part in vars(value).items() if name not in untracked}
    return {f.name: getattr(value, f.name) for f in fields(value)} if is_dataclass(value) else None


def _refilled(value: Any, parts: dict[str, Any]) -> Any:
    """The inverse of `_parts`."""
    items = list(parts.values())
    if isinstance(value, tuple | frozenset):
        if len(items) == len(value) and all(map(operator.is_, items, value)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        value.clear()
        for key, item in zip(items[::2], items[1::2], strict=True):
            value[key] = item
    elif isinstance(value, list | deque | set):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items)
    elif isinstance(value, torch.optim.Optimizer):
        for group, saved in zip(value.param_groups, parts.pop("param_groups"), strict=True):
            group.update(saved, params=group["params"])
        put_moments(value, parts)
    elif isinstance(value, torch.Generator):
        value.set_state(parts["state"].cpu())
    elif isinstance(value, np.random.RandomState):
        value.set_state(parts["state"])
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = parts["state"]
    elif isinstance(value, random.Random):
        value.setstate(parts["state"])
    else:
        present = _parts(value) if hasattr(value, "__dict__") else {}
        for name in (present or {}).keys() - parts.keys():
            delattr(value, name)
        for name, part in parts.items():
            if not present or name not in present or present[name] is not part:
                (setattr if isinstance(value, nn.Module) else object.__setattr__)(value, name, part)
    return value


def moments(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What it keeps for each weight, under names such as `0.exp_avg`."""
    by_weight = optimizer.state_dict()["state"]
    return {f"{n}.{key}": x for n, own in by_weight.items() for key, x in own.items()}


def put_moments(optimizer: torch.optim.Optimizer, parts: dict[str, Any]) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    optimizer.state.clear()
    for name, part in parts.items():
        index, _, key = name.partition(".")
        weight = weights[int(index)]
        # Moments share their weight's device and memory layout; a step count stays on the CPU.
        if isinstance(part, Tensor):
            like = part.cpu() if key == "step" or part.shape != weight.shape else weight
            part = torch.empty_like(like).copy_(part)
        optimizer.state[weight][key] = part

"""An adapter's state as a safetensors file: how it differs from the state at the start."""

import ast
import json
import logging
import re
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from medtta.adapter.privacy import empty_declared, pictures_in
from medtta.adapter.state import State, capture
from medtta.adapter.tensor_file import TensorFormat
from medtta.errors import InputError

logger = logging.getLogger(__name__)

_FORMAT = TensorFormat("adapter state", version=2)
_PLAIN = (list, tuple, set, frozenset, dict, Counter, OrderedDict, deque, np.ndarray, np.generic)


class UnsavableError(InputError):
    """The method keeps something that a file could not give back, or must not hold."""


def save(state: State, initial: State, path: str | Path, identity: dict[str, str]) -> None:
    """What the method lists in `holds_scans` is emptied, so that it carries on as the file will."""
    owner, method = state.objects[""], identity["method"]
    if owner.holds_scans:
        _say_emptied(method, ", ".join(sorted(owner.holds_scans)))
        empty_declared(owner, initial)
        state = capture(owner, initial)
    if place := next(pictures_in(state, initial), None):
        raise UnsavableError(
            f"{method} cannot be saved: `self{place}` has the shape of a scan's slices, and a "
            "saved state must show no patient. List that attribute in the class's `holds_scans`, "
            "so that saving empties it."
        )
    changed = json.dumps(_changes(state, initial, method))
    tensors = {key: t for key, t in state.tensors.items() if t is not initial.tensors.get(key)}
    device = owner.network.device.type
    _FORMAT.write(path, tensors, **identity, changed=changed, lost="[]", device=device)


@cache
def _say_emptied(method: str, names: str) -> None:
    logger.info(
        "%s: a saved state shows no patient, so its %s starts empty after each save. Later masks "
        "can differ a little from those of one unbroken stream.",
        *(method, names),
    )


def _changes(state: State, initial: State, method: str) -> dict[str, Any]:
    """Each changed value's entry, and where its object comes from."""
    changed: dict[str, Any] = {}
    at_start = {id(value): place for place, value in reversed(initial.objects.items())}
    for place, entry in state.entries.items():
        value, same_entry = state.objects[place], entry == initial.entries.get(place)
        if entry[0] in ("literal", "alias"):
            changed |= {} if same_entry else {place: (entry, None)}
        elif entry[0] == "opaque" or not (same_entry and initial.objects[place] is value):
            known = id(value) in at_start
            made = ["initial", at_start[id(value)]] if known else _recipe(value, state.objects[""])
            if not made or entry[0] == "opaque":
                raise UnsavableError(
                    f"{method} cannot be saved: a loaded state would lack what `self{place}`, a "
                    f"{type(value).__name__}, holds. Create it in `setup`, keep plain values in "
                    "it, or, if it changes no mask, list it in the class's `untracked`."
                )
            changed[place] = entry, made
    return changed


def holds_slices(path: Path) -> bool:
    """Up to 0.2.0, `note` saved its reservoir of slices."""
    try:
        with safe_open(path, "pt") as file:
            return any(re.search(r"reservoir[./]item", key) for key in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError):
        return False


def load(path: str | Path, initial: State, identity: dict[str, str], device: torch.device) -> State:
    tensors, header = _FORMAT.read(path)
    _check_identity(path, header, identity)
    state = State(dict(initial.objects), dict(initial.entries), dict(initial.tensors))
    try:
        if header["version"] == "1":
            tensors, header = _from_version_1(tensors, initial)
        state.tensors |= tensors
        for place in set(json.loads(header["lost"])) - initial.entries.keys():  # up to 0.2.0
            state.entries[place], state.objects[place] = ["literal"], None
        changed = json.loads(header["changed"])
        if header.get("device") != "cuda":
            _place_tensors(changed, state.tensors, initial)
        for place, (entry, made) in changed.items():
            state.entries[place] = entry
            if entry[0] == "literal":
                state.objects[place] = _literal(ast.parse(entry[1], mode="eval").body)
            else:
                state.objects[place] = made and _made(made, state, place, initial, device)
    except (LookupError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path}: does not fit this method's code ({error!r}). Load it with the code that "
            "saved it."
        ) from error
    return state


def _place_tensors(changed: dict[str, Any], tensors: dict[str, Tensor], initial: State) -> None:
    """Say which belong on the network's device, where the file cannot be trusted to.

    On a CPU all lie there together, and on `cuda`, 0.2.0 found that none did.
    """
    recipes = {place: made for place, (_, made) in changed.items() if made and made[0] == "tensor"}
    if len({made[1] for made in recipes.values()}) > 1:
        return
    for place, made in recipes.items():
        first = initial.tensors.get(place)
        made[1] = first is None or first.shape != tensors[place].shape or not first.is_cpu


def _recipe(value: Any, owner: Any) -> list[Any] | None:
    """How to make an empty object like this one, if that takes none of its class's code."""
    if isinstance(value, Tensor):
        return ["tensor", value.device == owner.network.device, isinstance(value, nn.Parameter)]
    kind = np.generic if isinstance(value, np.generic) else type(value)
    recipe = ["class", kind.__module__, kind.__name__, getattr(value, "maxlen", None)]
    return recipe if _class(kind.__module__, kind.__name__, owner) is kind else None


def _class(module: str, name: str, owner: object) -> Any:
    """Only plain containers, records and the method's own classes, so that loading runs no code."""
    own = type(owner).__module__
    kind = getattr(sys.modules.get(module, sys.modules.get(own)), name, None)
    if not isinstance(kind, type) or issubclass(kind, nn.Module | torch.optim.Optimizer):
        return None
    record = is_dataclass(kind) or hasattr(kind, "_make")
    return kind if kind in _PLAIN or record or kind.__module__ == own else None


def _made(recipe: list[Any], state: State, place: str, initial: State, device: torch.device) -> Any:
    match recipe:
        case ["initial", origin]:
            return initial.objects[origin]
        case ["tensor", on_device, parameter]:
            tensor = state.tensors[place].to(device if on_device else "cpu", copy=True)
            return nn.Parameter(tensor, requires_grad=False) if parameter else tensor
        case ["class", module, name, maxlen] if kind := _class(module, name, initial.objects[""]):
            if kind in (np.ndarray, np.generic):
                return state.tensors[place].numpy().copy() if kind is np.ndarray else None
            empty = tuple.__new__ if issubclass(kind, tuple) else kind.__new__
            return deque(maxlen=maxlen) if kind is deque else empty(kind)
    raise LookupError(f"self{place}")


def _literal(node: ast.expr) -> Any:
    """`ast.literal_eval`, which does not know inf and nan."""
    if isinstance(node, ast.Tuple):
        return tuple(map(_literal, node.elts))
    text = ast.unparse(node)
    return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(node)


def _check_identity(path: str | Path, header: dict[str, str], identity: dict[str, str]) -> None:
    if header.get("weights") != identity["weights"]:
        raise InputError(f"{path}: saved for other weights. Load it with its own checkpoint.")
    if header.get("calibration") != identity["calibration"]:
        raise InputError(f"{path}: saved with another calibration. Load it with that one.")
    # What a later release adds is absent from the file, and so does not count.
    then, now = (_choices(source) for source in (header, identity))
    for key, values in then.items():
        if not any(value in now.get(key, [None]) for value in values):
            value, ours = values[0], now.get(key, [None])[0]
            raise InputError(
                f"{path}: saved with {key}={value!r}, but this adapter has {ours!r}. "
                "Make the adapter as it was made then."
            )


def _choices(identity: dict[str, str]) -> dict[str, list[Any]]:
    settings = {"method": identity["method"], **json.loads(identity["settings"])}
    return {key: [x] for key, x in settings.items()} | json.loads(identity.get("reading", "{}"))


def _from_version_1(stored: dict[str, Tensor], initial: State) -> tuple[Any, dict[str, str]]:
    """It held tensors alone, under keys such as `seen/value` and `optimizer/0.exp_avg`."""
    tensors: dict[str, Tensor] = {}
    changed: dict[str, Any] = {}
    for key, tensor in stored.items():
        place = "." + key.removesuffix("/value").replace("/", ".")
        holder, _, name = f".{key}".rpartition("/")
        holder = holder.replace("/", ".")
        if isinstance(initial.objects[holder], torch.optim.Optimizer):
            entry = changed.setdefault(holder, [[*initial.entries[holder]], ["initial", holder]])[0]
            entry.append(name)
            changed[place] = ["tensor", False, False], ["tensor", False, False]
        elif initial.entries[holder][0] != "alias" and place not in initial.entries:
            raise LookupError(key)
        elif place in initial.tensors and initial.tensors[place].shape != tensor.shape:
            changed[place] = initial.entries[place], ["tensor", True, False]
        tensors[place] = tensor
    return tensors, {"changed": json.dumps(changed), "lost": "[]"}

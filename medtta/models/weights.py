"""Finding a network's weights inside a checkpoint, whatever they are nested or prefixed under."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from medtta.errors import InputError
from medtta.models.checkpoints import Checkpoint
from medtta.names import some_of

Weights = dict[str, Tensor]

MAX_NESTING = 4
# A training wrapper's own buffers, which play no part in a prediction.
TRAINING_ONLY = re.compile("loss|criterion|(?<![a-z])metric", re.IGNORECASE)


def load_weights(
    network: nn.Module,
    checkpoint: Checkpoint,
    key: str | None = None,
    *,
    remedy: str = "Give the `class` and `args` that the checkpoint was trained with.",
) -> None:
    """Load the one set of tensors that fits exactly. `key` says where, if several do."""
    expected = network.state_dict(keep_vars=True)
    places = dict(_places(checkpoint.content, expected))
    if not places:
        raise InputError(
            f"{checkpoint.path}: holds no weights. Save `network.state_dict()` to that file."
        )
    if key is not None:
        if key not in places:
            raise InputError(
                f"{checkpoint.path}: has no weights under `weights_key: {key}`. "
                f"Choose from: {some_of(list(filter(None, places))) or 'none; remove it'}."
            )
        places = {key: (places[key][0], [])}
    weights = _only_fit(checkpoint, places, expected, type(network).__name__, remedy)
    network.load_state_dict(network.state_dict() | weights)


def _only_fit(
    checkpoint: Checkpoint,
    places: dict[str, tuple[Weights, list[str]]],
    expected: Weights,
    network_name: str,
    remedy: str,
) -> Weights:
    fitting = {place: found for place, found in places.items() if not _faults(found[0], expected)}
    if not fitting:
        nearest, _ = max(places.values(), key=lambda found: len(found[0].keys() & expected.keys()))
        raise InputError(
            f"{checkpoint.path}: does not fit {network_name}: "
            f"{'; '.join(_faults(nearest, expected))}. {remedy}"
        )
    (place, (weights, beside)), *others = fitting.items()
    if not all(_same(weights, other) for _, (other, _) in others):
        raise InputError(
            f"{checkpoint.path}: holds several sets of weights that fit {network_name}. "
            f"Choose one with `weights_key` under `model`: {', '.join(fitting)}."
        )
    if unused := [name for name in beside if not TRAINING_ONLY.search(name)]:
        raise InputError(
            f"{checkpoint.path}: {network_name} fits `{place}`, but the saved model also has "
            f"{some_of(unused, 3)}. If those affect its predictions, name the enclosing class or "
            f"repeat them in `preprocess`. To leave them out, set `weights_key: {place}` "
            "under `model`."
        )
    return weights


def _places(content: object, expected: Weights) -> Iterator[tuple[str, tuple[Weights, list[str]]]]:
    """Each dotted place that might hold the weights: its tensors, and the names beside them."""
    for entry, tensors in _state_dicts(content):
        for prefix in _prefixes(tensors, expected):
            inside = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            beside = [name for name in tensors if not name.startswith(prefix)]
            yield (entry + prefix).rstrip("."), (inside, beside)


def _state_dicts(content: object, entry: str = "", depth: int = 0) -> Iterator[tuple[str, Weights]]:
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping) or depth > MAX_NESTING:
        return
    # torch.compile inserts `_orig_mod.` wherever it wrapped a module.
    tensors = {
        str(name).replace("_orig_mod.", ""): value
        for name, value in content.items()
        if isinstance(value, Tensor)
    }
    if tensors:
        yield entry, tensors
    for name, value in content.items():
        if isinstance(name, str):
            yield from _state_dicts(value, f"{entry}{name}.", depth + 1)


def _prefixes(tensors: Weights, expected: Weights) -> list[str]:
    """Whatever precedes the network's longest key, since its own keys may begin `model.` too."""
    anchor = max(expected, key=len, default="")
    found = [name.removesuffix(anchor) for name in tensors if f".{name}".endswith(f".{anchor}")]
    first_parts = {name.partition(".")[0] + "." for name in tensors}
    return found or ["", *(first_parts if len(first_parts) == 1 else ())]


def _faults(weights: Weights, expected: Weights) -> list[str]:
    # safetensors keeps only one name of a shared tensor, and old files lack the batch counters.
    supplied = {id(expected[name]) for name in weights.keys() & expected.keys()}
    problems = {
        "the file lacks": [
            name
            for name, tensor in expected.items()
            if id(tensor) not in supplied and not name.endswith("num_batches_tracked")
        ],
        "the network lacks": [name for name in weights if name not in expected],
        "shapes differ for": [
            f"{name} (file {tuple(tensor.shape)}, network {tuple(expected[name].shape)})"
            for name, tensor in weights.items()
            if name in expected and tensor.shape != expected[name].shape
        ],
        "the network shares, but the file does not,": _untied(weights, expected),
    }
    return [f"{problem} {some_of(names, 3)}" for problem, names in problems.items() if names]


def _untied(weights: Weights, expected: Weights) -> list[str]:
    """Names of one tensor that the file gives different values, of which the last would win."""
    first: dict[int, Tensor] = {}
    return [
        name
        for name, tensor in weights.items()
        if name in expected
        and (other := first.setdefault(id(expected[name]), tensor)) is not tensor
        and not torch.equal(other, tensor)
    ]


def _same(first: Weights, second: Weights) -> bool:
    return all(torch.equal(first[name], second[name]) for name in first.keys() & second.keys())

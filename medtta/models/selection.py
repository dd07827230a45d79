"""Finding the segmentation among the several things that a network may return."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from medtta.errors import InputError

Key = str | int
Place = tuple[Key, ...]

_USUAL_KEYS = ("logits", "out", "output", "seg", "segmentation", "pred", "mask", "masks")
_TELLING = re.compile(r"^(?!.*(aux|deep|ds|side|coarse|low)).*(seg|mask|logit|pred|prob)", re.I)
_LEARNT = re.compile(r"Convolution|Addmm|^Mm|Rearranged")  # among autograd's names


def at(result: Any, place: Place) -> Tensor:
    """The entry in that place. In training mode, a list of heads may stand there: its first."""
    for key in place:
        result = result if isinstance(result, Tensor) else _entries(result)[key]
    maps = dict(_maps(result, ()))
    return maps[_finest(maps)]


def locate(run: Callable[[Tensor], Any], example: Tensor, result: Any, key: Key | None) -> Place:
    """Where the segmentation is. InputError if another map could as well be it."""
    stated, part = _follow(result, key)
    maps = dict(_maps(part, stated))
    if len(maps) == 1:
        return _finest(maps)
    graph = _Graph(run, example, list(maps))
    maps = {place: one for place, one in maps.items() if not graph.is_mask(place, one)} or maps
    first = _finest(maps)
    alike = [place for place in maps if graph.same_result(first, place, maps)]
    rivals = [place for place in maps if place not in alike and _rivals(place, first, maps, graph)]
    if not rivals:
        # Beside their logits, probabilities also tell whether they are a softmax's or a sigmoid's.
        return next((one for one in alike if _is_activation(maps[one], maps[first])), first)
    heads = [place for place in maps if place == first or place in rivals]
    if all(maps[one].shape == maps[first].shape for one in heads) and (
        deepest := graph.deepest_of_supervised(heads)
    ):
        return deepest
    listed = ", ".join(
        f"{_written(one)} ({'×'.join(map(str, maps[one].shape[1:]))})" for one in heads
    )
    raise InputError(
        f"The network returns several maps that could be the segmentation: {listed}. Set "
        "`output_key` (under `model`) to the one that your own pipeline uses."
    )


def _rivals(other: Place, first: Place, maps: dict[Place, Tensor], graph: "_Graph") -> bool:
    """Whether `other` could be the segmentation, where `first` is the first of the finest maps."""
    theirs, ours = maps[other], maps[first]
    if theirs.dim() != ours.dim() or theirs.shape[2:].numel() == 1:  # a classifier's
        return False
    wider = theirs.shape[1] > ours.shape[1]
    if wider and graph.feeds(other, first):  # its features
        return False
    if theirs.shape[2:] == ours.shape[2:]:
        return True
    if theirs.shape[1] == ours.shape[1]:  # deep supervision
        return False
    # Coarse logits may stand beside a finer map of features, or a reconstructed image.
    later = list(maps).index(other) > list(maps).index(first)
    return not (later and graph.feeds(other, first))


def _follow(result: Any, key: Key | None) -> tuple[Place, Any]:
    place: list[Key] = []
    whole = key is None or isinstance(result, Tensor) or key in _entries(result)
    parts = [key] if whole else str(key).split(".")
    for part in parts:
        if part is None or isinstance(result, Tensor):
            break
        entries = _entries(result)
        found: Key = part
        if found not in entries and str(found).removeprefix("-").isdecimal():
            found = int(found)
            if -len(entries) <= found < len(entries) and not isinstance(result, Mapping):
                found = list(entries)[found]
        if found not in entries:
            raise InputError(f"output_key is {key!r}, but the network returns {list(entries)}.")
        place.append(found)
        result = entries[found]
    return tuple(place), result


def _maps(result: Any, place: Place) -> list[tuple[Place, Tensor]]:
    """Those that might be the segmentation. Beside a usual name, only a like name counts."""
    if isinstance(result, Tensor):
        return [(place, result)]
    entries = _entries(result)
    names = [name for name in _USUAL_KEYS if entries.get(name) is not None]
    others = [name for name, entry in entries.items() if name not in names and _has_map(entry)]
    if names:
        others = [name for name in others if _TELLING.match(str(name))]
        # Labels are taken, and then refused, only where no scores stand beside them.
        names = [name for name in names if _has_map(entries[name])] or names[: not others]
    if not names + others:
        raise InputError(
            f"The network returns {list(entries)}: set output_key to the segmentation's entry."
        )
    return [found for name in names + others for found in _maps(entries[name], (*place, name))]


def _finest(maps: dict[Place, Tensor]) -> Place:
    return max(maps, key=lambda place: maps[place].shape[2:].numel())


def _entries(result: Any) -> dict[Key, Any]:
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, list | tuple):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in fields(result)}
    raise InputError(
        f"The network returns a {type(result).__name__}. Wrap it in a module that returns a "
        "tensor, or a tuple, list or dict of them."
    )


def _has_map(entry: Any) -> bool:
    if isinstance(entry, Mapping | list | tuple):
        return any(map(_has_map, _entries(entry).values()))
    return isinstance(entry, Tensor) and entry.is_floating_point()


def _is_activation(result: Tensor, logits: Tensor) -> bool:
    readings = [logits.float().sigmoid(), logits.float().softmax(1)]
    return any(_close(result, reading) for reading in readings[: logits.shape[1]])


def _close(result: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if result.dtype == torch.float32 else 1e-2
    return torch.allclose(result.float(), expected.float(), atol=tolerance)


class _Graph:
    """Which operations each of a network's maps depends on. It runs the network only if asked."""

    def __init__(self, run: Callable[[Tensor], Any], example: Tensor, places: list[Place]) -> None:
        self._run, self._example, self._places = run, example, places

    @cached_property
    def _operations(self) -> dict[Place, list[Any]]:
        """The last one first. A map that was detached has none."""
        # Only the graph is wanted, and none of the activations that a backward pass would need.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved)
        with torch.inference_mode(False), torch.enable_grad(), forgetting:
            result = self._run(self._example.clone().requires_grad_())
        found = {}
        for place in self._places:
            seen, waiting = dict[Any, None](), [at(result, place).grad_fn]
            while waiting:
                if (node := waiting.pop()) is not None and node not in seen:
                    seen[node] = None
                    waiting += [parent for parent, _ in node.next_functions]
            found[place] = list(seen)
        return found

    def _layers(self, place: Place) -> set[Any]:
        return {node for node in self._operations[place] if _LEARNT.search(node.name())}

    def is_mask(self, place: Place, result: Tensor) -> bool:
        """Whether it holds labels as floats, beside maps that a gradient passes through."""
        if not torch.equal(result, result.round()):
            return False
        return not self._operations[place] and any(self._operations.values())

    def feeds(self, one: Place, other: Place) -> bool:
        """Whether `other` is computed from `one`, by further learnt layers."""
        last = self._operations[one][:1]
        further = self._layers(one) < self._layers(other)
        return further and any(node in self._operations[other] for node in last)

    def same_result(self, one: Place, other: Place, maps: dict[Place, Tensor]) -> bool:
        """Such as logits and their probabilities. Two heads may agree on a blank scan by chance."""
        a, b = maps[one], maps[other]
        if a is b or a.shape != b.shape or a.dim() < 3:
            return a is b
        if not (_close(a, b) or _is_activation(a, b) or _is_activation(b, a)):
            return False
        ours, theirs = self._layers(one), self._layers(other)
        return ours == theirs or not (ours and theirs)

    def deepest_of_supervised(self, heads: list[Place]) -> Place | None:
        """The result of deep supervision, as in UNet++ and U²-Net.

        Its three or more heads are ever deeper or ever shallower, and the others branch off the
        way to the deepest by one layer at most.
        """
        for ordered in (heads, heads[::-1]) if len(heads) > 2 else ():
            layers = [self._layers(head) for head in ordered]
            deeper = all(len(a) < len(b) for a, b in pairwise(layers))
            if deeper and all(len(own - layers[-1]) <= 1 for own in layers):
                return ordered[-1]
        return None


def _written(place: Place) -> str:
    return ".".join(map(str, place))

"""Finding the segmentation among the several things that a network may return."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from medtta.errors import InputError

Key = str | int
Place = tuple[Key, ...]

_USUAL_KEYS = ("logits", "out", "output", "seg", "segmentation", "pred", "mask", "masks")


def at(result: Any, place: Place) -> Tensor:
    """The entry in that place. In training mode, a list of heads may stand there: its first."""
    for key in place:
        result = result if isinstance(result, Tensor) else _entries(result)[key]
    return result if isinstance(result, Tensor) else _choose(result, ())[0][1]


def locate(
    run: Callable[[Tensor], Any], example: Tensor, result: Any, key: Key | None
) -> tuple[Place, str | None]:
    """Where the segmentation is, and a warning if it might as well be elsewhere.

    Of a tuple or list, it is the first map at the highest resolution, unless each of three or
    more like maps comes from more layers than the one before, as in UNet++.
    """
    stated, part = _follow(result, key)
    (place, chosen), *others = _choose(part, stated)
    rivals = [(where, other) for where, other in others if not _says_the_same(chosen, other)]
    if not rivals:
        return place, None
    heads = [place, *(where for where, other in rivals if other.shape == chosen.shape)]
    which = "first at the highest resolution"
    if len(heads) > 2 and all(a < b for a, b in pairwise(_depths(run, example, heads))):
        which = "last and deepest"
    taken = heads[-1] if which == "last and deepest" else place
    listed = ", ".join(
        f"{_written(where)} ({'×'.join(map(str, entry.shape[1:]))})"
        for where, entry in [(place, chosen), *rivals]
    )
    return taken, (
        f"The network returns several maps that could be the segmentation: {listed}. medtta takes "
        f"{_written(taken)}, the {which}. Set `output_key` to the one that your own pipeline uses."
    )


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


def _choose(result: Any, place: Place) -> list[tuple[Place, Tensor]]:
    """The likeliest map, followed by its rivals."""
    if isinstance(result, Tensor):
        return [(place, result)]
    entries = _entries(result)
    if named := [name for name in _USUAL_KEYS if entries.get(name) is not None]:
        return _choose(entries[named[0]], (*place, named[0]))
    groups = [_choose(entry, (*place, name)) for name, entry in entries.items() if _has_map(entry)]
    sizes = [group[0][1].shape[2:].numel() for group in groups]
    if not groups or (sizes.count(max(sizes)) > 1 and isinstance(result, Mapping)):
        raise InputError(
            f"The network returns {list(entries)}: set output_key to the segmentation's entry."
        )
    first = sizes.index(max(sizes))
    best, rivals = groups[first][0][1], groups[first][1:]
    for index, ((where, other), *_) in enumerate(groups):
        # Coarse logits may come before a finer map of features.
        earlier = index < first and other.dim() == best.dim() and other.shape[1] != best.shape[1]
        if earlier or (index > first and other.shape[2:] == best.shape[2:]):
            rivals.append((where, other))
    return [groups[first][0], *rivals]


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


def _says_the_same(one: Tensor, other: Tensor) -> bool:
    """Such as logits beside their own probabilities."""
    return one.shape == other.shape and any(
        torch.allclose(reading, b.float(), atol=1e-3 if b.dtype == torch.float32 else 1e-2)
        for a, b in ((one.float(), other), (other.float(), one))
        for reading in (a, a.softmax(1), a.sigmoid())
    )


def _depths(run: Callable[[Tensor], Any], example: Tensor, places: list[Place]) -> list[int]:
    """How many operations each of these maps depends on."""
    # Only the graph is wanted, and none of the activations that a backward pass would need.
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved)
    with torch.enable_grad(), forgetting:
        result = run(example.clone().requires_grad_())
    depths = []
    for place in places:
        seen, waiting = set(), [at(result, place).grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
        depths.append(len(seen))
    return depths


def _written(place: Place) -> str:
    return ".".join(map(str, place))

"""What one transform did to each image that it was given.

MONAI's spatial transforms are undone by their own inverses, and its intensity transforms move
nothing. Any other transform is watched at work on this very scan.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms as monai
from monai.data import MetaTensor
from torch import Tensor

from medtta.errors import InputError
from medtta.preprocessing.pipelines.keys import NO_KEY
from medtta.preprocessing.pipelines.marks import Seen, comes_back, marks_for, shift_behind
from medtta.preprocessing.pipelines.moves import (
    Inverse,
    Move,
    Rearrangement,
    in_three_axes,
    name_of,
    not_invertible,
    plain,
)

Images = dict[str, Any]

_MOVING = ("monai.transforms.spatial.", "monai.transforms.croppad.")
_STILL = ("monai.transforms.intensity.", "monai.transforms.io.")
_CONVERTING = ("Ensure", "ToTensor", "ToNumpy", "ToDevice", "ToMeta", "FromMeta", "CastTo")
_FILING = (monai.ConcatItemsd, monai.CopyItemsd, monai.SelectItemsd, monai.DeleteItemsd)


class Trail(NamedTuple):
    """How an image in the pipeline came from the scan."""

    channel_axis: int | None
    """None for a single channel, whether or not it has an axis."""
    moves: tuple[Move, ...]
    changes: frozenset[int] = frozenset()
    """The numbers of the steps that changed it."""
    fault: InputError | None = None
    """Why there is no way back, which matters only if the network takes this image."""


def traced(
    step: Any, number: int, data: Images, trails: dict[str, Trail]
) -> tuple[Images, dict[str, Trail]]:
    for key in trails:
        if isinstance(data[key], MetaTensor):
            data[key].applied_operations = []
    trusted = _converts(step) or _is_from(step, (*_MOVING, *_STILL))
    given = data if trusted else deepcopy(data)
    result = applied(step, given)
    images = [key for key, value in result.items() if _is_image(value)]
    if not images:
        raise InputError(
            f"the pipeline's {name_of(step)} leaves no image. Let every transform return one."
        )
    # MONAI's own transforms change only the keys that they list, and never in place unless so.
    listed = () if isinstance(step, _FILING) else getattr(step, "keys", images)
    touched = listed if _is_from(step, ("monai.",)) else images
    followed = {}
    for key in images:
        if key in trails and key not in touched and result[key] is given[key]:
            followed[key] = trails[key]
        elif key in trails or not trusted:
            followed[key] = _Tracer(step, data, trails, key, result[key]).trail(number)
    return result, followed


def applied(step: Any, data: Images) -> Images:
    try:
        result = step(data[NO_KEY]) if NO_KEY in data else step(dict(data))
    except MemoryError:
        raise
    except KeyError as error:
        raise InputError(
            f"the pipeline's {name_of(step)} needs {error}, but only the scan is loaded. "
            "Give the transforms that you use where there is no label."
        ) from error
    except Exception as error:  # the user's own code
        raise InputError(f"the pipeline's {name_of(step)} fails: {error}") from error
    return result if isinstance(result, dict) and NO_KEY not in data else {NO_KEY: result}


class _Tracer:
    """Finds the image that a step made `after` from, and how it moved that image's voxels."""

    def __init__(
        self, step: Any, data: Images, trails: dict[str, Trail], key: str, after: Any
    ) -> None:
        self._step, self._data, self._trails = step, data, trails
        self._key, self._after = key, after

    def trail(self, number: int) -> Trail:
        step, trails, key = self._step, self._trails, self._key
        own = [key] if key in trails else []
        listed = [name for name in getattr(step, "keys", ()) if name in trails]
        joins = isinstance(step, monai.ConcatItemsd)
        parents = list(dict.fromkeys([*([] if joins else own), *listed, *trails]))
        known = self._known() if own else None
        found = known and (key, known)
        found = found or next(((p, t) for p in parents for t in self._watched(p)), None)
        parent, trail = found or (parents[0], self._lost(parents[0]))
        before, after = plain(self._data[parent]), plain(self._after)
        copied = not known and before.shape == after.shape and torch.equal(before, after)
        if _converts(step) or copied:
            return trail
        # An image that has grown, or that is new, may hold something of each of the others.
        mixed = not known and (not own or after.numel() > before.numel())
        earlier = [one.changes for one in trails.values()] if mixed else []
        return trail._replace(changes=trail.changes.union([number], *earlier))

    def _known(self) -> Trail | None:
        step, trail, before = self._step, self._trails[self._key], self._data[self._key]
        if _converts(step) or _is_from(step, _STILL):
            axis = trail.channel_axis
            if "ChannelFirst" in name_of(step) and len(self._after) > 1:
                axis = 0
            shape = in_three_axes(before, trail.channel_axis).shape
            same = in_three_axes(self._after, axis).shape == shape
            return trail._replace(channel_axis=axis) if same else None
        inverse = Inverse.recorded(step, self._key, before, self._after)
        if inverse is None or not _is_from(step, _MOVING):
            return None
        if trail.fault:
            return trail
        # A stack of slices may pass for channels, once a transform has put them first.
        stacked = any(isinstance(move, Rearrangement) for move in trail.moves[1:])
        if trail.channel_axis == 0 or len(before) == 1 or (stacked and not trail.channel_axis):
            return trail._replace(moves=(*trail.moves, inverse))
        raise InputError(
            f"the pipeline's {name_of(step)} gets an array of {tuple(before.shape)}, whose "
            "first axis is not its channels. Put EnsureChannelFirst before it."
        )

    def _watched(self, parent: str) -> Iterator[Trail]:
        trail, before, after = self._trails[parent], self._data[parent], self._after
        shape = tuple(in_three_axes(before, trail.channel_axis).shape[1:])
        channels_first = trail.channel_axis == 0 or len(before) == 1
        inverse = Inverse.recorded(self._step, parent, before, after)
        long_axes = [axis for axis in np.argsort(after.shape).tolist() if after.shape[axis] > 1]
        for seen in self._marked(parent) if len(shape) == 3 else ():
            for axis in (None, *long_axes):
                if shift := shift_behind(seen, shape, axis):
                    moves = trail.moves if shift.is_idle else (*trail.moves, shift)
                    yield trail._replace(channel_axis=axis, moves=moves)
            if inverse and parent == self._key and channels_first and _works(seen, shape, inverse):
                axis = 0 if len(after) > 1 else None
                yield trail._replace(channel_axis=axis, moves=(*trail.moves, inverse))

    def _marked(self, parent: str) -> Iterator[Seen]:
        before, axis = self._data[parent], self._trails[parent].channel_axis
        after = plain(self._after).cpu().float()
        for marks in marks_for(in_three_axes(before, axis).cpu()):
            change = torch.zeros(after.shape)
            for pick in marks.levels:
                data = deepcopy(self._data)
                data[parent] = before.clone() if isinstance(before, Tensor) else before.copy()
                marks.paint(in_three_axes(data[parent], axis), pick)
                result: Any = applied(self._step, data).get(self._key)
                if not _is_image(result) or result.shape != after.shape:
                    break
                change += (plain(result).cpu().float() - after).abs_().nan_to_num_()
            else:
                yield marks, change

    def _lost(self, parent: str) -> Trail:
        before, after = tuple(self._data[parent].shape), tuple(self._after.shape)
        why = "it moves voxels, and not just by turning, flipping, cropping or padding"
        why += f" ({before} becomes {after})" * (before != after)
        trail = self._trails[parent]
        return Trail(None, (), trail.changes, trail.fault or not_invertible(self._step, why))


def _works(seen: Seen, shape: tuple[int, ...], inverse: Inverse) -> bool:
    try:
        return comes_back(seen, shape, inverse)
    except InputError:
        return False


def _is_image(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim >= 2


def _converts(step: Any) -> bool:
    return _is_from(step, ("monai.",)) and name_of(step).startswith(_CONVERTING)


def _is_from(step: Any, modules: tuple[str, ...]) -> bool:
    return type(step).__module__.startswith(modules)

"""The two ways in which a transform may move voxels, each with its way back.

`undo` takes maps of (count, ...) that lie on the transform's result, and puts them on its input.
"""

from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.utils import convert_applied_interp_mode
from torch import Tensor
from torch.nn.functional import pad

from medtta.data.io.volume import Axes, Shape
from medtta.errors import InputError


class Rearrangement(NamedTuple):
    """Voxels that were turned, flipped, cropped or padded, but not resampled."""

    axes: Axes
    start: tuple[int, ...]
    """The voxel of the turned input at which the result starts. It is negative after padding."""
    earlier_shape: Shape
    later_shape: Shape

    @classmethod
    def turning(cls, axes: Axes, shape: Shape) -> Self:
        return cls(axes, (0, 0, 0), shape, tuple(shape[axis] for axis in axes.order))

    @property
    def is_idle(self) -> bool:
        return self == self.turning(Axes((0, 1, 2)), self.earlier_shape)

    @property
    def margins(self) -> list[tuple[int, int]]:
        """How many voxels each axis of the result lost at either end. Gains are negative."""
        sides = zip(self.axes.order, self.start, self.later_shape, strict=True)
        return [(start, self.earlier_shape[axis] - start - kept) for axis, start, kept in sides]

    def undo(self, maps: Tensor, nearest: bool = False) -> Tensor:
        widths = [width for ends in reversed(self.margins) for width in ends]
        maps = maps.reshape(-1, *self.later_shape)
        maps = pad(maps, widths) if any(widths) else maps
        maps = maps.movedim((1, 2, 3), tuple(1 + axis for axis in self.axes.order))
        return maps.flip([1 + axis for axis in self.axes.flipped]) if self.axes.flipped else maps


class Inverse(NamedTuple):
    """A transform with an inverse of its own, and what it recorded for that."""

    step: Any
    key: str
    meta: dict[str, Any]
    operations: list[dict[str, Any]]
    earlier_shape: Shape
    later_shape: Shape
    """As the transform saw it, without its first axis."""

    @classmethod
    def recorded(cls, step: Any, key: str, before: Any, after: Any) -> Self | None:
        if not (hasattr(step, "inverse") and getattr(after, "applied_operations", None)):
            return None
        shapes = tuple(before.shape[1:]), tuple(after.shape[1:])
        return cls(step, key, deepcopy(after.meta), after.applied_operations, *shapes)

    def undo(self, maps: Tensor, nearest: bool = False) -> Tensor:
        """`nearest` is Invertd's `nearest_interp`."""
        operations: Any = deepcopy(self.operations)
        operations = convert_applied_interp_mode(operations) if nearest else operations
        stack = maps.reshape(-1, *self.later_shape)
        image = MetaTensor(stack, meta=deepcopy(self.meta), applied_operations=operations)
        try:
            undone = self.step.inverse({self.key: image} if self.key else image)
            undone = plain(undone[self.key] if self.key else undone)
        except MemoryError:
            raise
        except Exception as error:
            raise not_invertible(self.step, f"its inverse fails ({error})") from error
        if undone.shape != (len(stack), *self.earlier_shape):
            raise not_invertible(self.step, "its inverse does not give the earlier shape back")
        return undone.cpu().float().unflatten(0, (len(maps), -1))


Move = Rearrangement | Inverse


def in_three_axes(image: Any, channel_axis: int | None) -> Tensor:
    """A view as (channels, ., ., .). Axes of length 1 say nothing, so they go last."""
    tensor = plain(image)
    tensor = tensor[None] if channel_axis is None else tensor.movedim(channel_axis, 0)
    tensor = tensor.squeeze(tuple(range(1, tensor.dim())))
    return tensor[(..., *[None] * (4 - tensor.dim()))]


def plain(image: Any) -> Tensor:
    if isinstance(image, np.ndarray):
        return torch.from_numpy(image if min(image.strides) >= 0 else image.copy())
    return image.as_subclass(Tensor)


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def not_invertible(step: Any, why: str) -> InputError:
    return InputError(
        f"the pipeline's {name_of(step)} cannot be undone: {why}. The mask could not return to "
        "the scan's grid, so use one of MONAI's invertible transforms in its place."
    )

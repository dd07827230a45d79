"""Contours that were drawn on every few slices, for a planning system to interpolate."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from medtta.data.io.volume import Shape
from medtta.errors import InputError

_FEWEST_SKIPS = 3


class DrawnSlices(NamedTuple):
    name: str
    axis: int
    drawn: np.ndarray
    """Whether each slice has some of the structure."""
    skips: list[tuple[int, int]]
    """Pairs of slices between which it evidently goes on."""

    @classmethod
    def of(cls, name: str, inside: np.ndarray, axis: int) -> Self:
        """Unlike scattered lesions, the lone slices of one solid lie over one another."""
        planes = np.moveaxis(inside, axis, 0)
        drawn = np.asarray(planes.any(axis=(1, 2)))
        lone = drawn & (np.convolve(drawn, [1, 1, 1])[1:-1] == 1)
        skips = [
            (low, high)
            for low, high in pairwise(np.flatnonzero(drawn).tolist())
            if (lone[low] or lone[high]) and _overlap(planes[low], planes[high])
        ]
        return cls(name, axis, drawn, skips if len(skips) >= _FEWEST_SKIPS else [])


def skipped_slices(
    structures: Sequence[DrawnSlices], shape: Shape, path: Path
) -> np.ndarray | None:
    """The voxels of the blank slices around those that were picked to draw on, if there are any."""
    sparse = [one for one in structures if one.skips]
    if not sparse:
        return None
    axis = sparse[0].axis
    drawn = np.any([one.drawn for one in structures if one.axis == axis], axis=0)
    for one in sparse:
        crosswise = any(other.axis != axis for other in structures)
        if crosswise or any(drawn[low + 1 : high].any() for low, high in one.skips):
            raise InputError(
                f"{path}: {one.name} is drawn only on every few slices, unlike the other "
                "structures. Interpolate its contours, and export them again."
            )
    picked = np.zeros_like(drawn)
    picked[[place for one in sparse for skip in one.skips for place in skip]] = True
    skipped = ndimage.binary_propagation(picked, mask=picked | ~drawn) & ~drawn
    return np.broadcast_to(np.expand_dims(skipped, tuple({0, 1, 2} - {axis})), shape)


def _overlap(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(2 * (one & other).sum() > min(one.sum(), other.sum()))

"""Turning a scan so that its slices look as a radiologist expects."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from medtta.data.io.volume import Axes, Grid
from medtta.evaluation.surfaces import bounding_box

# For each plane, the directions in which slices, rows and columns run. The patient's right is on
# the picture's left, and anterior or superior is up.
_PLANES = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}
_OPPOSITE = str.maketrans("LPI", "RAS")
_THICK_SLICES = 1.5


@dataclass(frozen=True)
class Projection:
    """How a grid's voxels become (slices, rows, columns) on a screen."""

    axes: Axes
    pixel: tuple[float, float]
    """A pixel's height and width."""
    plane: str = ""
    sides: str = ""
    """The patient's directions at the left, right, top and bottom; empty where unknown."""

    @classmethod
    def of(cls, grid: Grid) -> Self:
        """The plane in which the scan was acquired, or axial where none stands out."""
        if not grid.oriented:
            return cls(Axes((2, 1, 0)), (grid.steps[1], grid.steps[0]))
        turned = {plane: Axes.towards(grid, runs) for plane, runs in _PLANES.items()}
        across = _slice_axis(grid)
        plane = next((name for name, axes in turned.items() if axes.order[0] == across), "axial")
        _, rows, columns = turned[plane].order
        down, right = _PLANES[plane][1], _PLANES[plane][2]
        sides = right.translate(_OPPOSITE) + right + down.translate(_OPPOSITE) + down
        return cls(turned[plane], (grid.steps[rows], grid.steps[columns]), plane, sides)

    def frame_around(self, marked: np.ndarray) -> tuple[slice, slice]:
        """The rows and columns to show: twice what is marked, and at least half of the picture."""
        shape, pixel = np.array(marked.shape), np.array(self.pixel)
        if not marked.any():
            return slice(0, shape[0]), slice(0, shape[1])
        box = np.array([(side.start, side.stop) for side in bounding_box(marked)])
        width = max(2 * (np.diff(box).ravel() * pixel).max(), (shape * pixel).max() / 2)
        size = np.minimum(np.ceil(width / pixel), shape).astype(int)
        top, left = np.clip((box.sum(axis=1) - size) // 2, 0, shape - size)
        return slice(top, top + size[0]), slice(left, left + size[1])


def _slice_axis(grid: Grid) -> int | None:
    if min(grid.shape) == 1:
        return int(np.argmin(grid.shape))
    thick = grid.steps.max() > _THICK_SLICES * np.median(grid.steps)
    return int(grid.steps.argmax()) if thick else None

"""Bringing voxels from one grid onto another."""

from dataclasses import replace
from itertools import product
from types import EllipsisType

import numpy as np

from medtta.data.io.volume import Axes, Grid

TOLERANCE_VOXELS = 0.25
"""How far apart two grids' corners may lie: rounding in real headers moves them by over 0.1."""
_MOST_UNCOVERED = 0.01


def rearranged(array: np.ndarray, grid: Grid, target: Grid) -> np.ndarray | None:
    """The same voxels in the target's axis order, or None if the grids differ."""
    if _positions_unknown(grid, target) or grid.shares_sform(target):
        return array if grid.shape == target.shape else None
    placement = _placement(grid, target)
    if placement is None:
        return None
    axes, start = placement
    view = axes.apply(array)
    return view if view.shape[-3:] == target.shape and not start.any() else None


def embedded(array: np.ndarray, grid: Grid, target: Grid) -> np.ndarray | None:
    """A mask that was cropped to its structures, on the whole grid; None if it does not fit."""
    placement = _placement(grid, target)
    if placement is None:
        return None
    axes, start = placement
    view = axes.apply(array)
    low = np.clip(start, 0, target.shape)
    high = np.clip(start + view.shape[-3:], low, target.shape)
    inside = view[_box(low - start, high - start)]
    if np.count_nonzero(inside) != np.count_nonzero(view):
        return None
    whole = np.zeros((*view.shape[:-3], *target.shape), array.dtype)
    whole[_box(low, high)] = inside
    return whole


def resampled(array: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """Nearest-neighbour labels at the target's voxels. Pictures are taken to share their edges."""
    from scipy.ndimage import affine_transform

    if array.ndim > 3:
        return np.stack([resampled(plane, grid, target) for plane in array])
    matrix = np.linalg.solve(grid.affine, target.affine)
    if _positions_unknown(grid, target):
        scale = np.divide(grid.shape, target.shape)
        matrix = np.diag([*scale, 1])
        matrix[:3, 3] = (scale - 1) / 2
    return affine_transform(array, matrix, output_shape=target.shape, order=0, mode="grid-constant")


def interpolated(array: np.ndarray, grid: Grid, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """(channels, X, Y, Z) intensities, linearly at the target's voxels, and where there are none.

    Those places get the channel's lowest value.
    """
    from scipy.ndimage import affine_transform

    matrix = np.linalg.solve(grid.affine, target.affine)
    beyond = resampled(np.ones(grid.shape, np.uint8), grid, target) == 0
    channels = np.empty((len(array), *target.shape), np.float32)
    for source, channel in zip(array, channels, strict=True):
        affine_transform(source, matrix, output=channel, order=1, mode="nearest")
        channel[beyond] = source.min()
    return channels, beyond


def why_uncovered(marks: np.ndarray, grid: Grid) -> str:
    """Why a mask's (..., X, Y, Z) marks are guesses, if they lie where a channel has no image."""
    if grid.uncovered is None:
        return ""
    share = np.count_nonzero(marks[..., grid.uncovered]) / (np.count_nonzero(marks) or 1)
    if share <= _MOST_UNCOVERED:
        return ""
    return f"{share:.0%} of its mask lies where one of its series has no image"


def corners(grid: Grid) -> np.ndarray:
    """The centres of the eight corner voxels, in RAS millimetres."""
    return (grid.affine @ _corner_voxels(grid))[:3].T


def extended(grid: Grid, points: np.ndarray) -> Grid:
    """The grid with as many voxels added on each side as it takes to hold these RAS points."""
    voxels = np.linalg.solve(grid.affine[:3, :3], (points - grid.affine[:3, 3]).T).round()
    low = voxels.min(axis=1, initial=0)
    high = np.maximum(voxels.max(axis=1, initial=0) + 1, grid.shape)
    affine = grid.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ low
    return replace(grid, shape=tuple((high - low).astype(int).tolist()), affine=affine)


def _corner_voxels(grid: Grid) -> np.ndarray:
    return np.array([(*corner, 1) for corner in product(*((0, n - 1) for n in grid.shape))]).T


def _box(low: np.ndarray, high: np.ndarray) -> tuple[EllipsisType | slice, ...]:
    return (..., *map(slice, low, high))


def _positions_unknown(grid: Grid, target: Grid) -> bool:
    """A picture may label one slice, but slices without positions could be in either order."""
    if grid.shape[2] == 1:
        return not (grid.oriented and target.oriented)
    return not (grid.oriented or target.oriented)


def _placement(grid: Grid, target: Grid) -> tuple[Axes, np.ndarray] | None:
    """How to turn the grid's voxels to fall on the target's, and where the first one lands."""
    matrix = np.linalg.solve(target.affine, grid.affine)
    order = np.abs(matrix[:3, :3]).argmax(axis=1)
    if len(set(order)) < 3:
        return None
    signs = np.sign(matrix[range(3), order])
    exact = np.zeros((3, 4))
    exact[range(3), order] = signs
    exact[:, 3] = matrix[:3, 3].round()
    ends = _corner_voxels(grid)
    if np.abs((matrix[:3] - exact) @ ends).max() > TOLERANCE_VOXELS:
        return None
    axes = Axes(tuple(order.tolist()), tuple(order[signs < 0].tolist()))
    return axes, (exact @ ends).min(axis=1).astype(int)

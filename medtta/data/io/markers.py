"""Values that stand for white, or for "not annotated", rather than for a class."""

from collections.abc import Collection

import numpy as np

WHITES = (255, 65535)
LOWEST_MARKER = 99
_PLANES = ((0, 1), (0, 2), (1, 2))


def marker_among(values: Collection[int]) -> int | None:
    """The value that stands apart from the class numbers beside it, as 255 and -1 do.

    Grey levels such as 128 and 255 are evenly spread, so neither stands apart.
    """
    if min(values, default=0) < 0:
        return min(values)
    if len(values) < 2:
        return None
    *_, below, highest = sorted(values)
    apart = highest > 4 * below or (highest in WHITES and 1 in values and below < highest - 1)
    return highest if apart and highest >= LOWEST_MARKER else None


def whole_slices(voxels: np.ndarray) -> np.ndarray:
    """Those of a volume's marked voxels that fill a plane along any axis. A picture has none."""
    filled = np.zeros_like(voxels)
    if voxels.ndim == 3 and min(voxels.shape) > 1:
        for axes in _PLANES:
            filled |= voxels.all(axis=axes, keepdims=True)
    return filled


def only_whole_slices(voxels: np.ndarray) -> bool:
    """No structure has that shape, and no background either: these slices were left out."""
    return np.array_equal(whole_slices(voxels), voxels)

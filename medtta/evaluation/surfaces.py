"""Distances between the surfaces of two binary masks, from which every boundary metric derives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

# Headers store spacing in single precision: two voxels of 0.5 mm must still be within 1 mm.
_SPACING_PRECISION = 1e-6


@dataclass(frozen=True)
class SurfaceDistances:
    """For each surface voxel of either mask, the distance to the other mask's surface."""

    from_prediction: np.ndarray
    from_reference: np.ndarray

    @classmethod
    def between(
        cls, prediction: np.ndarray, reference: np.ndarray, spacing: Sequence[float]
    ) -> "SurfaceDistances":
        """Measure between voxel centres. Neither mask may be empty."""
        predicted, true = surface(prediction), surface(reference)
        return cls(_nearest(predicted, true, spacing), _nearest(true, predicted, spacing))

    def hd95(self) -> float:
        """The larger of the two directed 95th percentiles."""
        directed = (self.from_prediction, self.from_reference)
        return max(float(np.percentile(distances, 95)) for distances in directed)

    def assd(self) -> float:
        """The mean over the voxels of both surfaces."""
        return float(self._pooled().mean())

    def surface_dice(self, tolerance: float) -> float:
        """The share of both surfaces' voxels that lie within `tolerance` of the other surface."""
        return float(np.mean(self._pooled() <= tolerance * (1 + _SPACING_PRECISION)))

    def _pooled(self) -> np.ndarray:
        return np.concatenate([self.from_prediction, self.from_reference])


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """The smallest box that holds a mask which is not empty."""
    box: list[slice] = []
    for axis in range(mask.ndim):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        occupied = np.flatnonzero(mask[tuple(box)].any(axis=others))
        box.append(slice(occupied[0], occupied[-1] + 1))
    return tuple(box)


def surface(mask: np.ndarray) -> np.ndarray:
    """The voxels of a mask that share a face with the background or with the array's border."""
    padded = np.pad(mask, 1)
    interior = mask.copy(order="K")
    for axis in range(mask.ndim):
        for shifted in (slice(None, -2), slice(2, None)):
            neighbour = [slice(1, -1)] * mask.ndim
            neighbour[axis] = shifted
            interior &= padded[tuple(neighbour)]
    return mask ^ interior


def _nearest(origin: np.ndarray, target: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Distances from `origin`'s voxels to `target`. Voxels in both need no search."""
    tree = KDTree(_positions(target, spacing), balanced_tree=False, compact_nodes=False)
    apart, _ = tree.query(_positions(origin & ~target, spacing))
    return np.concatenate([apart, np.zeros(np.count_nonzero(origin & target))])


def _positions(mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    # Several times as fast as np.argwhere on a sparse volume.
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape)) * np.array(spacing)

"""Distances between the surfaces of two binary masks, from which every boundary metric derives."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

# Headers store spacing in single precision: two voxels of 0.5 mm must still be within 1 mm.
_SPACING_PRECISION = 1e-6
_VOXELS_PER_SEARCH = 50  # mapping this many takes about as long as one search
_MOST_MAPPED = 2**27  # voxels, at 13 bytes each


@dataclass(frozen=True)
class SurfaceDistances:
    """For each surface voxel of either mask, the distance to the other mask's surface."""

    from_prediction: np.ndarray
    from_reference: np.ndarray

    @classmethod
    def between(
        cls,
        prediction: np.ndarray,
        reference: np.ndarray,
        steps: np.ndarray,
        unlabelled: np.ndarray | None = None,
    ) -> "SurfaceDistances":
        """Measure between voxel centres. Neither mask may be empty, or hold unlabelled voxels.

        `steps` has a row for each axis: the vector from a voxel to the next.
        """
        if abs(prediction.strides[0]) < abs(prediction.strides[-1]):
            prediction, reference, steps = prediction.T, reference.T, steps[::-1]
            unlabelled = None if unlabelled is None else unlabelled.T  # as they lie in memory
        predicted, true = (_surface(mask, unlabelled) for mask in (prediction, reference))
        if not (len(predicted) and len(true)):
            # Unlabelled voxels enclose a mask, so its edge against them is all there is to measure.
            return cls.between(prediction, reference, steps)
        return cls(_nearest(predicted, true, steps), _nearest(true, predicted, steps))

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
    """The smallest box that holds a mask. An empty mask's has no size."""
    if mask.ndim == 1:
        occupied = np.flatnonzero(mask)
        return (slice(occupied[0], occupied[-1] + 1) if len(occupied) else slice(0, 0),)
    # Laying the planes of memory on one another is the only pass over the whole mask.
    slowest = int(np.abs(mask.strides).argmax())
    planes = np.moveaxis(mask, slowest, 0)
    others = bounding_box(planes.max(axis=0))
    along = bounding_box(planes[:, *others].max(tuple(range(1, mask.ndim)), initial=0))
    return (*others[:slowest], *along, *others[slowest:])


def surroundings(*masks: np.ndarray) -> tuple[slice, ...]:
    """The box that holds these masks and each of their voxels' neighbours."""
    boxes = [box for box in map(bounding_box, masks) if all(side.stop for side in box)]
    return tuple(
        slice(max(min(side.start for side in sides) - 1, 0), max(side.stop for side in sides) + 1)
        for sides in zip(*boxes, strict=True)
    )


def _surface(mask: np.ndarray, unlabelled: np.ndarray | None) -> np.ndarray:
    """The indices of the voxels that share a face with the background or the array's border.

    An unlabelled neighbour makes no surface, since the structure may go on there.
    """
    box = surroundings(mask)
    # Files hold voxels in either memory order, and mixing the two below is many times slower.
    inside = np.ascontiguousarray(mask[box])
    possible = inside if unlabelled is None else inside | np.ascontiguousarray(unlabelled[box])
    padded, interior = np.pad(possible, 1), inside.copy()
    for axis in range(mask.ndim):
        for shifted in (slice(None, -2), slice(2, None)):
            neighbour = [slice(1, -1)] * mask.ndim
            neighbour[axis] = shifted
            interior &= padded[tuple(neighbour)]
    # Several times as fast as np.argwhere on a sparse volume.
    indices = np.unravel_index(np.flatnonzero(inside ^ interior), inside.shape)
    return np.column_stack(indices) + np.array([side.start for side in box])


def _nearest(points: np.ndarray, targets: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Much of a good mask's surface lies on the other's, and needs no search."""
    corner = np.minimum(points.min(0), targets.min(0))
    points, targets = points - corner, targets - corner
    shape = np.maximum(points.max(0), targets.max(0)) + 1
    ours, theirs = (np.ravel_multi_index(tuple(voxels.T), shape) for voxels in (points, targets))
    apart, distances = np.isin(ours, theirs, assume_unique=True, invert=True), np.zeros(len(points))
    points = points[apart]
    spacing = np.linalg.norm(steps, axis=1)
    upright = np.count_nonzero(steps) == len(steps)
    if upright and shape.prod() < min(_VOXELS_PER_SEARCH * len(points), _MOST_MAPPED):
        # A speckled mask has millions of surface voxels, for which one map beats a search each.
        empty = np.ones(shape, bool)
        empty[*targets.T] = False
        found = distance_transform_edt(empty, spacing, return_distances=False, return_indices=True)
        distances[apart] = np.linalg.norm((found[:, *points.T].T - points) * spacing, axis=1)
    elif len(points):
        tree = KDTree(targets @ steps, leafsize=64, balanced_tree=False)
        distances[apart] = tree.query(points @ steps)[0]
    return distances

"""Every metric of a predicted mask against its reference: overlaps, volumes and distances."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from medtta.config.study import Evaluation
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid

# Column names and headings. Units are in the names, so that no mean mixes them.
METRICS = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "Precision",
    "recall": "Recall",
    "surface_dice": "Surface Dice",
    "hd95_mm": "HD95 (mm)",
    "hd95_voxels": "HD95 (voxels)",
    "assd_mm": "ASSD (mm)",
    "assd_voxels": "ASSD (voxels)",
    "volume_error_ml": "Volume error (ml)",
    "volume_error_voxels": "Volume error (voxels)",
}
FRACTIONS = ("dice", "iou", "precision", "recall", "surface_dice")

HD95_DEFINITION = (
    "HD95 is the larger of the two directed 95th percentiles of the distances between surface "
    "voxels, as in MONAI."
)
EMPTY_RULE = (
    "Empty masks stay in every mean: a missed structure, or a spurious one on an empty reference, "
    "scores 0 and its distances are the image's diagonal; if both masks are empty, it scores 1 "
    "and its distances are 0."
)

# A class below the first Dice may have another number in the prediction, if one reaches the second.
_LOST_DICE, FOUND_DICE = 0.2, 0.5
_ROUNDED_COSINE = 0.01

Measures = dict[str, float | str]

# Headers store spacing in single precision: two voxels of 0.5 mm must still be within 1 mm.
_SPACING_PRECISION = 1e-6
_VOXELS_PER_SEARCH = 50  # mapping this many takes about as long as one search
_MOST_MAPPED = 2**27  # voxels, at 13 bytes each


def score_masks(
    prediction: Mask, reference: Mask, classes: Mapping[int, str], settings: Evaluation
) -> list[Measures]:
    """A row per class, then per region. Both masks must be on the reference's grid."""
    structures = {name: (value,) for value, name in classes.items() if value} | settings.regions
    spacing, unlabelled = _steps(reference.grid), reference.unlabelled
    if unlabelled is not None:
        prediction = prediction.unlabelled_at(unlabelled)
    rows: list[Measures] = []
    for name, values in structures.items():
        true, region = reference.select(values), name in settings.regions
        predicted = prediction.select(values)
        row = measure(predicted, true, spacing, settings.tolerance, unlabelled)
        if not region and float(row["dice"]) < _LOST_DICE:
            if other := _confused_with(true, prediction, reference):
                row["confused_with"] = other
            # A class that is scored has a row of its own to say so.
            if (other := _confused_with(predicted, reference, prediction)) and other not in classes:
                row["lies_on"] = other
        rows.append({"class": name, **row, "region": region})
    return rows


def measure(
    prediction: np.ndarray,
    reference: np.ndarray,
    spacing: Sequence[float] | np.ndarray | None,
    tolerance: float,
    unlabelled: np.ndarray | None = None,
) -> Measures:
    """Compare two boolean arrays of one shape: in mm, or in voxels where `spacing` is None.

    On a sheared grid, `spacing` has a row for the step along each axis.
    What either holds in the `unlabelled` voxels makes no difference.
    """
    length, volume = ("voxels", "voxels") if spacing is None else ("mm", "ml")
    steps = np.ones(reference.ndim) if spacing is None else np.array(spacing, dtype=float)
    cubic = steps.prod() if steps.ndim == 1 else abs(np.linalg.det(steps))
    steps = np.diag(steps) if steps.ndim == 1 else steps
    voxel_volume = 1.0 if spacing is None else float(cubic) / 1000

    # A single slice is a picture: it has an outline, but no top or bottom surface.
    flat = tuple(np.flatnonzero(np.array(reference.shape) == 1)[: reference.ndim - 1])
    steps = np.delete(steps, list(flat), axis=0)
    prediction, reference = prediction.squeeze(flat), reference.squeeze(flat)
    if unlabelled is not None:
        unlabelled = unlabelled.squeeze(flat)
        prediction, reference = prediction & ~unlabelled, reference & ~unlabelled
    diagonal = math.hypot(*(np.linalg.norm(steps, axis=1) * reference.shape))
    box = _surroundings(prediction, reference)
    prediction, reference = prediction[box], reference[box]
    unlabelled = None if unlabelled is None else unlabelled[box]
    predicted, true = int(np.count_nonzero(prediction)), int(np.count_nonzero(reference))

    if predicted and true:
        shared = int(np.count_nonzero(prediction & reference))
        directed = _surface_distances(prediction, reference, steps, unlabelled)
        distances = np.concatenate(directed)
        hd95 = max(float(np.percentile(one_way, 95)) for one_way in directed)
        assd = float(distances.mean())
        fractions = {
            "dice": dice(prediction, reference),
            "iou": shared / (predicted + true - shared),
            "precision": shared / predicted,
            "recall": shared / true,
            "surface_dice": float(np.mean(distances <= tolerance * (1 + _SPACING_PRECISION))),
        }
    else:
        agree = predicted == true
        hd95 = assd = 0.0 if agree else diagonal
        fractions = dict.fromkeys(FRACTIONS, float(agree))

    return {
        **fractions,
        f"hd95_{length}": hd95,
        f"assd_{length}": assd,
        f"volume_error_{volume}": (predicted - true) * voxel_volume,
        f"reference_volume_{volume}": true * voxel_volume,
        f"tolerance_{length}": tolerance,
        "detection": _detection(predicted, true),
    }


def dice(one: np.ndarray, other: np.ndarray) -> float:
    """Of two boolean arrays. Two empty ones agree, and score 1."""
    marked = np.count_nonzero(one) + np.count_nonzero(other)
    return 2 * np.count_nonzero(one & other) / marked if marked else 1.0


def _detection(predicted: int, true: int) -> str:
    if true:
        return "present" if predicted else "missed"
    return "spurious" if predicted else "absent"


def _steps(grid: Grid) -> Sequence[float] | np.ndarray | None:
    """The spacing or, where a tilted gantry has sheared the grid, its axes."""
    axes = grid.affine[:3, :3].T
    cosines = axes @ axes.T / np.outer(grid.steps, grid.steps)
    sheared = np.abs(cosines - np.eye(3)).max() > _ROUNDED_COSINE
    return axes if sheared and grid.measured else grid.spacing


def _confused_with(inside: np.ndarray, other: Mask, own: Mask) -> int | None:
    """The other mask's label that matches this structure of our own, and not its namesake."""
    there = replace(other, stored=other.stored[..., inside])
    for value in there.values():
        covered = np.count_nonzero(there.select(value))
        if 4 * covered < np.count_nonzero(inside):  # too few to reach that Dice
            continue
        theirs = other.select(value)
        if dice(theirs, inside) >= FOUND_DICE > dice(theirs, own.select(value)):
            return value
    return None


def _surface_distances(
    prediction: np.ndarray, reference: np.ndarray, steps: np.ndarray, unlabelled: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """From the centre of each surface voxel of either mask to the other mask's surface.

    Neither may be empty. `steps` has a row for each axis: the vector from a voxel to the next.
    """
    if abs(prediction.strides[0]) < abs(prediction.strides[-1]):
        prediction, reference, steps = prediction.T, reference.T, steps[::-1]
        unlabelled = None if unlabelled is None else unlabelled.T  # as they lie in memory
    predicted, true = (_surface(mask, unlabelled) for mask in (prediction, reference))
    if not (len(predicted) and len(true)):
        # Unlabelled voxels enclose a mask, so its edge against them is all there is to measure.
        return _surface_distances(prediction, reference, steps, None)
    return _nearest(predicted, true, steps), _nearest(true, predicted, steps)


def _surface(mask: np.ndarray, unlabelled: np.ndarray | None) -> np.ndarray:
    """The indices of the voxels that share a face with the background or the array's border.

    An unlabelled neighbour makes no surface, since the structure may go on there.
    """
    box = _surroundings(mask)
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


def _surroundings(*masks: np.ndarray) -> tuple[slice, ...]:
    """The box that holds these masks and each of their voxels' neighbours."""
    boxes = [box for box in map(bounding_box, masks) if all(side.stop for side in box)]
    return tuple(
        slice(max(min(side.start for side in sides) - 1, 0), max(side.stop for side in sides) + 1)
        for sides in zip(*boxes, strict=True)
    )


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """The smallest box that holds a mask. An empty mask's has no size.

    On a whole scan, this is over thirty times as fast as scipy's `find_objects`.
    """
    if mask.ndim == 1:
        occupied = np.flatnonzero(mask)
        return (slice(occupied[0], occupied[-1] + 1) if len(occupied) else slice(0, 0),)
    # Laying the planes of memory on one another is the only pass over the whole mask.
    slowest = int(np.abs(mask.strides).argmax())
    planes = np.moveaxis(mask, slowest, 0)
    others = bounding_box(planes.max(axis=0))
    along = bounding_box(planes[:, *others].max(tuple(range(1, mask.ndim)), initial=0))
    return (*others[:slowest], *along, *others[slowest:])

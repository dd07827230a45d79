"""Every metric of a predicted mask against its reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from medtta.config.evaluation import Evaluation
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.evaluation.surfaces import SurfaceDistances, surroundings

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
    box = surroundings(prediction, reference)
    prediction, reference = prediction[box], reference[box]
    unlabelled = None if unlabelled is None else unlabelled[box]
    predicted, true = int(np.count_nonzero(prediction)), int(np.count_nonzero(reference))

    if predicted and true:
        shared = int(np.count_nonzero(prediction & reference))
        distances = SurfaceDistances.between(prediction, reference, steps, unlabelled)
        hd95, assd = distances.hd95(), distances.assd()
        fractions = {
            "dice": 2 * shared / (predicted + true),
            "iou": shared / (predicted + true - shared),
            "precision": shared / predicted,
            "recall": shared / true,
            "surface_dice": distances.surface_dice(tolerance),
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


def _detection(predicted: int, true: int) -> str:
    if true:
        return "present" if predicted else "missed"
    return "spurious" if predicted else "absent"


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
        if _dice(theirs, inside) >= FOUND_DICE > _dice(theirs, own.select(value)):
            return value
    return None


def _dice(one: np.ndarray, other: np.ndarray) -> float:
    return 2 * np.count_nonzero(one & other) / (np.count_nonzero(one) + np.count_nonzero(other))

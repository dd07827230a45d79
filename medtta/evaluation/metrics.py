"""Every metric of a predicted mask against its reference."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from medtta.config.evaluation import Evaluation
from medtta.data.io.mask import Mask
from medtta.evaluation.surfaces import SurfaceDistances, bounding_box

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

Measures = dict[str, float | str]


def measure(
    prediction: np.ndarray,
    reference: np.ndarray,
    spacing: Sequence[float] | None,
    tolerance: float,
) -> Measures:
    """Compare two boolean arrays of one shape: in mm, or in voxels where `spacing` is None."""
    length, volume = ("voxels", "voxels") if spacing is None else ("mm", "ml")
    steps = np.ones(reference.ndim) if spacing is None else np.array(spacing, dtype=float)
    voxel_volume = 1.0 if spacing is None else float(steps.prod()) / 1000

    # A single slice is a picture: it has an outline, but no top or bottom surface.
    steps = steps[np.array(reference.shape) > 1]
    prediction, reference = prediction.squeeze(), reference.squeeze()
    predicted, true = int(np.count_nonzero(prediction)), int(np.count_nonzero(reference))

    if predicted and true:
        box = bounding_box(reference)
        shared = int(np.count_nonzero(prediction[box] & reference[box]))
        distances = SurfaceDistances.between(prediction, reference, steps)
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
        hd95 = assd = 0.0 if agree else math.hypot(*(steps * reference.shape))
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
    spacing = reference.grid.spacing
    return [
        {
            "class": name,
            **measure(
                prediction.select(values), reference.select(values), spacing, settings.tolerance
            ),
            "region": name in settings.regions,
        }
        for name, values in structures.items()
    ]

"""Time Dice, HD95, ASSD and surface Dice against MONAI's, on a CT-sized mask.

python benchmarks/metrics.py
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from monai import metrics

from medtta.config.study import Evaluation
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.evaluation.metrics import score_masks

SHAPE = (512, 512, 200)
SPACING = (0.8, 0.8, 1.5)
# Centres and radii in voxels, from a liver's size down to a gall bladder's.
ORGANS = [
    ((160, 220, 120), (100, 85, 50)),
    ((370, 300, 130), (50, 45, 32)),
    ((170, 350, 50), (35, 35, 36)),
    ((340, 360, 50), (35, 35, 36)),
    ((260, 130, 60), (18, 20, 14)),
]
NAMES = ("dice", "hd95_mm", "assd_mm", "surface_dice")


def organs(rng: np.random.Generator) -> np.ndarray:
    """Ellipsoids, each moved and scaled a little at random."""
    labels = np.zeros(SHAPE, np.uint8, order="F")  # as NIfTI holds them
    axes = np.ogrid[tuple(slice(length) for length in SHAPE)]
    for value, (centre, radii) in enumerate(ORGANS, start=1):
        moved, scaled = centre + rng.normal(0, 1.5, 3), radii * rng.normal(1, 0.03, 3)
        x, y, z = (((a - c) / r) ** 2 for a, c, r in zip(axes, moved, scaled, strict=True))
        labels[x + y < 1 - z] = value
    return labels


def with_medtta(prediction: np.ndarray, reference: np.ndarray) -> np.ndarray:
    grid = Grid(SHAPE, np.diag([*SPACING, 1]))
    classes = {value: str(value) for value in range(1, len(ORGANS) + 1)}
    rows = score_masks(Mask(prediction, grid), Mask(reference, grid), classes, Evaluation())
    return np.array([[row[name] for row in rows] for name in NAMES])


def with_monai(prediction: torch.Tensor, reference: torch.Tensor) -> np.ndarray:
    pair, options = (prediction, reference), {"include_background": True, "spacing": SPACING}
    results = [
        metrics.compute_dice(*pair),
        metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
        metrics.compute_surface_dice(*pair, [1.0] * len(ORGANS), **options),
    ]
    return torch.cat(results).numpy()


def one_hot(labels: np.ndarray) -> torch.Tensor:
    channels = np.stack([labels == value for value in range(1, len(ORGANS) + 1)])
    return torch.from_numpy(channels)[None].contiguous()


def timed(score: Callable[..., np.ndarray], *masks: object) -> tuple[float, np.ndarray]:
    start = time.process_time()
    values = score(*masks)
    return time.process_time() - start, values


def main() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    masks = organs(rng), organs(rng)
    ours, our_values = timed(with_medtta, *masks)
    # MONAI's conversion to one channel per class stays outside its time.
    theirs, their_values = timed(with_monai, *map(one_hot, masks))
    np.testing.assert_allclose(our_values, their_values, rtol=1e-4)
    print(f"medtta {ours:.2f} s, MONAI {theirs:.2f} s of CPU time: ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()

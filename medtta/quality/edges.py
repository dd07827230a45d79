"""Whether a mask's outline lies on its image's edges. No network has a say in that."""

import numpy as np
from scipy import ndimage

_MOST_SLICES = 32
_USUAL_WIDTH = 40  # pixels; a wider structure is looked at in coarser ones
_ON_OUTLINE = 0.2  # a smoothed step has a slope of 0.4
_MOVES = [
    (round(radius * np.cos(angle)), round(radius * np.sin(angle)))
    for radius in (3, 6)
    for angle in np.arange(8) * np.pi / 4
]


def edge_contrast(image: np.ndarray, labels: np.ndarray) -> float:
    """The image's slope across the outline, over the same with the outline moved a few pixels.

    About 1 for an outline that belongs elsewhere. `image` is (S, C, H, W), and `labels` (S, H, W).
    """
    marked = np.flatnonzero(labels.any((1, 2)))
    if not len(marked):
        return 1.0
    marked = marked[:: -(-len(marked) // _MOST_SLICES)]
    widest = max(np.bincount(plane[plane > 0]).max() for plane in labels[marked]) ** 0.5
    step = max(1, round(widest / _USUAL_WIDTH))
    slopes, labels = _slopes(image[marked], step), labels[marked]
    totals = np.zeros(1 + len(_MOVES))
    for value in np.unique(labels[labels > 0]):
        normals = _slopes(labels == value, step)
        planes, rows, columns = np.nonzero(np.hypot(*normals) > _ON_OUTLINE)
        across = normals[:, planes, rows, columns].T[..., None]
        for number, (down, right) in enumerate([(0, 0), *_MOVES]):
            at_rows = (rows + down).clip(0, slopes.shape[-2] - 1)
            at_columns = (columns + right).clip(0, slopes.shape[-1] - 1)
            found = slopes[:, planes, :, at_rows, at_columns]  # (pixels, 2, C)
            totals[number] += np.abs((found * across).sum(1)).sum()
    return float(totals[0] / totals[1:].mean()) if totals[1:].any() else 1.0


def _slopes(planes: np.ndarray, step: int) -> np.ndarray:
    """Down and across, at every `step`th pixel, and for a distance of `step` pixels."""
    planes = planes.astype(np.float32)
    both = [
        ndimage.gaussian_filter(planes, step, order, mode="nearest", axes=(-2, -1))
        for order in ((1, 0), (0, 1))
    ]
    return step * np.stack(both)[..., ::step, ::step]

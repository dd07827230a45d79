"""A site's labels, of which some may have been drawn on only a few slices."""

import numpy as np
from scipy import ndimage

from medtta.data.io.mask import Mask

_MOST_BEYOND = 1 / 3  # a mask overshoots a whole label by a slice or two, which is less


def with_gaps_marked(label: Mask, predicted: Mask, slice_axis: int, organs: bool) -> Mask:
    """Mark as unlabelled what was left blank rather than judged to be background.

    A label that marks unlabelled voxels itself is taken at its word.
    """
    if label.unlabelled is not None:
        return label
    drawn = label.select(values := label.values())
    if not drawn.any():
        return label.unlabelled_at(~drawn) if organs else label
    for axis in range(3):
        planes = np.asarray(drawn.any(tuple({0, 1, 2} - {axis}), keepdims=True))
        if _scattered(planes.ravel()) or (
            axis == slice_axis and _goes_on(predicted.select(values), drawn, planes)
        ):
            label = label.unlabelled_at(np.broadcast_to(~planes, drawn.shape))
            break
    undrawn = set(predicted.values()) - set(values)
    if organs and undrawn:
        label = label.unlabelled_at(predicted.select(undrawn) & ~drawn)
    return label


def _scattered(planes: np.ndarray) -> bool:
    """Whether the drawn planes are mostly single ones, as no solid structure's are."""
    _, runs = ndimage.label(planes)
    return bool(len(planes) > 3 and 1.5 * runs > planes.sum())


def _goes_on(predicted: np.ndarray, drawn: np.ndarray, planes: np.ndarray) -> bool:
    """Whether the pieces that the label touches lie in good part on planes that it leaves blank."""
    touched = ndimage.binary_propagation(predicted & drawn, mask=predicted)
    return bool((touched & ~planes).sum() > _MOST_BEYOND * (touched | drawn).sum())

"""Keeping each structure's largest connected piece."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from medtta.data.mask import Mask

_FACES_EDGES_AND_CORNERS = np.ones((3, 3, 3), bool)


def largest_components(mask: Mask) -> Mask:
    if mask.overlapping:
        structures = ((value, _largest(mask.select(value))) for value in mask.bits)
        return Mask.of_structures(structures, mask.grid, mask.names)
    labels = np.zeros_like(mask.array)
    for value in mask.values():
        labels[_largest(mask.select(value))] = value
    return replace(mask, stored=labels, bits=())


def _largest(inside: np.ndarray) -> np.ndarray:
    """Changes `inside` in place. Of equal pieces, the first in the array stays."""
    for box in ndimage.find_objects(inside.view(np.uint8)):
        pieces, _ = ndimage.label(inside[box], _FACES_EDGES_AND_CORNERS)
        inside[box] = pieces == np.bincount(pieces[inside[box]]).argmax()
    return inside

"""The structures of a mask and their connected pieces. Masks are (S, G, ...) decisions."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

# The largest real rescue among the benchmarks grew a mask 7-fold.
_MOST_GROWTH = 10
SMALL = 0.2  # of a structure's largest piece; a smaller piece may be a stray
_SPECK = 0.05
_MOST_SPOILT = 2  # slices


def areas(decisions: Tensor, classes: int) -> Tensor:
    """The voxel count of each structure, as (G, C − 1)."""
    counts = [torch.bincount(choice.flatten(), minlength=classes) for choice in decisions.unbind(1)]
    return torch.stack(counts)[:, 1:].cpu()


def largest_shares(decisions: Tensor, classes: int) -> Tensor:
    """The share of each structure that its largest piece holds; NaN where it is not drawn."""
    shares = torch.full((decisions.shape[1], classes - 1), torch.nan)
    for structure in _structures(decisions):
        shares[structure.index] = structure.sizes.max() / structure.sizes.sum()
    return shares


def strays(
    decisions: Tensor,
    among: Tensor | None = None,
    unless: Tensor | None = None,
    share: float = SMALL,
) -> Tensor:
    """The voxels of pieces under `share` of their structure's largest. `among` picks structures.

    A piece is no stray if it carries a larger one on beyond a spoilt slice or two, nor if it is
    more than a speck and the mask `unless` draws most of it too.
    """
    found = np.zeros(decisions.shape, bool)
    for structure in _structures(decisions, among):
        shares = structure.sizes / structure.sizes.max()
        if not (stray := shares < share).any():
            continue
        stray &= ~structure.beside(~stray)
        if unless is not None:
            shared = structure.count_in(unless.cpu().numpy())
            stray &= (shares < _SPECK) | (2 * shared < structure.sizes)
        structure.mark(stray, found)
    return torch.from_numpy(found)


def new_structures(adapted: Tensor, source: Tensor, among: Tensor | None = None) -> Tensor:
    """The voxels of each piece of `adapted` of which `source` draws under a tenth."""
    found, theirs = np.zeros(adapted.shape, bool), source.cpu().numpy()
    for structure in _structures(adapted, among):
        structure.mark(structure.sizes > _MOST_GROWTH * structure.count_in(theirs), found)
    return torch.from_numpy(found)


class _Structure:
    """Works slice by slice, since counting and indexing copy their input to 64 bits."""

    def __init__(self, decisions: np.ndarray, choice: int, value: int, box: tuple[slice, ...]):
        self.index, self._box = (choice, value - 1), box
        inside = self.part_of(decisions) == value
        self._pieces, self._count = ndimage.label(inside, np.ones((3,) * inside.ndim))
        self.sizes = self.count(inside)

    def part_of(self, array: np.ndarray) -> np.ndarray:
        return array[:, self.index[0]][self._box]

    def count(self, where: np.ndarray) -> np.ndarray:
        """How many of these voxels each piece holds."""
        counts = np.zeros(self._count + 1, int)
        for plane, chosen in zip(self._pieces, where, strict=True):
            counts += np.bincount(plane[chosen], minlength=len(counts))
        return counts[1:]

    def count_in(self, decisions: np.ndarray) -> np.ndarray:
        """How many voxels of each piece another mask gives to the same structure."""
        return self.count(self.part_of(decisions) == self.index[1] + 1)

    def beside(self, chosen: np.ndarray) -> np.ndarray:
        """Whether half of each piece's width lies straight beyond a chosen one, and near it."""
        by_number = np.concatenate([[False], chosen])
        inside = np.stack([by_number[plane] for plane in self._pieces])
        near = self.count(ndimage.maximum_filter1d(inside, 3 + 2 * _MOST_SPOILT, axis=0))
        by_slice = [np.bincount(plane.ravel(), minlength=len(by_number)) for plane in self._pieces]
        return 2 * near >= np.max(by_slice, 0)[1:]

    def mark(self, chosen: np.ndarray, found: np.ndarray) -> None:
        by_number = np.concatenate([[False], chosen])
        for plane, target in zip(self._pieces, self.part_of(found), strict=True):
            target |= by_number[plane] if chosen.any() else False


def _structures(decisions: Tensor, among: Tensor | None = None) -> Iterator[_Structure]:
    array = decisions.cpu().numpy()
    for choice in range(array.shape[1]):
        for value, box in enumerate(ndimage.find_objects(array[:, choice]), 1):
            if box is not None and (among is None or among[choice, value - 1]):
                yield _Structure(array, choice, value, box)

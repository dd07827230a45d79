"""Seeing where a transform takes voxels, whatever its code and whatever it does to their values.

A few scattered spots of the scan itself are made dark, and then bright. The places in the result
that change are where those spots went.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from medtta.data.io.volume import Axes, Shape
from medtta.preprocessing.pipelines.moves import Inverse, Rearrangement, in_three_axes

_VOXELS_PER_MARKED = 2000  # so that a scan's percentiles and deviation hardly change
_FEWEST_SPOTS, _MOST_SPOTS = 10, 2000
_FEWEST_SEEN = 4
_EXACT = 0.25  # voxels
_UNTURNED = Axes((0, 1, 2))


class Marks(NamedTuple):
    spots: np.ndarray
    """(count, 3): their centres."""
    reach: np.ndarray
    """How many voxels each spot extends from its centre, along each axis."""
    levels: tuple[Callable[..., Tensor], ...]
    """The dark one and the bright one, as statistics of each channel."""

    def paint(self, image: Tensor, pick: Callable[..., Tensor]) -> None:
        """Give the spots of a (channels, ., ., .) image one of the `levels`."""
        level = pick(image.float(), (1, 2, 3), keepdim=True)
        for low, high in zip(self.spots - self.reach, self.spots + self.reach + 1, strict=True):
            image[:, *map(slice, low, high)] = level


Seen = tuple[Marks, Tensor]
"""Marks, and how much each value of the transform's result changed with them."""


def marks_for(image: Tensor) -> Iterator[Marks]:
    """Single voxels first, then wider spots that survive a filter.

    Each is tried again within the foreground and less darkly, as a transform may crop or mask.
    """
    shape, random = np.array(image.shape[1:]), np.random.default_rng(0)
    for reach in (np.zeros(3, int), (shape >= 8).astype(int)):
        count = shape.prod() // (_VOXELS_PER_MARKED * (2 * reach + 1).prod())
        count = np.clip(count, _FEWEST_SPOTS, _MOST_SPOTS)
        anywhere = random.integers(reach, shape - reach, (50 * count, 3))
        values = image[:, *torch.from_numpy(anywhere).T].float().sum(0).numpy()
        foreground = anywhere[values > values.mean()]
        for spots, dark in ((anywhere, torch.amin), (foreground, torch.mean)):
            apart = _apart(spots[: 3 * count], 1 + 4 * reach.max())[:count]
            if len(apart):
                yield Marks(apart, reach, (dark, torch.amax))


def shift_behind(seen: Seen, shape: Shape, channel_axis: int | None) -> Rearrangement | None:
    """The one shift that takes the marks of an image of `shape` to where they were seen."""
    marks, change = seen[0], in_three_axes(seen[1], channel_axis)
    later = tuple(change.shape[1:])
    if len(later) > 3 or later.count(1) != shape.count(1):
        return None
    places, whole = _places(change.amax(0).numpy(), marks)
    if len(places) < _FEWEST_SEEN:
        return None
    misses = KDTree(marks.spots).query(places, p=np.inf)[0]
    still = Rearrangement.turning(_UNTURNED, shape) if later == shape else None
    if still and misses.max() <= _EXACT:
        return still
    shifts = list(_shifts(marks.spots, places[whole], shape, later))
    # What leaves one end of an axis as the other end grows may have come round.
    if len(shifts) == 1 and all(low * high >= 0 for low, high in shifts[0].margins):
        return shifts[0]
    # A filter leaves voxels where they are, but may blur a spot unevenly.
    is_filter = not shifts and np.median(misses) <= 0.5 and np.quantile(misses, 0.75) <= 1.5
    return still if is_filter else None


def comes_back(seen: Seen, shape: Shape, inverse: Inverse) -> bool:
    """A user's inverse may be wrong, or undo a change of intensity and so spoil positions."""
    marks, change = seen[0], seen[1].amax(0)
    level, back = inverse.undo(torch.stack([torch.full_like(change, 7), change])).view(2, *shape)
    covered = (level - 7).abs() < 1e-3
    places, _ = _places((back * covered).numpy(), marks)
    if len(places) < _FEWEST_SEEN:
        return False
    coarseness = max(1, (np.prod(shape) / change.numel()) ** (1 / 3))
    misses = KDTree(marks.spots).query(places, p=np.inf)[0]
    return bool(np.quantile(misses, 0.75) <= 0.75 * coarseness)


def _apart(spots: np.ndarray, distance: int) -> np.ndarray:
    crowded: set[int] = set()
    for earlier, later in sorted(KDTree(spots).query_pairs(distance, p=np.inf)):
        if earlier not in crowded:
            crowded.add(later)
    return np.delete(spots, list(crowded), 0)


def _places(change: np.ndarray, marks: Marks) -> tuple[np.ndarray, np.ndarray]:
    """The centres of the strong changes, and which of them no border can have cut."""
    pieces, count = ndimage.label(change > change.max() / 2, np.ones((3, 3, 3)))
    if not 0 < count <= 8 * len(marks.spots):
        return np.zeros((0, 3)), np.zeros(0, bool)
    voxels = np.argwhere(pieces)
    piece = pieces[*voxels.T] - 1
    sizes = np.bincount(piece)
    centres = np.stack([np.bincount(piece, along) / sizes for along in voxels.T], 1)
    return centres, sizes >= np.median(sizes)


def _shifts(
    spots: np.ndarray, places: np.ndarray, shape: Shape, later: Shape
) -> Iterator[Rearrangement]:
    """Each of the 48 turns is tried with each spot as the one that went to the first place."""
    if len(places) < _FEWEST_SEEN:
        return
    long = [axis for axis in range(3) if shape[axis] > 1]
    flips = [some for count in range(len(long) + 1) for some in combinations(long, count)]
    for flipped in flips:
        mirrored = np.where(np.isin(range(3), flipped), np.subtract(shape, 1) - spots, spots)
        for order in ((*first, *range(len(long), 3)) for first in permutations(long)):
            turned = mirrored[:, order]
            tree, starts = KDTree(turned), np.rint(turned - places[0])
            for place in places:
                starts = starts[tree.query(place + starts, p=np.inf)[0] <= _EXACT]
                if not len(starts):
                    break
            for start in starts.astype(int).tolist():
                yield Rearrangement(Axes(order, flipped), tuple(start), shape, later)

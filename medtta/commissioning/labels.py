"""A site's labels, which may be wrong, or drawn on only some slices or for only some structures.

A good label may well disagree with a network that fails here, which is why it was drawn. So a label
is doubted only if a changed one fits better, or if the image does not bear it out either.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import median

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from medtta.commissioning.site import SiteScans, TrialMasks
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.preprocessing.channel_labels import check_regions
from medtta.quality.structures import edge_contrast

_MOST_BEYOND = 1 / 3  # a mask overshoots a whole label by a slice or two, which is less
_SOUND = 0.5  # an estimated Dice that stray voxels do not reach

_MOST_COMPARED = 2**21  # voxels
_AGREES = 0.6  # in Dice, with the network's mask
_ON_EDGES = 1.15  # in edge contrast, which is 1 by chance
_LEAST_RENUMBERED = 0.3  # in Dice, summed over the structures that change places


@dataclass(frozen=True)
class Label:
    mask: Mask
    undrawn: frozenset[int]
    """The structures of which it says nothing."""

    @property
    def is_partial(self) -> bool:
        return bool(self.undrawn) or self.mask.unlabelled is not None


class SiteLabels:
    """Reads each label for what it says. `auto`'s masks show what it may have left out."""

    def __init__(self, site: SiteScans, masks: TrialMasks, organs: Collection[int]) -> None:
        self._site, self._masks, self._organs = site, masks, set(organs)
        self._structures = set(site.classes.names)
        self._drawn = self.drawn_in(masks.columns)
        rows = masks.columns.values()
        self._usual = self._organs | {
            value
            for value in self._structures
            if median(row.estimates.get(value, 0) for row in rows) >= _SOUND
        }
        self.expected = self._usual | {v for row in rows for v, size in row.volumes.items() if size}
        """The structures that this site's scans may hold, as far as the network can tell."""
        self.key = sorted(self._usual), sorted(self._drawn)
        """What decides how a label is read, besides the label and its scan's mask."""

    def drawn_in(self, cases: Iterable[Case]) -> set[int]:
        labelled = (self._site.surveyed[case.name] for case in cases if case.label)
        return {value for surveyed in labelled for value in surveyed.label_values}

    def read(self, case: Case) -> Label:
        """A blank label is a healthy patient's, unless every structure is an organ."""
        mask, axis = self._site.label(case), self._site.surveyed[case.name].slice_axis
        absent = self._structures - set(mask.values())
        if absent == self._structures:
            return Label(mask, frozenset(absent if absent <= self._organs else ()))
        predicted = self._masks.mask(case) if case in self._masks.columns else None
        found = set(predicted.values()) if predicted else set()
        # A structure that patients may lack counts as absent once some label has drawn it.
        undrawn = absent & (self._usual | (found - self._drawn))
        mask = with_gaps_marked(mask, predicted, axis)
        if predicted and undrawn & found:
            mask = mask.unlabelled_at(predicted.select(undrawn))
        return Label(mask, frozenset(undrawn))


def with_gaps_marked(label: Mask, predicted: Mask | None, slice_axis: int) -> Mask:
    """Mark as unlabelled the planes that were left blank rather than judged to be background.

    A label that marks unlabelled voxels itself is taken at its word.
    """
    drawn = label.select(values := label.values())
    if label.unlabelled is not None or not values:
        return label
    for axis in range(3):
        planes = np.asarray(drawn.any(tuple({0, 1, 2} - {axis}), keepdims=True))
        if _scattered(planes.ravel()) or (
            predicted and axis == slice_axis and _goes_on(predicted.select(values), drawn, planes)
        ):
            return label.unlabelled_at(np.broadcast_to(~planes, drawn.shape))
    return label


def _scattered(planes: np.ndarray) -> bool:
    """Whether the drawn planes are mostly single ones, as no solid structure's are."""
    _, runs = ndimage.label(planes)
    return bool(len(planes) > 3 and 1.5 * runs > planes.sum())


def _goes_on(predicted: np.ndarray, drawn: np.ndarray, planes: np.ndarray) -> bool:
    """Whether the pieces that the label touches lie in good part on planes that it leaves blank."""
    touched = ndimage.binary_propagation(predicted & drawn, mask=predicted)
    return bool((touched & ~planes).sum() > _MOST_BEYOND * (touched | drawn).sum())


def doubt_about(case: Case, predicted: Mask, site: SiteScans) -> str:
    """What seems wrong with this case's label, or nothing."""
    label, axis = site.label(case), site.surveyed[case.name].slice_axis
    if site.classes.assumed:
        check_regions(predicted, label, site.classes.names)
    unlabelled = with_gaps_marked(label, predicted, axis).unlabelled
    if unlabelled is None:
        unlabelled = np.zeros(label.grid.shape, bool)

    def image() -> np.ndarray:
        prepared = site.read(case).prepared
        return np.moveaxis(prepared.image(prepared.slices), 1 + axis, 0)

    arrays = label.flattened().array, predicted.flattened().array, unlabelled
    ours, theirs, blank = (np.moveaxis(array, axis, 0) for array in arrays)
    return LabelledScan(ours, theirs, blank, image, site.pictures).doubt(site.classes.names)


@dataclass(frozen=True)
class LabelledScan:
    """The label and the network's mask are (slices, rows, columns), on the scan's own voxels."""

    label: np.ndarray
    predicted: np.ndarray
    unlabelled: np.ndarray
    read_image: Callable[[], np.ndarray]
    """Gives (slices, channels, rows, columns), and is called only if the two disagree."""
    picture: bool

    def doubt(self, names: Mapping[int, str]) -> str:
        """What seems wrong with the label, or nothing."""
        if not (self.label.any() and self.predicted.any()):
            return ""
        return self._mirrored() or self._renumbered(names) or self._unconfirmed()

    def _renumbered(self, names: Mapping[int, str]) -> str:
        """A network may take one structure for its neighbour, but seldom both for each other."""
        values, dice = _dice_table(self.label, self.predicted * ~self.unlabelled)
        rows, columns = linear_sum_assignment(dice, maximize=True)
        drawn = np.isin(values, self.label)
        moved = [(r, c) for r, c in zip(rows, columns, strict=True) if r != c and drawn[r]]
        exchanged, given = sum(dice[r, c] for r, c in moved), sum(dice[r, r] for r, _ in moved)
        found = np.isin(values, self.predicted)
        each_gains = all(dice[r, c] > dice[r, r] for r, c in moved if found[c])
        if not each_gains or exchanged <= max(_LEAST_RENUMBERED, 2 * given):
            return ""
        row, column = max(moved, key=dice.__getitem__)
        return (
            f"its {names[values[row]]} lies where the network finds {names[values[column]]}, so "
            "its structures seem to be numbered otherwise, or swapped. Mend it, or give the site a "
            "`label_map`."
        )

    def _mirrored(self) -> str:
        given = self._agreement(self.label)
        for turned in _turned(self.label):
            if (closer := self._agreement(turned) - given) <= 0:
                continue
            contrast = edge_contrast(self._image, turned)
            sharper = contrast - self._contrast
            if self.picture:  # whose outline is short, so that chance counts for more
                better = closer > 0.3 and sharper > 0.3
            else:  # a structure's twin on the other side has edges as good as its own
                better = sharper > 0.1 or (closer > 0.5 and contrast > 0.8 * self._contrast)
            if better and contrast >= _ON_EDGES:
                return (
                    "it would match its scan better mirrored or turned, or with its structures "
                    "swapped. Check that it is this scan's, and in the scan's own orientation."
                )
        return ""

    def _unconfirmed(self) -> str:
        agrees = _agreement(self.label, self.predicted * ~self.unlabelled) >= _AGREES
        if self.picture or agrees:
            return ""
        # Among sharp edges, an outline that merely touches some stands out too.
        sharpest = edge_contrast(self._image, self.predicted)
        if self._contrast >= max(_ON_EDGES, 1 + (sharpest - 1) / 3):
            return ""
        return (
            "it matches neither the edges in its scan nor the network's mask, and may be another "
            "scan's, or mirrored or moved. Open the two together."
        )

    def _agreement(self, label: np.ndarray) -> float:
        return _agreement(label, self.predicted)

    @cached_property
    def _image(self) -> np.ndarray:
        return self.read_image()

    @cached_property
    def _contrast(self) -> float:
        return edge_contrast(self._image, self.label)


def _turned(label: np.ndarray) -> Iterator[np.ndarray]:
    """As programs misplace an array: flipped along any axes, and with rows for columns."""
    axes = [axis for axis in range(3) if label.shape[axis] > 1]
    square = label.shape[1] == label.shape[2]
    for base in [label, label.swapaxes(1, 2)][: 1 + square]:
        for count in range(base is label, len(axes) + 1):
            yield from (np.flip(base, flipped) for flipped in combinations(axes, count))


def _agreement(label: np.ndarray, predicted: np.ndarray) -> float:
    """The mean Dice of the structures that the label draws."""
    values, dice = _dice_table(label, predicted)
    drawn = np.isin(values, _thinned(label))
    return float(dice.diagonal()[drawn].mean()) if drawn.any() else 0.0


def _dice_table(label: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values that either holds, and the Dice of each in the label with each in the mask.

    It counts from what large structures would share by chance, as Cohen's kappa does.
    """
    pairs = _thinned(label).astype(np.uint16) * 256 + _thinned(predicted)
    counts = np.bincount(pairs.ravel(), minlength=256**2).reshape(256, 256)
    ours, theirs = counts.sum(1), counts.sum(0)
    values = 1 + np.flatnonzero((ours + theirs)[1:])
    sizes = ours[values, None] + theirs[values]
    by_chance = 2 * np.outer(ours[values], theirs[values]) / pairs.size
    shared = 2 * counts[np.ix_(values, values)]
    return values, (shared - by_chance).clip(0) / np.maximum(sizes - by_chance, 1)


def _thinned(array: np.ndarray) -> np.ndarray:
    step = int(np.ceil((array.size / _MOST_COMPARED) ** 0.5))
    return array[:, ::step, ::step]

"""A site's labels, which may be wrong, or drawn on only some slices or for only some structures."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import median

import numpy as np
from scipy import ndimage

from medtta.commissioning.doubts import LabelledScan
from medtta.commissioning.site import SiteScans
from medtta.commissioning.trials import TrialMasks
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.preprocessing.channel_labels import check_regions

_MOST_BEYOND = 1 / 3  # a mask overshoots a whole label by a slice or two, which is less
_SOUND = 0.5  # an estimated Dice that stray voxels do not reach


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

"""Reading a prediction and its label onto one grid."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from medtta.config.sites import Renumbering
from medtta.data.io.alignment import extended, rearranged
from medtta.data.io.dicom.index import label_modality
from medtta.data.io.formats.checks import check_size
from medtta.data.io.labels import extent, ignored_by_dataset, may_be_cropped, read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.sources import ImageSource, files_of
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.evaluation.series import SeriesFinder

Pairs = Mapping[str, tuple[ImageSource, ImageSource]]


@dataclass(frozen=True)
class PairReader:
    classes: Mapping[int, str]
    of_predictions: Renumbering
    of_labels: Renumbering
    series: SeriesFinder
    resample: bool
    lacking: Mapping[ImageSource, str]
    """Masks that hold other structures only, each with the name of one of those."""

    def read(self, predicted: ImageSource, label: ImageSource) -> tuple[Mask, Mask]:
        prediction, reference = self._on_one_grid(predicted, label)
        blank = reference.unlabelled
        if prediction.unlabelled is not None and (
            blank is None or (prediction.unlabelled > blank).any()
        ):
            raise InputError(
                f"{predicted}: marks slices as unlabelled, which a prediction cannot. If it is the "
                "label, give it second; if not, fill those slices."
            )
        return prediction if blank is None else prediction.unlabelled_at(blank), reference

    def _on_one_grid(self, predicted: ImageSource, label: ImageSource) -> tuple[Mask, Mask]:
        both = label, predicted
        contours = all(label_modality(files_of(one)[0]) == "RTSTRUCT" for one in both)
        grid = self.series.grid_for(both, needed=contours)
        cropped = all(map(may_be_cropped, both))
        if grid and (cropped or grid.originals):
            try:
                return self._prediction(predicted, grid), self._label(label, grid)
            except InputError:
                # A SEG may have a finer grid of its own.
                if contours or grid.originals:
                    raise
        if may_be_cropped(label):
            grid = _grid_for_both(predicted, label) if cropped else None
            prediction = self._prediction(predicted, grid)
            return prediction, self._label(label, prediction.grid)
        reference = self._label(label, None)
        if self.resample or may_be_cropped(predicted):
            return self._prediction(predicted, reference.grid), reference
        return _turned(
            self._prediction(predicted, None), predicted, reference.grid, label
        ), reference

    def _prediction(self, source: ImageSource, grid: Grid | None) -> Mask:
        return read_mask(
            source,
            grid,
            classes=self.classes,
            label_map=self._map(source, self.of_predictions),
            resample=self.resample,
            predicted=True,
        )

    def _label(self, source: ImageSource, grid: Grid | None) -> Mask:
        declared = ignored_by_dataset(source, self.of_labels.label_map)
        return read_mask(
            source,
            grid,
            classes=self.classes,
            label_map=self._map(source, self.of_labels),
            ignored=(*self.of_labels.ignore_labels, *declared),
            resample=self.resample,
        )

    def _map(self, source: ImageSource, side: Renumbering) -> Mapping[str, int]:
        if source not in self.lacking:
            return side.label_map
        expected = side.label_map or {name: value for value, name in self.classes.items()}
        return expected | {self.lacking[source]: 0}


def _turned(mask: Mask, source: ImageSource, grid: Grid, label: ImageSource) -> Mask:
    stored = rearranged(mask.stored, mask.grid, grid)
    if stored is None:
        raise InputError(
            f"{source} ({mask.grid}) is on another grid than {label} ({grid}). "
            "Check that they belong together; if so, add --resample."
        )
    blank = None if mask.unlabelled is None else rearranged(mask.unlabelled, mask.grid, grid)
    return replace(mask, stored=stored, grid=grid, unlabelled=blank)


def _grid_for_both(predicted: ImageSource, label: ImageSource) -> Grid | None:
    """The prediction's grid, grown so that no part of the label is cut off."""
    (own, marked), (other, labelled) = extent(predicted), extent(label)
    grid = own if own and len(marked) else other or own
    if grid is None or not grid.oriented:
        return grid
    grid = extended(grid, np.concatenate([marked, labelled]))
    check_size(files_of(label)[0], grid.shape)
    return grid

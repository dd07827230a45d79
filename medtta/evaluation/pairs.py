"""Finding the DICOM series on which a SEG or RTSTRUCT was drawn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from medtta.config.sites import Renumbering
from medtta.data.io.dicom.headers import DicomObject, index_files, label_modality
from medtta.data.io.files import DICOM, ImageSource, Series, check_size, files_of, suffix_of
from medtta.data.io.labels import extent, ignored_by_dataset, may_be_cropped, read_mask
from medtta.data.io.listing import Entry, images_among, list_images
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid, extended, rearranged
from medtta.errors import InputError

# Deep enough for images/<case>/<series>/, and no walk through a whole disk.
_NEARBY = ("*", "*/*", "*/*/*", "*/*/*/*")


@dataclass(frozen=True)
class SeriesFinder:
    """Looks in `scans` or, without that, in a label's folder and the two above it."""

    scans: Path | None
    _listed: dict[Path, list[Entry]] = field(default_factory=dict)

    def grid_for(self, sources: Sequence[ImageSource], *, needed: bool) -> Grid | None:
        """The grid of the first source's series, or else of the next one's."""
        files = [files_of(source)[0] for source in sources]
        labels = [index_files([file])[0] for file in files if label_modality(file)]
        if not labels:
            return None
        needed = needed or self.scans is not None
        for place in self._places(labels, needed):
            series = self._series_in(place)
            referred = (_referred(label, series) for label in labels)
            # Re-exported series lose their UIDs, but keep their frame of reference.
            alike = _in_frame(labels[0], series) if needed else []
            if found := next(filter(None, referred), alike):
                return _only_grid(found, files[0], needed)
        if needed:
            raise InputError(
                f"{files[0]}: is scored on the grid of the series on which it was drawn, and that "
                f"series is not {f'in {self.scans}' if self.scans else 'beside it'}. "
                "Name the folder that holds it with --scans."
            )
        return None

    def _places(self, labels: Sequence[DicomObject], needed: bool) -> Iterator[Path]:
        if self.scans:
            yield self.scans
            return
        for level in range(3 if needed else 2):
            for label in labels:
                yield from label.files[0].absolute().parents[level : level + 1]

    def _series_in(self, place: Path) -> list[Entry]:
        if place not in self._listed:
            entries = list_images(place, problems=[]) if self.scans else _nearby(place)
            self._listed[place] = [one for one in entries if one.dicom and not one.dicom.is_label]
        return self._listed[place]


def _nearby(folder: Path) -> list[Entry]:
    if folder == folder.parent:
        return []
    files = [file for pattern in _NEARBY for file in folder.glob(pattern)]
    files = [file for file in files if suffix_of(file) in ("", *DICOM) and file.is_file()]
    return images_among(files, folder)


def _referred(label: DicomObject, series: list[Entry]) -> list[Entry]:
    wanted = set(label.series) - {""}
    return [one for one in series if one.dicom and wanted & set(one.dicom.series)]


def _in_frame(label: DicomObject, series: list[Entry]) -> list[Entry]:
    frame = label.frame_of_reference
    return [one for one in series if frame and one.dicom and one.dicom.frame_of_reference == frame]


def _only_grid(candidates: list[Entry], label: Path, needed: bool) -> Grid | None:
    """Copies of a series, and other contrasts on its slices, give one grid."""
    from medtta.data.io.dicom.sorting import stack_of

    grids, problems = {}, []
    for entry in candidates:
        series = (
            entry.source if isinstance(entry.source, Series) else Series(files_of(entry.source))
        )
        try:
            grid = stack_of(series).grid
            grids[str(grid), grid.originals] = grid
        except InputError as error:
            problems.append(f"{label}: its series gives no grid. {error}")
    if len(grids) == 1:
        return next(iter(grids.values()))
    if not needed:
        return None
    raise InputError(
        f"{label}: could have been drawn on any of {len(grids)} series with different grids. "
        "Give --scans a folder that holds only the right one."
        if grids
        else problems[0]
    )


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

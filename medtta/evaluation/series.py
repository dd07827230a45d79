"""Finding the DICOM series on which a SEG or RTSTRUCT was drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from medtta.data.io.dicom.index import DicomObject, index_files, label_modality
from medtta.data.io.formats.suffixes import DICOM, suffix_of
from medtta.data.io.listing import Entry, images_among, list_images
from medtta.data.io.sources import ImageSource, Series, files_of
from medtta.data.io.volume import Grid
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
    from medtta.data.io.dicom.series import stack_of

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

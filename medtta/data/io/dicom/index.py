"""Sorting a heap of DICOM files into series, by their headers alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from medtta.data.io.dicom.files import discreetly, read_dataset, require_extra
from medtta.data.io.formats.checks import parsing
from medtta.data.io.formats.suffixes import is_dicom
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_LABEL_MODALITIES = ("SEG", "RTSTRUCT")


@dataclass(frozen=True)
class DicomObject:
    """An image series, or one SEG or RTSTRUCT file. Header text is never printed."""

    files: tuple[Path, ...]
    modality: str = ""
    number: int = 0
    series: tuple[str, ...] = field(default=(), repr=False)
    """Its own series' UID or, for a label, those of the series that it refers to."""
    frame_of_reference: str = field(default="", repr=False)
    description: str = field(default="", repr=False)
    identity: str = field(default="", repr=False)
    instance: str = field(default="", repr=False)
    stacks: bool = False
    """Whether it has a position, unlike a radiograph, and so can be a slice among others."""

    @property
    def is_label(self) -> bool:
        return self.modality in _LABEL_MODALITIES

    def matches(self, wanted: str) -> bool:
        """Whether this is the series' number, or part of its description."""
        if wanted.isdecimal():
            return self.number == int(wanted)
        return wanted.casefold() in self.description.casefold()

    def __str__(self) -> str:
        return f"series {self.number}, {self.modality}, {len(self.files)} files"


def index_files(files: Sequence[Path]) -> list[DicomObject]:
    """Image series and labels. Reports, plans and doses are left out."""
    require_extra(files[0])
    headers = [header for file in files if (header := _read_header(file))]
    broken = [header.files[0] for header in headers if not header.modality]
    slices = defaultdict(list)
    found = []
    for header in headers:
        if header.stacks:
            slices[header.series].append(header)
        elif header.modality:
            found.append(header)
    found += [_joined(copy, broken) for group in slices.values() for copy in _copies(group)]
    claimed = {file for series in found for file in series.files}
    unreadable = [DicomObject((file,)) for file in broken if file not in claimed]
    return found + unreadable


def label_modality(path: Path) -> str | None:
    """`SEG` or `RTSTRUCT`, or None for any other file."""
    with parsing(path, "DICOM"):
        if not is_dicom(path):
            return None
    with discreetly(path):
        modality = read_dataset(path, pixels=False).get("Modality")
    return modality if modality in _LABEL_MODALITIES else None


def is_other_kind(dataset: "Dataset") -> bool:
    """Whether the file is meant as something else than an image, unlike a truncated one."""
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    return bool(kind) and "Image Storage" not in kind.name


def frame_of_reference(dataset: "Dataset") -> str:
    holder = (dataset.get("StructureSetROISequence") or [None])[0]
    if holder is not None:
        return str(holder.get("ReferencedFrameOfReferenceUID") or "")
    return str(dataset.get("FrameOfReferenceUID") or "")


def _read_header(path: Path) -> DicomObject | None:
    """None for what is neither image nor label, and no modality for a damaged file."""
    try:
        with discreetly(path):
            return _describe(path, read_dataset(path, pixels=False))
    except InputError:
        return DicomObject((path,))


def _describe(path: Path, dataset: "Dataset") -> DicomObject | None:
    modality = str(dataset.get("Modality") or "OT")
    is_label = modality in _LABEL_MODALITIES
    if not is_label and ("Rows" not in dataset or modality == "RTDOSE"):
        return None if is_other_kind(dataset) else DicomObject((path,))
    placed = "ImagePositionPatient" in dataset or "PerFrameFunctionalGroupsSequence" in dataset
    return DicomObject(
        (path,),
        modality,
        int(dataset.get("SeriesNumber") or 0),
        tuple(_referenced_series(dataset))
        if is_label
        else (str(dataset.get("SeriesInstanceUID", "")),),
        frame_of_reference(dataset),
        str(dataset.get("SeriesDescription") or ""),
        "".join(str(dataset.get(key) or "") for key in ("PatientID", "PatientName")),
        str(dataset.get("SOPInstanceUID") or ""),
        placed and not is_label,
    )


def _referenced_series(dataset: "Dataset") -> Iterator[str]:
    for series in dataset.get("ReferencedSeriesSequence", []):
        yield str(series.get("SeriesInstanceUID", ""))
    for frame in dataset.get("ReferencedFrameOfReferenceSequence", []):
        for study in frame.get("RTReferencedStudySequence", []):
            for series in study.get("RTReferencedSeriesSequence", []):
                yield str(series.get("SeriesInstanceUID", ""))


def _copies(headers: list[DicomObject]) -> list[list[DicomObject]]:
    """A series may span folders, unless they hold copies of it or different patients."""
    distinct = len({header.instance for header in headers}) == len(headers)
    if distinct and len({header.identity for header in headers}) == 1:
        return [headers]
    folders = defaultdict(list)
    for header in headers:
        folders[header.files[0].parent].append(header)
    return list(folders.values())


def _joined(headers: list[DicomObject], broken: list[Path]) -> DicomObject:
    """A damaged file may be this series' last slice, so the series must fail with it."""
    files = [header.files[0] for header in headers]
    folders = {file.parent for file in files}
    return replace(headers[0], files=(*files, *(file for file in broken if file.parent in folders)))

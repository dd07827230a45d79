"""Grouping a heap of DICOM files into series, by their headers alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.channels import series_matches
from medtta.data.io.dicom.files import discreetly, integer, read_dataset, require_extra, text, texts
from medtta.data.io.dicom.kinds import why_not_a_scan
from medtta.data.io.formats.checks import parsing
from medtta.data.io.formats.suffixes import is_dicom
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_LABEL_MODALITIES = ("SEG", "RTSTRUCT")
_NOBODY = re.compile(
    r"(anon(ym(ous|i[sz]ed)?)?|unknown|removed|none|no|patient|name|id|[\W_0])*", re.IGNORECASE
)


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
    study: str = field(default="", repr=False)
    stray: str = ""
    """Why it is no scan, if it is a localiser, a projection or a screen capture."""
    plane: tuple[object, ...] = ()
    """Its size, and the axis across which it lies."""
    place: tuple[object, ...] = field(default=(), repr=False)
    folder: Path = Path()
    """The one after which it is named."""

    @property
    def is_label(self) -> bool:
        return self.modality in _LABEL_MODALITIES

    @property
    def patient(self) -> str:
        """Empty if unknown. Where an anonymiser calls everyone alike, each study is a patient."""
        return self.study if _NOBODY.fullmatch(self.identity) else self.identity

    def matches(self, wanted: str) -> bool:
        """Whether this is the series' number, or part of its description."""
        return series_matches(wanted, self.number, self.description)

    def __str__(self) -> str:
        return f"series {self.number}, {self.modality}, {len(self.files)} files"


def index_files(files: Sequence[Path]) -> list[DicomObject]:
    """Image series and labels. Reports, plans and doses are left out."""
    require_extra(files[0])
    headers = [header for file in files if (header := _read_header(file))]
    broken = [header.files[0] for header in headers if not header.modality]
    stacked = {_home(header) for header in headers if header.stacks and any(header.series)}
    slices = defaultdict(list)
    found = []
    for header in headers:
        # A picture without a position, filed within a series of slices, is for its sorter to judge.
        if header.stacks or (header.modality and not header.is_label and _home(header) in stacked):
            slices[header.series].append(header)
        elif header.modality:
            found.append(header)
    found += [_joined(copy, broken) for group in slices.values() for copy in _copies(group)]
    claimed = {file for series in found for file in series.files}
    unreadable = [
        DicomObject((file,), folder=file.parent) for file in broken if file not in claimed
    ]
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
    kinds = [dataset.get("SOPClassUID"), dataset.file_meta.get("MediaStorageSOPClassUID")]
    names = [kind.name for kind in kinds if kind]
    # A file that was cut off within its class's UID has nothing after it.
    intact = "SOPInstanceUID" in dataset or "DirectoryRecordSequence" in dataset
    return bool(names) and intact and not any("Image Storage" in name for name in names)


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
        integer(dataset, "SeriesNumber") or 0,
        tuple(_referenced_series(dataset))
        if is_label
        else (str(dataset.get("SeriesInstanceUID", "")),),
        frame_of_reference(dataset),
        str(dataset.get("SeriesDescription") or ""),
        "".join(str(dataset.get(key) or "") for key in ("PatientID", "PatientName")),
        str(dataset.get("SOPInstanceUID") or ""),
        placed and not is_label,
        text(dataset, "StudyInstanceUID"),
        "" if is_label else why_not_a_scan(dataset),
        *_whereabouts(dataset),
        path.parent,
    )


def _whereabouts(dataset: "Dataset") -> tuple[tuple[object, ...], tuple[object, ...]]:
    """A slice's plane and its rough position; of any other file, its UID."""
    size = dataset.get("Rows"), dataset.get("Columns")
    cosines = np.array(texts(dataset, "ImageOrientationPatient"), float)
    position = np.array(texts(dataset, "ImagePositionPatient"), float)
    if cosines.size != 6 or not position.size:
        return size, (text(dataset, "SOPInstanceUID"),)
    return (*size, np.abs(np.cross(cosines[:3], cosines[3:])).argmax()), tuple(position.round(2))


def _referenced_series(dataset: "Dataset") -> Iterator[str]:
    for series in dataset.get("ReferencedSeriesSequence", []):
        yield str(series.get("SeriesInstanceUID", ""))
    for frame in dataset.get("ReferencedFrameOfReferenceSequence", []):
        for study in frame.get("RTReferencedStudySequence", []):
            for series in study.get("RTReferencedSeriesSequence", []):
                yield str(series.get("SeriesInstanceUID", ""))


def _home(header: DicomObject) -> tuple[object, ...]:
    return header.series, header.study, header.folder


def _copies(headers: list[DicomObject]) -> list[list[DicomObject]]:
    """A series may span folders, unless they hold copies of it, other volumes or other patients."""
    folders = defaultdict(list)
    for header in headers:
        folders[header.folder].append(header)
    apart = list(folders.values())
    places = [{one.place for one in group if one.stacks and not one.stray} for group in apart]
    planes = [{one.plane for one in group} for group in apart]
    reused = len({(one.instance, one.place) for one in headers}) > len(
        {one.instance for one in headers}
    )
    unlike = sum(map(len, planes)) == len(set.union(*planes))
    if reused or unlike or len({one.identity for one in headers if one.stacks}) > 1:
        return apart
    everywhere = set.union(*places)
    whole = [group for group, own in zip(apart, places, strict=True) if own == everywhere]
    if not whole:
        common = Path(os.path.commonpath(list(folders)))
        return [[replace(header, folder=common) for header in headers]]
    # The other folders hold a few of its files again, and are no scans of their own.
    rest = [header for group in apart if group not in whole for header in group]
    return [whole[0] + rest, *whole[1:]]


def _joined(headers: list[DicomObject], broken: list[Path]) -> DicomObject:
    """A damaged file may be this series' last slice, so it goes to the sorter too."""
    files = [header.files[0] for header in headers]
    folders = {file.parent for file in files}
    typical = min(headers, key=lambda header: (bool(header.stray), not header.stacks))
    return replace(typical, files=(*files, *(file for file in broken if file.parent in folders)))

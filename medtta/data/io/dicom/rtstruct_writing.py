"""Writing a mask as radiotherapy contours (an RT Structure Set) on the slices of its series."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from contourpy import contour_generator
from scipy.spatial import KDTree

from medtta.data.io.dicom.derived import (
    IDENTIFIERS,
    MODEL_NAME,
    colour_of,
    on_series,
    short_text,
    write_derived,
)
from medtta.data.io.dicom.frames import Frame
from medtta.data.io.mask import Mask
from medtta.data.io.sources import Series
from medtta.data.io.volume import LPS_TO_RAS
from medtta.version import __version__

if TYPE_CHECKING:
    from pydicom import Dataset

# Just inside the pixels' edges. Readers that test pixel centres, and readers that round each
# point to a pixel, then both get the mask back.
_LEVEL = 0.51
_CONTOUR_DATA = 0x30060050
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def write_rtstruct(
    mask: Mask, series: Series, path: str | Path, classes: Mapping[int, str], description: str
) -> None:
    """Write a structure for each class, numbered from 1 in the order of their labels."""
    frames, mask = on_series(mask, series, classes)
    write_derived(series, path, lambda: _structure_set(frames, mask, description))


def outlines(inside: np.ndarray) -> Iterator[np.ndarray]:
    """A closed polygon of (x, y) points for each piece of an (x, y) slice.

    A hole is joined to its piece by a cut of no width: the "keyhole" of DICOM PS3.3, C.8.8.6.3.
    """
    columns, rows = (np.flatnonzero(inside.any(axis)) for axis in (1, 0))
    box = np.pad(inside[columns[0] : columns[-1] + 1, rows[0] : rows[-1] + 1], 1)
    tracer = contour_generator(z=box.T.astype(float), fill_type="OuterOffset")
    filled: Any = tracer.filled(_LEVEL, 2)
    for points, offsets in zip(*filled, strict=True):
        outer, *holes = (ring[:-1] for ring in np.split(points, offsets[1:-1]))
        # From the outside in, so that no cut has to cross another hole.
        while holes:
            distances = KDTree(outer).query(np.concatenate(holes))[0]
            ends = np.cumsum([len(hole) for hole in holes])
            outer = _keyhole(outer, holes.pop(ends.searchsorted(distances.argmin(), "right")))
        yield _corners(outer) + np.array([columns[0], rows[0]]) - 1


def _keyhole(outer: np.ndarray, hole: np.ndarray) -> np.ndarray:
    distances, nearest = KDTree(outer).query(hole)
    start = distances.argmin()
    outer, hole = np.roll(outer, -nearest[start] - 1, 0), np.roll(hole, -start, 0)
    # A little way along each outline, or the cut would run exactly through pixel centres.
    mouth, end = (0.99 * a + 0.01 * b for a, b in ((outer[-1], outer[0]), (hole[0], hole[-1])))
    return np.vstack([outer, mouth, end, hole, end, mouth])


def _corners(polygon: np.ndarray) -> np.ndarray:
    (ax, ay), (bx, by) = ((np.roll(polygon, shift, 0) - polygon).T for shift in (1, -1))
    straight = (np.abs(ax * by - ay * bx) < 1e-9) & (ax * bx + ay * by < 0)
    return polygon[~straight]


def _structure_set(frames: list[Frame], mask: Mask, description: str) -> "Dataset":
    from pydicom.dataset import FileMetaDataset
    from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

    first, now = frames[0].dataset, datetime.now()
    space = first.FrameOfReferenceUID
    images = [_image(frame) for frame in frames]
    series = _item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset = _item(
        SpecificCharacterSet="ISO_IR 192",
        **{keyword: str(first.get(keyword) or "") for keyword in IDENTIFIERS},
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(None),
        StudyInstanceUID=first.StudyInstanceUID,
        SeriesInstanceUID=generate_uid(None),
        FrameOfReferenceUID=space,
        PositionReferenceIndicator="",
        Modality="RTSTRUCT",
        SeriesNumber=2000 + int(first.get("SeriesNumber") or 0),
        SeriesDescription=short_text(description),
        InstanceNumber=1,
        OperatorsName="",
        Manufacturer="medtta",
        ManufacturerModelName=MODEL_NAME,
        SoftwareVersions=__version__,
        StructureSetLabel="medtta",
        StructureSetName=short_text(description),
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    for number, (value, name) in enumerate(mask.names.items(), 1):
        dataset.StructureSetROISequence.append(
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=space,
                ROIName=short_text(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        drawn = _item(ReferencedROINumber=number, ROIDisplayColor=colour_of(number))
        if contours := list(_contours(mask.select(value), mask.grid.affine, images)):
            drawn.ContourSequence = contours
        dataset.ROIContourSequence.append(drawn)
        dataset.RTROIObservationsSequence.append(
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    dataset.file_meta = FileMetaDataset()
    # The explicit syntax cannot hold a contour of over 64 kB.
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    return dataset


def _contours(
    inside: np.ndarray, affine: np.ndarray, images: list["Dataset"]
) -> Iterator["Dataset"]:
    from pydicom.dataelem import RawDataElement
    from pydicom.tag import Tag

    to_patient = (LPS_TO_RAS @ affine)[:3].T
    for place in np.flatnonzero(inside.any((0, 1))):
        for polygon in outlines(inside[..., place]):
            points = polygon @ to_patient[:2] + place * to_patient[2] + to_patient[3]
            contour = _item(
                ContourImageSequence=[images[place]],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            # As text, since pydicom would make an object of every number.
            text = "\\".join(map("{:.5f}".format, points.ravel().tolist())).encode()
            text += b" " * (len(text) % 2)
            contour[_CONTOUR_DATA] = RawDataElement(
                Tag(_CONTOUR_DATA), "DS", len(text), text, 0, True, True
            )
            yield contour


def _image(frame: Frame) -> "Dataset":
    source = frame.dataset
    image = _item(
        ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID
    )
    if "PerFrameFunctionalGroupsSequence" in source:
        image.ReferencedFrameNumber = frame.index + 1
    return image


def _item(**values: object) -> "Dataset":
    from pydicom import Dataset

    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item

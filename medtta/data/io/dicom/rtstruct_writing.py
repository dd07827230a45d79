"""Writing a mask as radiotherapy contours (an RT Structure Set) on the slices of its series."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from contourpy import contour_generator
from scipy.spatial import KDTree

from medtta.data.io.dicom.derived import colour_of, item, new_series, reference_to, write_derived
from medtta.data.io.dicom.frames import Frame
from medtta.data.io.dicom.identity import fitted
from medtta.data.io.dicom.stacking import Stack
from medtta.data.io.mask import Mask
from medtta.data.io.sources import Series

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
    write_derived(mask, series, path, classes, partial(_structure_set, description=description))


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


def _structure_set(stack: Stack, mask: Mask, description: str) -> "Dataset":
    from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

    first = stack.frames[0]
    # The explicit syntax cannot hold a contour of over 64 kB.
    dataset = new_series(first, 2000, description, mask, ImplicitVRLittleEndian)
    space = dataset.FrameOfReferenceUID
    images = [reference_to(frame) for frame in stack.frames]
    series = item(SeriesInstanceUID=first.dataset.SeriesInstanceUID, ContourImageSequence=images)
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    own = item(
        SOPClassUID=RTStructureSetStorage,
        Modality="RTSTRUCT",
        OperatorsName="",
        StructureSetLabel="medtta",
        StructureSetName=fitted(description),
        StructureSetDate=dataset.SeriesDate,
        StructureSetTime=dataset.SeriesTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    dataset.update(own)
    for number, (value, name) in enumerate(mask.names.items(), 1):
        dataset.StructureSetROISequence.append(
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=space,
                ROIName=fitted(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        drawn = item(ReferencedROINumber=number, ROIDisplayColor=colour_of(number))
        if contours := list(_contours(mask.select(value), stack.frames, images)):
            drawn.ContourSequence = contours
        dataset.ROIContourSequence.append(drawn)
        dataset.RTROIObservationsSequence.append(
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    return dataset


def _contours(
    inside: np.ndarray, frames: list[Frame], images: list["Dataset"]
) -> Iterator["Dataset"]:
    from pydicom.dataelem import RawDataElement
    from pydicom.tag import Tag

    steps = frames[0].directions * np.array(frames[0].spacing or (1, 1))[:, None]
    for place in np.flatnonzero(inside.any((0, 1))):
        for polygon in outlines(inside[..., place]):
            points = polygon @ steps + frames[place].position
            contour = item(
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

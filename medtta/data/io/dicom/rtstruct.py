"""Reading radiotherapy contours, placed by geometry since re-exported slices lose their UIDs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.index import frame_of_reference
from medtta.data.io.dicom.sparse import DrawnSlices, skipped_slices
from medtta.data.io.mask import Mask
from medtta.data.io.numbering import Numbering
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_OFF_SLICE_VOXELS = 0.25
# Some tools round their coordinates to a tenth of a millimetre.
_OFF_CENTRE_VOXELS = 0.15
_EVERY_STRUCTURE = Numbering({}, {})


class _Structure(NamedTuple):
    name: str
    contours: list[np.ndarray]
    """The closed ones."""
    unfillable: bool
    """Whether it has open lines, or nothing but points."""


def read_rtstruct(path: Path, scan: Grid | None, numbering: Numbering = _EVERY_STRUCTURE) -> Mask:
    """The voxels whose centres lie inside each structure. A contour within another is a hole.

    A structure that is listed but not drawn has a name, and no bit. Only those that `numbering`
    has a use for need be sound.
    """
    if scan is None or not scan.oriented:
        raise InputError(
            f"{path}: contours need the grid of the scan on which they were drawn. "
            "Give this file as the label of that scan or of its mask."
        )
    with discreetly(path):
        dataset = read_dataset(path)
        grid = replace(scan, frame_of_reference=frame_of_reference(dataset))
        listed = _structures(dataset)
    drawn = [one for one in listed if one.contours]
    used = {one.name for one in drawn or listed}
    if any(numbering.knows(one.name) for one in listed):
        used = {one.name for one in listed if numbering.class_of(one.name)}
    if unfillable := [one.name for one in listed if one.unfillable and one.name in used]:
        raise InputError(
            f"{path}: {', '.join(unfillable)} is drawn with points or open lines, which enclose "
            "nothing. Close its contours, or delete them."
        )
    slices: list[DrawnSlices] = []

    def structures() -> Iterator[tuple[int, np.ndarray]]:
        for value, (name, contours, _) in enumerate(drawn, 1):
            inside, axis, off = _filled(contours, grid)
            if name in used and not off <= _OFF_SLICE_VOXELS:
                raise InputError(
                    f"{path}: its contours do not lie on the slices of the scan ({grid}). "
                    "Pair it with the series on which it was drawn or, in `evaluate`, name that "
                    "series with --scans."
                )
            if name in used and not (numbering.predicted or numbering.ignores(name)):
                slices.append(DrawnSlices.of(name, inside, axis))
            yield value, inside

    names = [one.name for one in sorted(listed, key=lambda one: not one.contours)]
    mask = Mask.of_structures(structures(), grid, dict(enumerate(names, 1)))
    if drawn and not mask.stored.any():
        raise InputError(
            f"{path}: every contour lies outside the scan ({scan}). "
            "Check that they belong together."
        )
    skipped = skipped_slices(slices, grid.shape, path)
    return mask if skipped is None else mask.unlabelled_at(skipped)


def contour_points(path: Path) -> np.ndarray:
    """Every point of every closed contour, in RAS millimetres."""
    with discreetly(path):
        points = [contour for one in _structures(read_dataset(path)) for contour in one.contours]
    return np.concatenate([np.zeros((0, 3)), *points]) @ LPS_TO_RAS[:3, :3]


def _structures(dataset: "Dataset") -> list[_Structure]:
    contours = {
        roi.ReferencedROINumber: roi.get("ContourSequence") or []
        for roi in dataset.get("ROIContourSequence") or []
    }
    structures = []
    for roi in dataset.get("StructureSetROISequence") or []:
        closed, lines, points = [], False, False
        for contour in (one for one in contours.get(roi.ROINumber, []) if one.get("ContourData")):
            corners = np.array(contour.ContourData, float).reshape(-1, 3)
            kind = contour.ContourGeometricType
            comes_back = kind == "OPEN_PLANAR" and np.array_equal(corners[0], corners[-1])
            if kind in ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR") or comes_back:
                closed.append(corners)
            elif kind == "POINT":
                points = True
            else:
                lines = True
        structures.append(_Structure(str(roi.ROIName), closed, lines or (points and not closed)))
    return structures


def _inside_polygon(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres a closed polygon encloses, by the even-odd rule."""
    start, end = points, np.roll(points, -1, axis=0)
    lines = np.arange(shape[0])[:, None]
    line, edge = np.nonzero((start[:, 0] <= lines) != (end[:, 0] <= lines))
    run = end[edge] - start[edge]
    crossing = start[edge, 1] + (line - start[edge, 0]) * run[:, 1] / run[:, 0]
    crossed = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossed, (line, np.ceil(crossing).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(crossed, axis=1)[:, :-1]


def _inside_polygons(polygons: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """One slice of a structure.

    Contours that were traced from a mask, as by rt-utils and OpenCV, run from centre to centre of
    its outermost pixels, around holes too. Those pixels belong to the structure.
    """
    traced = all(np.abs(points - points.round()).max() <= _OFF_CENTRE_VOXELS for points in polygons)
    inside = np.zeros(shape, bool)
    for points in polygons:
        inside ^= _inside_polygon(points.round() if traced else points, shape)
    if traced:
        centres = np.concatenate(
            [_centres_along(points.round().astype(int)) for points in polygons]
        )
        inside[tuple(centres[((centres >= 0) & (centres < shape)).all(axis=1)].T)] = True
    return inside


def _centres_along(corners: np.ndarray) -> np.ndarray:
    """The pixel centres on the edges of a polygon whose corners are pixel centres."""
    edges = np.roll(corners, -1, axis=0) - corners
    counts = np.gcd(*edges.T).clip(min=1)
    return corners[0] + np.repeat(edges // counts[:, None], counts, axis=0).cumsum(axis=0)


def _filled(contours: list[np.ndarray], grid: Grid) -> tuple[np.ndarray, int, float]:
    """The voxels, the axis across the contours, and how many slices those lie off the scan's."""
    to_voxels = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    polygons = [contour @ to_voxels[:3, :3].T + to_voxels[:3, 3] for contour in contours]
    axis = int(np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0).argmin())
    inside = np.zeros(grid.shape, bool, order="F")
    slices = np.moveaxis(inside, axis, 0)
    originals = grid.originals if axis == 2 else ()
    by_slice, offsets = defaultdict(list), []
    for polygon in polygons:
        place = int(np.floor(polygon[:, axis].mean() + 0.501))
        if place in originals:  # real slices lie up to half a step off the even grid
            offsets.append(np.ptp(polygon[:, axis]))
        elif 0 <= place < len(originals):
            offsets.append(1)
        else:
            offsets.append(np.abs(polygon[:, axis] - place).max())
        outline = np.delete(polygon, axis, 1)
        if place in originals and grid.remainders is not None:
            outline -= grid.remainders[place]
        by_slice[place].append(outline)
    for index, outlines in by_slice.items():
        if 0 <= index < len(slices):
            slices[index] = _inside_polygons(outlines, slices.shape[1:])
    return inside[..., originals] if originals else inside, axis, float(np.max(offsets))

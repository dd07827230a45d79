"""Reading radiotherapy contours, placed by geometry since re-exported slices lose their UIDs."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.index import frame_of_reference
from medtta.data.io.mask import Mask
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

log = logging.getLogger(__name__)

_OFF_SLICE_VOXELS = 0.25
# Some tools round their coordinates to a tenth of a millimetre.
_OFF_CENTRE_VOXELS = 0.15


def read_rtstruct(path: Path, scan: Grid | None) -> Mask:
    """The voxels whose centres lie inside each structure. A contour within another is a hole.

    A structure that is listed but not drawn has a name, and no bit.
    """
    if scan is None or not scan.oriented:
        raise InputError(
            f"{path}: contours need the grid of the scan on which they were drawn. "
            "Give this file as the label of that scan or of its mask."
        )
    with discreetly(path):
        dataset = read_dataset(path)
        grid = replace(scan, frame_of_reference=frame_of_reference(dataset))
        drawn, blank, unfillable = _structures(dataset)
    if unfillable and not drawn:
        log.warning(
            "%s: counts as empty, since %s are points or open lines. Close the contours.",
            path,
            ", ".join(unfillable),
        )
    structures = ((value, _filled(*one, grid, path)) for value, one in enumerate(drawn, 1))
    names = dict(enumerate([*(name for name, _ in drawn), *blank], 1))
    mask = Mask.of_structures(structures, grid, names)
    if drawn and not mask.stored.any():
        raise InputError(
            f"{path}: every contour lies outside the scan ({scan}). "
            "Check that they belong together."
        )
    return mask


def contour_points(path: Path) -> np.ndarray:
    """Every point of every closed contour, in RAS millimetres."""
    with discreetly(path):
        drawn, _, _ = _structures(read_dataset(path))
    points = [contour for _, contours in drawn for contour in contours]
    return np.concatenate([np.zeros((0, 3)), *points]) @ LPS_TO_RAS[:3, :3]


def _structures(
    dataset: "Dataset",
) -> tuple[list[tuple[str, list[np.ndarray]]], list[str], list[str]]:
    """Names with their closed contours; names without any contour; names with only other kinds."""
    contours = {
        roi.ReferencedROINumber: roi.get("ContourSequence") or []
        for roi in dataset.get("ROIContourSequence") or []
    }
    drawn = []
    blank: list[str] = []
    unfillable: list[str] = []
    for roi in dataset.get("StructureSetROISequence") or []:
        own = [one for one in contours.get(roi.ROINumber, []) if one.get("ContourData")]
        closed = [
            np.array(one.ContourData, float).reshape(-1, 3)
            for one in own
            if one.ContourGeometricType in ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
        ]
        if closed:
            drawn.append((str(roi.ROIName), closed))
        else:
            (unfillable if own else blank).append(str(roi.ROIName))
    return drawn, blank, unfillable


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


def _filled(name: str, contours: list[np.ndarray], grid: Grid, path: Path) -> np.ndarray:
    to_voxels = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    polygons = [contour @ to_voxels[:3, :3].T + to_voxels[:3, 3] for contour in contours]
    axis = int(np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0).argmin())
    by_slice = defaultdict(list)
    for polygon in polygons:
        place = np.rint(polygon[:, axis].mean())
        if not np.abs(polygon[:, axis] - place).max() <= _OFF_SLICE_VOXELS:
            raise InputError(
                f"{path}: its contours do not lie on the slices of the scan ({grid}). "
                "Pair it with the series on which it was drawn."
            )
        by_slice[int(place)].append(np.delete(polygon, axis, 1))
    gaps = np.diff(sorted(by_slice))
    if len(gaps) > 2 and gaps.min() > 1:
        log.warning(
            "%s: %s is not drawn on any two neighbouring slices, and counts as absent between "
            "them. Interpolate its contours, or pair it with the series on which it was drawn.",
            path,
            name,
        )
    inside = np.zeros(grid.shape, bool, order="F")
    slices = np.moveaxis(inside, axis, 0)
    for index, outlines in by_slice.items():
        if 0 <= index < len(slices):
            slices[index] = _inside_polygons(outlines, slices.shape[1:])
    return inside

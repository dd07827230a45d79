"""Reading radiotherapy contours, placed by geometry since re-exported slices lose their UIDs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.index import frame_of_reference
from medtta.data.io.mask import Mask
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.errors import InputError

_OFF_SLICE_VOXELS = 0.25


def read_rtstruct(path: Path, scan: Grid | None) -> Mask:
    """The voxels whose centres lie inside each structure. A contour within another is a hole."""
    if scan is None or not scan.oriented:
        raise InputError(
            f"{path}: contours need the grid of the scan on which they were drawn. "
            "Give this file as the label of that scan or of its mask."
        )
    with discreetly(path):
        dataset = read_dataset(path)
        grid = replace(scan, frame_of_reference=frame_of_reference(dataset))
        titles = {roi.ROINumber: str(roi.ROIName) for roi in dataset.StructureSetROISequence}
        contours = {
            roi.ReferencedROINumber: [
                np.array(contour.ContourData, float).reshape(-1, 3)
                for contour in roi.get("ContourSequence", [])
                if contour.ContourGeometricType in ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
            ]
            for roi in dataset.ROIContourSequence
        }
    drawn = dict(enumerate((roi for roi in titles if contours.get(roi)), 1))
    structures = ((value, _filled(contours[roi], grid, path)) for value, roi in drawn.items())
    mask = Mask.of_structures(
        structures, grid, {value: titles[roi] for value, roi in drawn.items()}
    )
    if drawn and not mask.stored.any():
        raise InputError(
            f"{path}: every contour lies outside the scan ({scan}). "
            "Check that they belong together."
        )
    return mask


def inside_polygon(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres a closed polygon encloses, by the even-odd rule."""
    start, end = points, np.roll(points, -1, axis=0)
    lines = np.arange(shape[0])[:, None]
    line, edge = np.nonzero((start[:, 0] <= lines) != (end[:, 0] <= lines))
    run = end[edge] - start[edge]
    crossing = start[edge, 1] + (line - start[edge, 0]) * run[:, 1] / run[:, 0]
    crossed = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossed, (line, np.ceil(crossing).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(crossed, axis=1)[:, :-1]


def _filled(contours: list[np.ndarray], grid: Grid, path: Path) -> np.ndarray:
    to_voxels = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    polygons = [contour @ to_voxels[:3, :3].T + to_voxels[:3, 3] for contour in contours]
    axis = int(np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0).argmin())
    inside = np.zeros(grid.shape, bool, order="F")
    slices = np.moveaxis(inside, axis, 0)
    for polygon in polygons:
        place = np.rint(polygon[:, axis].mean())
        if not np.abs(polygon[:, axis] - place).max() <= _OFF_SLICE_VOXELS:
            raise InputError(
                f"{path}: its contours do not lie on the slices of the scan ({grid}). "
                "Pair it with the series on which it was drawn."
            )
        if 0 <= place < len(slices):
            slices[int(place)] ^= inside_polygon(np.delete(polygon, axis, 1), slices.shape[1:])
    return inside

"""Where the frames of DICOM files lie, and whether they make an even grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from medtta.data.io.dicom.index import frame_of_reference
from medtta.data.io.formats.checks import check_size
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_SAME_POSITION_MM = 0.01
_TILT_DEGREES = 0.2
_UNEVEN_SHARE_OF_GAP = 0.1


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice: a classic file, or one frame of an enhanced file."""

    path: Path
    dataset: "Dataset"
    index: int

    def get(self, group: str, keyword: str) -> Any:
        """A value from the frame's own functional group, the shared one, or the file."""
        own = self.dataset.get("PerFrameFunctionalGroupsSequence")
        shared = self.dataset.get("SharedFunctionalGroupsSequence")
        for groups in (own and own[self.index], shared and shared[0]):
            if groups and (items := groups.get(group)) and keyword in items[0]:
                return items[0].get(keyword)
        return self.dataset.get(keyword)

    @property
    def placed(self) -> bool:
        return bool(self.position.size and self.directions.size)

    @property
    def position(self) -> np.ndarray:
        return np.array(self.get("PlanePositionSequence", "ImagePositionPatient") or [], float)

    @property
    def directions(self) -> np.ndarray:
        """Along a row, then down a column."""
        cosines = self.get("PlaneOrientationSequence", "ImageOrientationPatient")
        return np.array(cosines or [], float).reshape(-1, 3)

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.directions)
        return normal / np.linalg.norm(normal)

    @property
    def size(self) -> tuple[int, int]:
        return int(self.dataset.Columns), int(self.dataset.Rows)

    @property
    def spacing(self) -> tuple[float, float] | None:
        """Between columns, then between rows: DICOM stores the reverse."""
        spacing = self.get("PixelMeasuresSequence", "PixelSpacing")
        return (float(spacing[1]), float(spacing[0])) if spacing and min(spacing) > 0 else None

    @property
    def stated_gap(self) -> float:
        """The distance to the next slice that the header claims, or 0."""
        return abs(float(self.get("PixelMeasuresSequence", "SpacingBetweenSlices") or 0))

    def grid(self, count: int, step: np.ndarray) -> Grid:
        """`count` slices from this one on, `step` apart."""
        affine = np.eye(4)
        affine[:3, :2] = self.directions.T * (self.spacing or (1, 1))
        affine[:3, 2:] = np.stack([step, self.position], axis=1)
        if not np.isfinite(affine).all():
            raise InputError(
                f"{self.path}: its position or orientation is invalid. Export it again."
            )
        return Grid(
            (*self.size, count),
            LPS_TO_RAS @ affine,
            measured=self.spacing is not None,
            frame_of_reference=frame_of_reference(self.dataset),
        )


def frames_of(path: Path, dataset: "Dataset") -> Iterator[Frame]:
    count = int(dataset.get("NumberOfFrames") or 1)
    check_size(path, (dataset.Columns, dataset.Rows, count, dataset.get("SamplesPerPixel") or 1))
    if count > 1 and len(dataset.get("PerFrameFunctionalGroupsSequence", [])) != count:
        raise InputError(
            f"{path}: its {count} frames have no positions, so they may be a film and not a "
            "volume. Convert it to NIfTI or to numbered pictures."
        )
    return (Frame(path, dataset, index) for index in range(count))


def stacked(frames: Sequence[Frame], name: object) -> tuple[list[Frame], Grid]:
    """The frames in slice order and their grid, or an error that says why they make none."""
    first = frames[0]
    if len(frames) == 1 and not first.placed:
        spacing = first.spacing and (*first.spacing, 1.0)
        return [first], Grid.of_pictures((*first.size, 1), spacing)
    check_parallel(frames, name)
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ first.normal)
    ordered, positions = [frames[index] for index in order], positions[order]
    if len(frames) == 1:
        thickness = first.stated_gap or float(
            first.get("PixelMeasuresSequence", "SliceThickness") or 1
        )
        return ordered, first.grid(1, first.normal * thickness)
    _check_one_volume(ordered, positions @ first.normal, name)
    grid = ordered[0].grid(len(frames), (positions[-1] - positions[0]) / (len(frames) - 1))
    _check_even(positions, first, name)
    return ordered, grid


def check_parallel(frames: Sequence[Frame], name: object) -> None:
    first = frames[0]
    if not all(frame.placed for frame in frames):
        raise InputError(f"{name}: some slices have no position. Export the original series.")
    distinct: list[np.ndarray] = []
    for directions in (frame.directions for frame in frames):
        if not any(np.allclose(directions, other, atol=1e-3) for other in distinct):
            distinct.append(directions)
    if len(distinct) > 1:
        raise InputError(
            f"{name}: one series holds slices in {len(distinct)} orientations, as a localiser "
            "does. Keep the files of one orientation in a folder of their own."
        )
    if any(
        frame.size != first.size or not np.allclose(frame.spacing or 0, first.spacing or 0, 1e-3)
        for frame in frames
    ):
        raise InputError(
            f"{name}: the slices differ in size or pixel spacing. "
            "Keep the files of one reconstruction in a folder of their own."
        )


def _check_one_volume(frames: Sequence[Frame], heights: np.ndarray, name: object) -> None:
    places = 1 + np.count_nonzero(np.diff(heights) > _SAME_POSITION_MM)
    echoes = {str(frame.dataset.get("EchoNumbers")) for frame in frames}
    if places < len(frames) or len(echoes) > 1:
        raise InputError(
            f"{name}: {len(frames)} images at {places} positions, so the series holds several "
            "echoes or time points, or copies of files. Keep one volume's files in a folder of "
            "their own, or convert with dcm2niix."
        )


def _check_even(positions: np.ndarray, first: Frame, name: object) -> None:
    span = positions[-1] - positions[0]
    height = span @ first.normal
    gaps = np.diff(positions @ first.normal)
    offsets = positions - np.linspace(positions[0], positions[-1], len(positions))
    pixel = min(first.spacing or (1, 1))
    drift = np.linalg.norm(span - height * first.normal)
    tilt = np.degrees(np.arctan2(drift, height))
    causes = []
    if tilt > _TILT_DEGREES and drift > pixel / 2:
        causes.append(f"a gantry tilt of {tilt:.1f}°")
    if np.abs(offsets @ first.normal).max() > _UNEVEN_SHARE_OF_GAP * gaps.mean():
        listed = ", ".join(f"{gap:g}" for gap in np.unique(gaps.round(2))[:8])
        causes.append(f"missing or unevenly spaced slices (gaps of {listed} mm)")
    elif np.abs(offsets @ first.directions.T).max() > pixel / 2:
        causes.append("slices that are shifted sideways against one another")
    if causes:
        raise InputError(
            f"{name}: the series is not an even grid: it has {' and '.join(causes)}. "
            "Export any missing slices, or resample it to an even grid with dcm2niix or 3D Slicer."
        )

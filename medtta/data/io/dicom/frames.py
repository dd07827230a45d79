"""Where the frames of DICOM files lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from medtta.data.io.dicom.index import frame_of_reference
from medtta.data.io.formats.checks import check_size
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

SAME_POSITION_MM = 0.01
_SAME_PLANE_COSINE = np.cos(np.radians(10))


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

    @cached_property
    def position(self) -> np.ndarray:
        return np.array(self.get("PlanePositionSequence", "ImagePositionPatient") or [], float)

    @cached_property
    def directions(self) -> np.ndarray:
        """Along a row, then down a column."""
        cosines = self.get("PlaneOrientationSequence", "ImageOrientationPatient")
        stated = np.array(cosines or [], float).reshape(-1, 3)
        if stated.size and 1e-4 < np.abs(stated @ stated.T - np.eye(2)).max() < 0.03:
            left, _, right = np.linalg.svd(stated, full_matrices=False)
            return left @ right  # what was rounded to a few decimals, at right angles again
        return stated

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.directions)
        return normal / np.linalg.norm(normal)

    @cached_property
    def size(self) -> tuple[int, int]:
        return int(self.dataset.Columns), int(self.dataset.Rows)

    @cached_property
    def spacing(self) -> tuple[float, float] | None:
        """Between columns, then between rows: DICOM stores the reverse."""
        spacing = self.get("PixelMeasuresSequence", "PixelSpacing")
        return (float(spacing[1]), float(spacing[0])) if spacing and min(spacing) > 0 else None

    @property
    def stated_gap(self) -> float:
        """The distance to the next slice that the header claims, or 0."""
        return self._length("SpacingBetweenSlices")

    @property
    def thickness(self) -> float:
        """Or 0, if the header gives none."""
        return self._length("SliceThickness")

    def _length(self, keyword: str) -> float:
        try:
            length = abs(float(self.get("PixelMeasuresSequence", keyword) or 0))
        except (TypeError, ValueError):
            return 0
        return length if np.isfinite(length) else 0

    def faces(self, other: "Frame") -> bool:
        """Whether the two are roughly parallel, unlike a slice and its localiser."""
        return bool(abs(self.normal @ other.normal) > _SAME_PLANE_COSINE)

    def turned_like(self, other: "Frame") -> bool:
        return bool(np.abs(self.directions - other.directions).max() <= self._rounding)

    def sized_like(self, other: "Frame") -> bool:
        ratios = np.divide(self.spacing or 1, other.spacing or 1)
        return self.size == other.size and bool(np.abs(ratios - 1).max() <= self._rounding)

    @property
    def _rounding(self) -> float:
        """Three decimals, or as few as move no pixel by half its width."""
        return min(max(0.5 / max(self.size), 1e-3), 1e-2)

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


def why_not_parallel(frames: Sequence[Frame]) -> str:
    """Why these cannot be the slices of one volume wherever they lie, or ""."""
    if not all(frame.placed for frame in frames):
        return "some slices have no position. Export the original series."
    distinct: list[Frame] = []
    for frame in frames:
        if not any(map(frame.turned_like, distinct)):
            distinct.append(frame)
    if len(distinct) > 1:
        return (
            f"one series holds slices in {len(distinct)} orientations, as a localiser "
            "does. Keep the files of one orientation in a folder of their own."
        )
    if not all(map(frames[0].sized_like, frames)):
        return (
            "the slices differ in size or pixel spacing. "
            "Keep the files of one reconstruction in a folder of their own."
        )
    return ""


def check_parallel(frames: Sequence[Frame], name: object) -> None:
    if reason := why_not_parallel(frames):
        raise InputError(f"{name}: {reason}")


def heights_of(frames: Sequence[Frame]) -> np.ndarray:
    """Where parallel frames lie along the first one's normal, in millimetres."""
    return np.array([frame.position for frame in frames]) @ frames[0].normal


def evenly_spaced(heights: np.ndarray) -> bool:
    """Whether ascending heights are even but for rounding, which may be to a tenth of a mm."""
    if len(heights) < 3:
        return True
    even, gap = np.linspace(heights[0], heights[-1], len(heights), retstep=True)
    return bool(np.abs(heights - even).max() <= np.clip(0.1, 0.1 * gap, 0.2 * gap))

"""Reading a DICOM Segmentation, placed by the positions of its frames."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from medtta.data.io.alignment import TOLERANCE_VOXELS
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.frames import Frame, check_parallel, frames_of, heights_of
from medtta.data.io.dicom.index import frame_of_reference
from medtta.data.io.dicom.pixels import decoded
from medtta.data.io.dicom.stacking import Stack, laid_on, sideways
from medtta.data.io.formats.checks import check_size
from medtta.data.io.mask import Mask
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.errors import InputError


def read_seg(path: Path, scan: Grid | None) -> Mask:
    """The segments on the slices that the file spans, which may be fewer than the scan's."""
    with discreetly(path):
        dataset = read_dataset(path)
        names = {int(one.SegmentNumber): str(one.SegmentLabel) for one in dataset.SegmentSequence}
        if scan is not None and dataset.get("NumberOfFrames") == 0:
            return Mask(np.zeros(scan.shape, np.uint8), scan, names)
        frames = list(frames_of(path, dataset))
        places, pixels, grid = _placed(frames, decoded(path, dataset)[..., 0], scan)
        check_size(path, grid.shape)
        repeated = list(grid.originals) or slice(None)
        if dataset.SegmentationType == "LABELMAP":
            labels = np.zeros(grid.shape[::-1], pixels.dtype)
            background = int(dataset.get("PixelPaddingValue") or 0)
            names.pop(background, None)
            if background:
                # A structure that is numbered 0 changes places with the background.
                pixels = np.where(pixels == 0, background, pixels * (pixels != background))
                names = {number or background: name for number, name in names.items()}
            labels[places] = pixels
            return Mask(labels[repeated].T, grid, names)
        threshold = float(dataset.get("MaximumFractionalValue") or 1) / 2
        owners = np.array(
            [
                frame.get("SegmentIdentificationSequence", "ReferencedSegmentNumber")
                for frame in frames
            ]
        )

    def structures() -> Iterator[tuple[int, np.ndarray]]:
        for number in names:
            inside = np.zeros(grid.shape[::-1], bool)
            inside[places[owners == number]] = pixels[owners == number] > threshold
            yield number, inside[repeated].T

    return Mask.of_structures(structures(), grid, names)


def _placed(
    frames: list[Frame], pixels: np.ndarray, scan: Grid | None
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Each frame's slice, its pixels, and the grid that has those slices."""
    first = frames[0]
    if scan and scan.originals and first.placed and (laid := laid_on(scan, frames, pixels)):
        return *laid, replace(scan, frame_of_reference=frame_of_reference(first.dataset))
    places, grid = _slices(frames, scan)
    return places, pixels, grid


def _slices(frames: list[Frame], scan: Grid | None) -> tuple[np.ndarray, Grid]:
    """Each frame's slice. Empty frames are usually left out, so gaps alone do not give the step."""
    first = frames[0]
    if not first.placed:
        return np.zeros(len(frames), int), Stack.of([first]).grid
    check_parallel(frames, first.path)
    if np.abs(sideways(frames)).max() > 0.5:
        raise _needs_series(first, "shifted sideways against one another")
    heights = heights_of(frames)
    lowest = frames[heights.argmin()]
    heights -= heights.min()
    gaps = np.diff(np.unique(heights.round(2)))
    scan_gap = np.abs(first.normal @ (LPS_TO_RAS @ scan.affine)[:3, :3]).max() if scan else 0
    # A stated gap is rounded more coarsely than the scan's, and the error grows along the stack.
    stated = scan_gap if np.isclose(first.stated_gap, scan_gap, rtol=0.01) else first.stated_gap
    of_series = scan and scan.frame_of_reference
    for gap in filter(None, (stated, scan_gap, gaps.min() if gaps.size else first.thickness or 1)):
        places = np.rint(heights / gap).astype(int)
        if np.abs(heights / gap - places).max() <= TOLERANCE_VOXELS:
            if not (first.stated_gap or of_series) and _leave_holes(frames, places, gap):
                break
            return places, lowest.grid(int(places.max()) + 1, first.normal * gap)
    raise _needs_series(first, "unevenly spaced, or thicker than the scan's slices")


def _leave_holes(frames: list[Frame], places: np.ndarray, gap: float) -> bool:
    """Whether a frame is so thick that it also covers two slices that would stay empty."""
    held = set(places.tolist())
    return any(
        frame.thickness > 1.5 * gap and held.isdisjoint((place - 1, place + 1))
        for frame, place in zip(frames, places.tolist(), strict=True)
    )


def _needs_series(frame: Frame, fault: str) -> InputError:
    return InputError(
        f"{frame.path}: its frames are {fault}, so only the series on which it was drawn can "
        "place them. Give it as that series' label or, in `evaluate`, name the series with --scans."
    )

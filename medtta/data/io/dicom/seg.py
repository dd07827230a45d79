"""Reading a DICOM Segmentation, placed by the positions of its frames."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from medtta.data.io.alignment import TOLERANCE_VOXELS
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.frames import Frame, check_parallel, frames_of, stacked
from medtta.data.io.dicom.series import decoded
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
        places, grid = _slices(frames, scan)
        check_size(path, grid.shape)
        pixels = decoded(path, dataset)[..., 0]
        if dataset.SegmentationType == "LABELMAP":
            labels = np.zeros(grid.shape[::-1], pixels.dtype)
            background = int(dataset.get("PixelPaddingValue") or 0)
            names.pop(background, None)
            if background:
                # A structure that is numbered 0 changes places with the background.
                pixels = np.where(pixels == 0, background, pixels * (pixels != background))
                names = {number or background: name for number, name in names.items()}
            labels[places] = pixels
            return Mask(labels.T, grid, names)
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
            yield number, inside.T

    return Mask.of_structures(structures(), grid, names)


def _slices(frames: list[Frame], scan: Grid | None) -> tuple[np.ndarray, Grid]:
    """Each frame's slice. Empty frames are usually left out, so gaps alone do not give the step."""
    first = frames[0]
    if not first.placed:
        return np.zeros(len(frames), int), stacked([first], first.path)[1]
    check_parallel(frames, first.path)
    heights = np.array([frame.position for frame in frames]) @ first.normal
    lowest = frames[heights.argmin()]
    heights -= heights.min()
    gaps = np.diff(np.unique(heights.round(2)))
    scan_gap = np.abs(first.normal @ (LPS_TO_RAS @ scan.affine)[:3, :3]).max() if scan else 0
    # A stated gap is rounded more coarsely than the scan's, and the error grows along the stack.
    stated = scan_gap if np.isclose(first.stated_gap, scan_gap, rtol=0.01) else first.stated_gap
    for gap in filter(None, (stated, scan_gap, gaps.min() if gaps.size else 1.0)):
        places = np.rint(heights / gap).astype(int)
        if np.abs(heights / gap - places).max() <= TOLERANCE_VOXELS:
            return places, lowest.grid(int(places.max()) + 1, first.normal * gap)
    raise InputError(
        f"{first.path}: its frames are unevenly spaced. Export it again on the scan's own slices."
    )

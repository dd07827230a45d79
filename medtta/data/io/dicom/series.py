"""Reading a DICOM series as a volume."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.frames import Frame, frames_of, stacked
from medtta.data.io.formats.checks import check_size
from medtta.data.io.sources import Series
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset


def read_series(series: Series) -> Volume:
    """Rescaled float32 values, brighter where a viewer shows them brighter."""
    frames, grid = series_frames(series)
    places = defaultdict(list)
    for place, frame in enumerate(frames):
        places[frame.path].append(place)
    slices = np.zeros(0, np.float32)
    for path, own in places.items():
        with discreetly(path):
            pixels = decoded(path, read_dataset(path))
            if not slices.size:
                slices = np.empty((len(frames), *pixels.shape[1:]), np.float32)
            for place in own:
                slices[place] = _as_displayed(pixels[frames[place].index], frames[place])
    return Volume(slices.T, grid, Path(str(series)), pictures=not grid.oriented)


def series_frames(series: Series) -> tuple[list[Frame], Grid]:
    """The headers in slice order, and their grid."""
    frames: list[Frame] = []
    for path in series.files:
        with discreetly(path):
            dataset = read_dataset(path, pixels=False)
            _check_is_scan(path, dataset)
            frames += frames_of(path, dataset)
    with discreetly(Path(str(series))):
        check_size(Path(str(series)), (*frames[0].size, len(frames)))
        return stacked(frames, series)


def decoded(path: Path, dataset: "Dataset") -> np.ndarray:
    """Stored values as (frames, rows, columns, channels)."""
    from pydicom.pixels import apply_color_lut, get_decoder, pixel_array

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        available = get_decoder(syntax).is_available
    except NotImplementedError:
        available = False
    if not available:
        raise InputError(
            f"{path}: no decoder is installed for its compression, {syntax.name}. "
            'Run pip install "medtta[dicom]", or export the series uncompressed.'
        )
    pixels = pixel_array(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
    return pixels.reshape(
        int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns, -1
    )


def _check_is_scan(path: Path, dataset: "Dataset") -> None:
    if dataset.get("Modality") in ("SEG", "RTSTRUCT"):
        raise InputError(f"{path}: is a segmentation, not a scan. Give it under `labels`.")
    if "MOSAIC" in (dataset.get("ImageType") or ()):
        raise InputError(
            f"{path}: is a Siemens mosaic, with a volume's slices tiled in one image. "
            "Convert the series with dcm2niix."
        )


def _as_displayed(stored: np.ndarray, frame: Frame) -> np.ndarray:
    values = _rescaled(stored, frame)
    if frame.dataset.PhotometricInterpretation != "MONOCHROME1":
        return values
    levels = 2 ** int(frame.dataset.BitsStored)
    lowest = -levels // 2 if frame.dataset.PixelRepresentation else 0
    return _rescaled(np.array([lowest, lowest + levels - 1]), frame).sum() - values


def _rescaled(stored: np.ndarray, frame: Frame) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    if frame.dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, frame.dataset).astype(float)
    slope = frame.get("PixelValueTransformationSequence", "RescaleSlope")
    intercept = frame.get("PixelValueTransformationSequence", "RescaleIntercept")
    return stored * float(slope or 1) + float(intercept or 0)

"""Reading a DICOM series as a volume."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.colours import PALETTE, as_rgb, from_palette
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.frames import Frame, frames_of, stacked
from medtta.data.io.dicom.index import is_other_kind
from medtta.data.io.dicom.pet import activities
from medtta.data.io.formats.checks import check_size, parsing
from medtta.data.io.formats.jpeg import decode_jpeg, jpeg_header
from medtta.data.io.sources import Series
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset


def read_series(series: Series, *, indices: bool = False) -> Volume:
    """Rescaled float32 values, brighter where a viewer shows them brighter.

    With `indices`, a palette image gives its indices instead of colours.
    """
    frames, grid = series_frames(series)
    places = defaultdict(list)
    for place, frame in enumerate(frames):
        places[frame.path].append(place)
    slices = np.zeros(0, np.float32)
    for path, own in places.items():
        with discreetly(path):
            dataset = read_dataset(path)
            pixels = decoded(path, dataset)
            palette = dataset.PhotometricInterpretation == PALETTE
            if palette and not indices:
                pixels = from_palette(pixels, dataset)
            if not slices.size:
                slices = np.empty((len(frames), *pixels.shape[1:]), np.float32)
            if pixels.shape[-1] != slices.shape[-1]:
                raise InputError(
                    f"{series}: holds both grey and colour images. Keep the files of one kind "
                    "in a folder of their own."
                )
            is_grey = pixels.shape[-1] == 1 and not palette
            for place in own:
                stored = pixels[frames[place].index]
                slices[place] = _as_displayed(stored, frames[place]) if is_grey else stored
    path, colour = Path(str(series)), slices.shape[-1] == 3
    with discreetly(path):
        pet = () if colour else activities([frame.dataset for frame in frames])
    return Volume(slices.T, grid, path, pictures=not grid.oriented, colour=colour, activities=pet)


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
    """Stored values, palette indices or RGB, as (frames, rows, columns, channels)."""
    from pydicom.uid import JPEGBaseline8Bit, JPEGExtended12Bit

    syntax = dataset.file_meta.TransferSyntaxUID
    count = int(dataset.get("NumberOfFrames") or 1)
    with parsing(path, f"DICOM in {syntax.name}" if syntax.is_transfer_syntax else "DICOM"):
        if syntax in (JPEGBaseline8Bit, JPEGExtended12Bit) and dataset.BitsStored > 8:
            pixels = _deep_jpeg_frames(path, dataset, count)
        else:
            pixels = _pydicom_frames(path, dataset)
        return pixels.reshape(count, dataset.Rows, dataset.Columns, -1)


def _pydicom_frames(path: Path, dataset: "Dataset") -> np.ndarray:
    from pydicom.pixels import get_decoder

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        decoder = None
    if decoder is None or not decoder.is_available:
        raise InputError(
            f"{path}: no decoder is installed for its compression, {syntax.name}. "
            'Export the series uncompressed; pip install "medtta[dicom]" adds the usual decoders.'
        )
    pixels, found = decoder.as_array(dataset, raw=True)
    if found["samples_per_pixel"] == 1:
        return pixels
    return as_rgb(pixels, str(found["photometric_interpretation"]), dataset.BitsStored, path)


def _deep_jpeg_frames(path: Path, dataset: "Dataset", count: int) -> np.ndarray:
    from pydicom.encaps import generate_frames

    colours = {"RGB": "RGB", "YBR": "YCbCr"}.get(dataset.PhotometricInterpretation[:3])
    frames = []
    for stream in generate_frames(dataset.PixelData, number_of_frames=count):
        check_size(path, (count, *jpeg_header(stream)[1:]))
        frames.append(decode_jpeg(stream, colours))
    pixels = np.stack(frames).astype(np.uint16)
    if not dataset.PixelRepresentation:
        return pixels
    unused = 16 - dataset.BitsStored
    return (pixels << unused).view(np.int16) >> unused


def _check_is_scan(path: Path, dataset: "Dataset") -> None:
    if dataset.get("Modality") in ("SEG", "RTSTRUCT"):
        raise InputError(f"{path}: is a segmentation, not a scan. Give it under `labels`.")
    if "Rows" not in dataset and is_other_kind(dataset):
        raise InputError(
            f"{path}: is DICOM without an image, such as a report or a plan. Give a scan's files."
        )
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

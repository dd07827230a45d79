"""Decoding the pixels of a DICOM file."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.colours import as_rgb
from medtta.data.io.dicom.frames import Frame
from medtta.data.io.formats.checks import check_size, parsing
from medtta.data.io.formats.jpeg import decode_jpeg, jpeg_header
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset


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


def as_displayed(stored: np.ndarray, frame: Frame) -> np.ndarray:
    """Rescaled grey values, brighter where a viewer shows them brighter."""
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

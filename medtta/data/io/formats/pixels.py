"""From a picture's stored samples to what they show. Arrays end in (rows, columns, channels)."""

from typing import NamedTuple

import numpy as np

ORIENTATION_TAG = 274

_YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)


class StoredPixels(NamedTuple):
    pages: np.ndarray
    """(pages, rows, columns, channels)."""
    colour: bool = False
    """Whether the channels are red, green and blue."""


def without_alpha(pixels: np.ndarray, indices: bool = False) -> StoredPixels:
    """One page of grey or RGB, with or without transparency."""
    pixels = np.atleast_3d(pixels)
    if indices and pixels.shape[-1] in (2, 4) and drawn_in_alpha(pixels):
        return StoredPixels(pixels[None, ..., -1:])
    colour = pixels.shape[-1] > 2
    return StoredPixels(pixels[None, ..., : 3 if colour else 1], colour)


def drawn_in_alpha(pixels: np.ndarray) -> bool:
    """Whether only the last channel varies, as in a label from a painting program's layer."""
    varies = np.ptp(pixels, axis=tuple(range(pixels.ndim - 1))) > 0
    return bool(varies[-1] and not varies[:-1].any())


def is_grey(colours: np.ndarray) -> bool:
    return bool((colours == colours[..., :1]).all())


def eight_bit_palette(palette: np.ndarray) -> np.ndarray:
    """TIFF and DICOM widen a palette's colours to 16 bits, though some writers forget to."""
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)


def rgb_from_ycbcr(pixels: np.ndarray, bits: int) -> np.ndarray:
    """Full-range ITU-R BT.601, as JPEG, TIFF and DICOM share it."""
    centred = pixels - np.array([0, 1, 1], np.float32) * 2 ** (bits - 1)
    return np.rint(centred @ _YCBCR_TO_RGB.T).clip(0, 2**bits - 1).astype(pixels.dtype)


def upright(pages: np.ndarray, orientation: int) -> np.ndarray:
    """Turn as the orientation tag of TIFF and EXIF says."""
    if orientation in (5, 6, 7, 8):
        pages = pages.swapaxes(1, 2)
    flipped = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}
    return np.flip(pages, flipped.get(orientation, ()))

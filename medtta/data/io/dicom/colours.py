"""The colours of a DICOM image, at any bit depth."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.formats.pixels import eight_bit_palette, rgb_from_ycbcr
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

PALETTE = "PALETTE COLOR"


def as_rgb(pixels: np.ndarray, stored_as: str, bits: int, path: Path) -> np.ndarray:
    """pydicom's own conversion takes only 8 bits, and passes over the spaces it does not know."""
    if stored_as in ("YBR_FULL", "YBR_FULL_422"):
        return rgb_from_ycbcr(pixels, bits)
    if stored_as in ("RGB", "YBR_ICT", "YBR_RCT"):  # JPEG 2000 decoders undo the last two
        return pixels
    raise InputError(
        f"{path}: medtta reads colours that are stored as RGB, YBR_FULL or a palette, and these "
        "are not. Export the series as RGB."
    )


def from_palette(indices: np.ndarray, dataset: "Dataset") -> np.ndarray:
    """(..., 1) indices as (..., 3) colours of 8 bits, as an export to RGB has them."""
    from pydicom.pixels import apply_color_lut

    count, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    count = count or 2**16
    tables = [dataset.get(f"{hue}PaletteColorLookupTableData") for hue in ("Red", "Green", "Blue")]
    if all(tables):
        # apply_color_lut wraps indices above 255 in an 8-bit palette, and ignores byte order.
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        entry = f"{order}u{len(tables[0]) // count}"
        palette = np.stack([np.frombuffer(table, entry, count) for table in tables], axis=1)
    else:
        palette = apply_color_lut(np.arange(first, first + count), dataset)[:, :3]
    places = indices[..., 0].astype(np.int32) - first
    return eight_bit_palette(palette).take(places, axis=0, mode="clip")

"""Pictures: single images, pages and numbered slices.

Pillow cuts colour to 8 bits and stretches grey levels, so other libraries read what it would alter.
"""

from collections.abc import Sequence
from pathlib import Path

import imagecodecs
import numpy as np
from netpbmfile import NetpbmFile
from PIL import Image, UnidentifiedImageError

from medtta.data.io.formats.checks import check_size, parsing
from medtta.data.io.formats.jpeg import decode_jpeg, jpeg_header
from medtta.data.io.formats.pixels import (
    ORIENTATION_TAG,
    StoredPixels,
    is_grey,
    upright,
    without_alpha,
)
from medtta.data.io.formats.suffixes import TIFF, split_number, suffix_of
from medtta.data.io.formats.tiff import read_tiff
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NETPBM_STARTS = (b"P2", b"P3", b"P5", b"P6")
_JPEG_START = b"\xff\xd8"
_PNG_BITS_OFFSET = 24


def read_picture(path: Path, *, indices: bool = False) -> Volume:
    """Read one file. With `indices`, it gives the stored numbers, not the shades they show as."""
    with parsing(path, "a picture"):
        pages, colour = _pixels(path, indices)
    channels = pages.astype(pages.dtype.newbyteorder("="), copy=False).T
    suffix = suffix_of(path) if suffix_of(path) in TIFF else ".png"
    grid = Grid.of_pictures(channels.shape[1:])
    return Volume(channels, grid, path, suffix, pictures=True, colour=colour)


def read_slices(files: Sequence[Path], *, indices: bool = False) -> Volume:
    """Stack numbered pictures in numeric order."""
    files = _in_numeric_order(files)
    volume = read_picture(files[0], indices=indices)
    first = volume.array
    check_size(files[0].parent, (*first.shape, len(files)))
    slices = [first]
    for file in files[1:]:
        slices.append(read_picture(file, indices=indices).array)
        if slices[-1].shape != first.shape:
            raise InputError(
                f"{file}: its channels, width, height and pages are {slices[-1].shape}, but those "
                f"of {files[0].name} are {first.shape}, so they are not slices of one volume. "
                "If each is a case, set `numbered: cases` for the site."
            )
    channels = np.concatenate([one.T for one in slices]).T
    grid = Grid.of_pictures(channels.shape[1:])
    return Volume(channels, grid, files[0].parent, pictures=True, colour=volume.colour)


def write_picture(channels: np.ndarray, path: Path) -> None:
    first, *rest = (Image.fromarray(page) for page in channels[0].T)
    if len(channels) > 1 or (rest and suffix_of(path) not in TIFF):
        raise InputError(
            f"{path.name}: this format cannot hold {len(channels)} channels of {len(rest) + 1} "
            "slices. Use .nii.gz."
        )
    first.save(path, save_all=bool(rest), append_images=rest)


def _pixels(path: Path, indices: bool) -> StoredPixels:
    """By the file's content, since pictures are often saved under another format's suffix."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(_TIFF_STARTS):
        return read_tiff(path, indices)
    if start.startswith(_NETPBM_STARTS):
        with NetpbmFile(path) as netpbm:
            check_size(path, netpbm.shape)
            _check_still(path, netpbm.frames)
            return without_alpha(netpbm.asarray())
    try:
        image = Image.open(path)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path}: {error} If the header is damaged, export the image again; otherwise crop it."
        ) from None
    except UnidentifiedImageError:
        if not start.startswith(_JPEG_START):
            raise
        stream = path.read_bytes()
        check_size(path, jpeg_header(stream)[1:])
        return without_alpha(decode_jpeg(stream))
    with image:
        if image.format != "MPO":  # a camera's JPEG, followed by its previews
            _check_still(path, getattr(image, "n_frames", 1))
        if image.format == "PNG":
            pages, colour = _png_pixels(image, path, start[_PNG_BITS_OFFSET], indices)
        else:
            pages, colour = _pillow_pixels(image, indices)
        return StoredPixels(upright(pages, image.getexif().get(ORIENTATION_TAG, 1)), colour)


def _check_still(path: Path, frames: int) -> None:
    if frames > 1:
        raise InputError(
            f"{path}: is an animation of {frames} frames. Save one of them or, if they are "
            "slices, save them as the pages of a TIFF or as numbered pictures."
        )


def _png_pixels(image: Image.Image, path: Path, bits: int, indices: bool) -> StoredPixels:
    if bits == 16:
        image.load()  # unlike libpng here, Pillow notices a truncated file
        return without_alpha(imagecodecs.png_decode(path.read_bytes()), indices)
    pixels = _pillow_pixels(image, indices)
    if indices and image.mode == "L" and bits < 8:
        return StoredPixels(pixels.pages // (255 // (2**bits - 1)))
    return pixels


def _pillow_pixels(image: Image.Image, indices: bool) -> StoredPixels:
    if image.mode in ("P", "PA") and (image.format == "GIF" or not indices):
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        # Writers reorder a GIF's palette, so its indices count only if 0 can be the background.
        reordered = indices and np.asarray(image)[~colours.any(axis=-1)].any()
        if is_grey(colours):
            return without_alpha(colours[..., 0])
        if reordered or not indices:
            return without_alpha(colours)
    if image.mode in ("1", "CMYK", "YCbCr"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return without_alpha(np.asarray(image), indices)


def _in_numeric_order(files: Sequence[Path]) -> list[Path]:
    numbered = sorted((parts[1], file) for file in files if (parts := split_number(file)))
    steps = np.diff([number for number, _ in numbered])
    uneven = np.flatnonzero((steps == 0) | (steps != steps.min())) if steps.size else steps
    if uneven.size:
        (_, before), (_, after) = numbered[uneven[0] : uneven[0] + 2]
        raise InputError(
            f"{after.parent}: {after.name} follows {before.name}, so a slice is missing or "
            "repeated. Restore the sequence or, if each file is a case, set `numbered: cases`."
        )
    return [file for _, file in numbered]

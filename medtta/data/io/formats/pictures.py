"""PNG, JPEG, TIFF and BMP, through Pillow: single images, pages and numbered slices."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from medtta.data.io.formats.checks import check_size, parsing
from medtta.data.io.formats.suffixes import TIFF, split_number, suffix_of
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError


def read_picture(path: Path, *, indices: bool = False) -> Volume:
    """Read one file. With `indices`, a palette image gives its indices instead of colours."""
    suffix = suffix_of(path)
    with parsing(path, "a picture"), _opened(path) as file:
        count = getattr(file, "n_frames", 1) if suffix in TIFF else 1
        check_size(path, (*file.size, count, len(file.getbands())))
        pages = ImageSequence.Iterator(file) if suffix in TIFF else [file]
        channels = np.stack([_pixels(page, indices) for page in pages]).T
    grid = Grid.of_pictures(channels.shape[1:])
    return Volume(channels, grid, path, suffix if suffix in TIFF else ".png", pictures=True)


def read_slices(files: Sequence[Path], *, indices: bool = False) -> Volume:
    """Stack numbered pictures in numeric order."""
    files = _in_numeric_order(files)
    first = read_picture(files[0], indices=indices).array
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
    return Volume(channels, Grid.of_pictures(channels.shape[1:]), files[0].parent, pictures=True)


def write_picture(channels: np.ndarray, path: Path) -> None:
    first, *rest = (Image.fromarray(page) for page in channels[0].T)
    if len(channels) > 1 or (rest and suffix_of(path) not in TIFF):
        raise InputError(
            f"{path.name}: this format cannot hold {len(channels)} channels of {len(rest) + 1} "
            "slices. Use .nii.gz."
        )
    first.save(path, save_all=bool(rest), append_images=rest)


def _opened(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path}: {error} If the header is damaged, export the image again; otherwise crop it."
        ) from None


def _pixels(page: Image.Image, indices: bool) -> np.ndarray:
    """(height, width, channels) as a viewer shows them, without transparency."""
    page = ImageOps.exif_transpose(page)
    if page.mode in ("P", "PA") and not indices:
        colours = np.asarray(page.convert("RGBA"))[..., :3]
        return colours[..., :1] if (colours == colours[..., :1]).all() else colours
    if page.mode in ("1", "CMYK", "YCbCr"):
        page = page.convert("L" if page.mode == "1" else "RGB")
    pixels = np.atleast_3d(np.asarray(page))
    pixels = pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., :1]
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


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

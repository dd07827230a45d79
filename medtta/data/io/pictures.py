"""Pictures: single images, the pages of a TIFF, and numbered slices.

Pillow cuts colour to 8 bits and stretches grey levels, so other libraries read what it would alter.
TIFF goes through tifffile, which knows what ImageJ, OME and microscopes mean by their pages.
"""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from netpbmfile import NetpbmFile
from PIL import Image, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from medtta.data.io.files import TIFF, check_size, damaged, parsing, split_number, suffix_of
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError

ORIENTATION_TAG = 274

_YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NETPBM_STARTS = (b"P2", b"P3", b"P5", b"P6")
_JPEG_START = b"\xff\xd8"
_PNG_BITS_OFFSET = 24

_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"

# tifffile's letters for channels, wavelengths and lifetimes. `S` is a pixel's own samples.
_CHANNEL_AXES = "CEH"
_DESCRIPTION_TAG = 270
_STATED_CHANNELS = re.compile(r'(?:^channels=|\bSizeC=")(\d+)', re.MULTILINE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_JPEG_IN_TIFF = (COMPRESSION.JPEG, COMPRESSION.OJPEG)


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


class _Pixels(NamedTuple):
    pages: np.ndarray
    """(pages, rows, columns, channels)."""
    colour: bool = False
    """Whether the channels are red, green and blue."""


def _pixels(path: Path, indices: bool) -> _Pixels:
    """By the file's content, since pictures are often saved under another format's suffix."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(_TIFF_STARTS):
        return _read_tiff(path, indices)
    if start.startswith(_NETPBM_STARTS):
        with NetpbmFile(path) as netpbm:
            check_size(path, netpbm.shape)
            _check_still(path, netpbm.frames)
            return _without_alpha(netpbm.asarray())
    try:
        image = Image.open(path)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path}: {error} If the header is damaged, export the image again; otherwise crop it."
        ) from None
    except UnidentifiedImageError:
        if not start.startswith(_JPEG_START):
            raise
        return _without_alpha(decode_jpeg(path.read_bytes(), path))
    with image:
        if image.format != "MPO":  # a camera's JPEG, followed by its previews
            _check_still(path, getattr(image, "n_frames", 1))
        if image.format == "PNG":
            pages, colour = _png_pixels(image, path, start[_PNG_BITS_OFFSET], indices)
        else:
            pages, colour = _pillow_pixels(image, indices)
        return _Pixels(_upright(pages, image.getexif().get(ORIENTATION_TAG, 1)), colour)


def _check_still(path: Path, frames: int) -> None:
    if frames > 1:
        raise InputError(
            f"{path}: is an animation of {frames} frames. Save one of them or, if they are "
            "slices, save them as the pages of a TIFF or as numbered pictures."
        )


def _png_pixels(image: Image.Image, path: Path, bits: int, indices: bool) -> _Pixels:
    if bits == 16:
        image.load()  # unlike libpng here, Pillow notices a truncated file
        return _without_alpha(imagecodecs.png_decode(path.read_bytes()), indices)
    pixels = _pillow_pixels(image, indices)
    if indices and image.mode == "L" and bits < 8:
        return _Pixels(pixels.pages // (255 // (2**bits - 1)))
    return pixels


def _pillow_pixels(image: Image.Image, indices: bool) -> _Pixels:
    if image.mode in ("P", "PA") and (image.format == "GIF" or not indices):
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        # Writers reorder a GIF's palette, so its indices count only if 0 can be the background.
        reordered = indices and np.asarray(image)[~colours.any(axis=-1)].any()
        if _is_grey(colours):
            return _without_alpha(colours[..., 0])
        if reordered or not indices:
            return _without_alpha(colours)
    if image.mode in ("1", "CMYK", "YCbCr"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return _without_alpha(np.asarray(image), indices)


def decode_jpeg(
    stream: bytes, path: Path, colours: str | None = None, count: int = 1
) -> np.ndarray:
    """One of `count` frames with over 8 bits a sample, which Pillow and pydicom do not decode.

    `colours` names the stored colour space, where a container knows it.
    """
    place = 2
    while stream[place + 1] not in _FRAME_MARKERS:
        is_fill = stream[place + 1] == 0xFF
        place += 1 if is_fill else 2 + int.from_bytes(stream[place + 2 : place + 4])
    rows, columns, channels = struct.unpack_from(">HHB", stream, place + 5)
    check_size(path, (count, rows, columns, channels))
    if stream.rfind(_END_OF_IMAGE) < stream.rfind(_START_OF_SCAN):
        raise EOFError("libjpeg would fill in the missing part with grey")
    return imagecodecs.jpeg8_decode(stream, colorspace=colours)


def _without_alpha(pixels: np.ndarray, indices: bool = False) -> _Pixels:
    """One page of grey or RGB, with or without transparency."""
    pixels = np.atleast_3d(pixels)
    if indices and pixels.shape[-1] in (2, 4) and _drawn_in_alpha(pixels):
        return _Pixels(pixels[None, ..., -1:])
    colour = pixels.shape[-1] > 2
    return _Pixels(pixels[None, ..., : 3 if colour else 1], colour)


def _drawn_in_alpha(pixels: np.ndarray) -> bool:
    """Whether only the last channel varies, as in a label from a painting program's layer."""
    varies = np.ptp(pixels, axis=tuple(range(pixels.ndim - 1))) > 0
    return bool(varies[-1] and not varies[:-1].any())


def _is_grey(colours: np.ndarray) -> bool:
    return bool((colours == colours[..., :1]).all())


def eight_bit_palette(palette: np.ndarray) -> np.ndarray:
    """TIFF and DICOM widen a palette's colours to 16 bits, though some writers forget to."""
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)


def rgb_from_ycbcr(pixels: np.ndarray, bits: int) -> np.ndarray:
    """Full-range ITU-R BT.601, as JPEG, TIFF and DICOM share it."""
    centred = pixels - np.array([0, 1, 1], np.float32) * 2 ** (bits - 1)
    return np.rint(centred @ _YCBCR_TO_RGB.T).clip(0, 2**bits - 1).astype(pixels.dtype)


def _upright(pages: np.ndarray, orientation: int) -> np.ndarray:
    """Turn as the orientation tag of TIFF and EXIF says."""
    if orientation in (5, 6, 7, 8):
        pages = pages.swapaxes(1, 2)
    flipped = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}
    return np.flip(pages, flipped.get(orientation, ()))


def _read_tiff(path: Path, indices: bool) -> _Pixels:
    """The full-size image, without thumbnails, lower pyramid levels and transparency."""
    # Other files would escape the digest by which a run notices a changed scan.
    with TiffFile(path, _multifile=False) as file:
        _check_whole_tiff(file, path)
        series = _described_series(file, path)
        if series is not None:
            check_size(path, series.shape)
            parts = [
                _tiff_pixels(series.asarray(), series.axes.upper(), series.keyframe, path, indices)
            ]
        else:
            pages = _full_pages(file, path)
            _check_no_channels(file, pages, path)
            check_size(path, (len(pages), *pages[0].shape))
            parts = [_tiff_pixels(page.asarray(), page.axes, page, path, indices) for page in pages]
        first = file.pages.first
    if len({part.pages.shape[1:] for part in parts}) > 1:
        raise InputError(f"{path}: its pages differ in their channels. Save each kind on its own.")
    pixels = np.concatenate([part.pages for part in parts])
    if first.photometric == PHOTOMETRIC.PALETTE and parts[0].colour and _is_grey(pixels):
        return _Pixels(pixels[..., :1])
    return _Pixels(pixels, parts[0].colour)


def _check_whole_tiff(file: TiffFile, path: Path) -> None:
    """tifffile passes over a page or a description that lies beyond the end of the file."""
    handle, layout, first = file.filehandle, file.tiff, file.pages.first
    handle.seek(first.offset)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    tags = struct.iter_unpack(
        f"{file.byteorder}H{layout.tagsize - 2}x", handle.read(count * layout.tagsize)
    )
    lost = (_DESCRIPTION_TAG,) in tags and _DESCRIPTION_TAG not in first.tags
    handle.seek(file.pages.next_page_offset or 0)
    (next_page,) = struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))
    if lost or max(next_page, _end(file.pages[-1])) > handle.size:
        raise damaged(path, "TIFF")


def _end(page: Any) -> int:
    return max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))


def _described_series(file: TiffFile, path: Path) -> Any:
    """The image that the file's metadata describes, or None if it is only a row of pages."""
    present = [one for one in file.series if any(page is not None for page in one)]
    largest = max(_area(one.keyframe) for one in present)
    series, *others = [one for one in present if _area(one.keyframe) == largest]
    if series.kind in ("generic", "uniform"):
        # ImageJ runs a large stack on behind its first page; a page that was split off ends there.
        runs_on = file.pages.first.offset < _end(file.pages.first) < file.filehandle.size
        if runs_on and len(file.pages) < (file.imagej_metadata or {}).get("images", 0):
            raise damaged(path, "an ImageJ stack")
        return None
    if series.kind == "imagej" and len(file.pages) * series.keyframe.size > series.size:
        return None  # another program has added pages
    if series.kind == "shaped" and others and all(len(one) == 1 for one in (series, *others)):
        return None  # tifffile calls each page that was appended a series
    if others:
        raise InputError(f"{path}: holds {len(others) + 1} images. Save each as a file of its own.")
    if any(page is None for page in series):
        if len(file.pages) == 1:
            return None  # one slice of a stack that has a file for each
        raise InputError(
            f"{path}: lacks some of the planes that its metadata lists. If they are in other "
            "files, save the image as one file; otherwise copy it again."
        )
    return series


def _full_pages(file: TiffFile, path: Path) -> list[Any]:
    pages = [page.aspage() for page in file.pages]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    largest = max(pages, key=_area)
    size = np.array([largest.imagelength, largest.imagewidth])
    sizes = np.array([(page.imagelength, page.imagewidth) for page in pages])
    full = np.flatnonzero((sizes == size).all(axis=1))
    # Not every writer marks its thumbnails, but they are small, and lie before or after the rest.
    if (np.diff(full) > 1).any() or (np.delete(sizes, full, axis=0) > (size + 1) // 2).any():
        raise InputError(
            f"{path}: its pages differ in size, so they are not slices of one volume. "
            "Save each image as a file of its own."
        )
    return [pages[index] for index in full]


def _check_no_channels(file: TiffFile, pages: list[Any], path: Path) -> None:
    described = file.pages.first.description if file.is_ome or file.is_imagej else ""
    stated = max(map(int, _STATED_CHANNELS.findall(described)), default=1)
    if len(pages) > 1 and stated > pages[0].samplesperpixel:
        raise InputError(
            f"{path}: its metadata lists {stated} channels, but not which of its {len(pages)} "
            "pages holds which. Save it again as an ImageJ hyperstack or an OME-TIFF."
        )


def _area(page: Any) -> int:
    return page.imagelength * page.imagewidth


def _tiff_pixels(array: np.ndarray, axes: str, page: Any, path: Path, indices: bool) -> _Pixels:
    planes = _tiff_planes(array, axes, path)
    if planes.shape[3] > 1 and page.photometric == PHOTOMETRIC.PALETTE:
        indices = True  # ImageJ's palette only tints its channels on the screen
    samples, colour = _tiff_samples(planes, page, path, indices)
    pages = samples.reshape(*samples.shape[:3], -1)
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    return _Pixels(_upright(pages, orientation), colour and planes.shape[3] == 1)


def _tiff_planes(array: np.ndarray, axes: str, path: Path) -> np.ndarray:
    """As (slices, rows, columns, channels, samples). A lone axis of time counts as slices."""
    letters = ("YX", _CHANNEL_AXES, "S")
    groups = [[axes.index(letter) for letter in group if letter in axes] for group in letters]
    rest = [axis for axis in range(len(axes)) if axes[axis] not in "".join(letters)]
    if sum(array.shape[axis] > 1 for axis in rest) > 1 or len(groups[0]) < 2:
        raise InputError(
            f"{path}: its axes are {axes} ({'×'.join(map(str, array.shape))}), so it holds "
            "several time points, or does not say which pages are channels. Save one volume as "
            "an ImageJ hyperstack or an OME-TIFF, with the axes ZCYX."
        )
    (rows, columns), channels, samples = groups
    order = [rest, [rows], [columns], channels, samples]
    shape = [math.prod(array.shape[axis] for axis in group) for group in order]
    return array.transpose([axis for group in order for axis in group]).reshape(shape)


def _tiff_samples(
    samples: np.ndarray, page: Any, path: Path, indices: bool
) -> tuple[np.ndarray, bool]:
    """The samples as values or colours, and whether they are colours."""
    kind, bits = page.photometric, page.bitspersample
    if (
        indices
        and page.extrasamples
        and page.extrasamples[-1] in _ALPHA
        and _drawn_in_alpha(samples)
    ):
        return samples[..., -1:], False
    samples = _opaque(samples, page)
    if kind in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return _tiff_grey(samples, page, indices), False
    if kind == PHOTOMETRIC.PALETTE:
        if indices:
            return samples.astype(np.min_scalar_type(2**bits - 1), copy=False), False
        return eight_bit_palette(page.colormap.T).take(samples[..., 0], axis=0), True
    if kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and page.compression in _JPEG_IN_TIFF):
        return samples, samples.shape[-1] == 3
    if kind == PHOTOMETRIC.YCBCR:
        return rgb_from_ycbcr(samples, bits), True
    if kind == PHOTOMETRIC.SEPARATED and samples.shape[-1] == 4 and samples.dtype.kind == "u":
        light = 1 - samples / np.float32(2**bits - 1)
        return np.rint(light[..., :3] * light[..., 3:] * (2**bits - 1)).astype(samples.dtype), True
    raise InputError(
        f"{path}: medtta does not read its colour space, {getattr(kind, 'name', kind)}. "
        "Save it as grey or RGB."
    )


def _opaque(samples: np.ndarray, page: Any) -> np.ndarray:
    """Without alpha, and without the constant that pads RGB to four samples."""
    extra = enumerate(page.extrasamples, samples.shape[-1] - len(page.extrasamples))
    dropped = [index for index, meaning in extra if meaning in _ALPHA]
    four = page.photometric == PHOTOMETRIC.RGB and samples.shape[-1] == 4
    if four and (not page.extrasamples or samples[..., 3].min() == samples[..., 3].max()):
        dropped = [3]
    return np.delete(samples, dropped, axis=-1) if dropped else samples


def _tiff_grey(samples: np.ndarray, page: Any, indices: bool) -> np.ndarray:
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    if page.bitspersample == 1:
        # tifffile stores every boolean array so, and still means True by a set bit.
        inverted = inverted and not page.parent.is_shaped
        return (samples.astype(bool) != inverted) * np.uint8(255)
    if indices or samples.dtype.kind != "u":
        return samples
    highest = 2**page.bitspersample - 1
    samples = highest - samples if inverted else samples
    return samples * np.uint8(255 // highest) if page.bitspersample in (2, 4) else samples

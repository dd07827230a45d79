"""TIFF, through tifffile, which knows what ImageJ, OME and microscopes mean by their pages."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from medtta.data.io.formats.checks import check_size, damaged
from medtta.data.io.formats.pixels import (
    ORIENTATION_TAG,
    StoredPixels,
    drawn_in_alpha,
    eight_bit_palette,
    is_grey,
    rgb_from_ycbcr,
    upright,
)
from medtta.errors import InputError

# tifffile's letters for channels, wavelengths and lifetimes. `S` is a pixel's own samples.
_CHANNEL_AXES = "CEH"
_DESCRIPTION_TAG = 270
_STATED_CHANNELS = re.compile(r'(?:^channels=|\bSizeC=")(\d+)', re.MULTILINE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)


def read_tiff(path: Path, indices: bool) -> StoredPixels:
    """The full-size image, without thumbnails, lower pyramid levels and transparency."""
    # Other files would escape the digest by which a run notices a changed scan.
    with TiffFile(path, _multifile=False) as file:
        _check_whole(file, path)
        series = _described_series(file, path)
        if series is not None:
            check_size(path, series.shape)
            parts = [_shown(series.asarray(), series.axes.upper(), series.keyframe, path, indices)]
        else:
            pages = _full_pages(file, path)
            _check_no_channels(file, pages, path)
            check_size(path, (len(pages), *pages[0].shape))
            parts = [_shown(page.asarray(), page.axes, page, path, indices) for page in pages]
        first = file.pages.first
    if len({part.pages.shape[1:] for part in parts}) > 1:
        raise InputError(f"{path}: its pages differ in their channels. Save each kind on its own.")
    pixels = np.concatenate([part.pages for part in parts])
    if first.photometric == PHOTOMETRIC.PALETTE and parts[0].colour and is_grey(pixels):
        return StoredPixels(pixels[..., :1])
    return StoredPixels(pixels, parts[0].colour)


def _check_whole(file: TiffFile, path: Path) -> None:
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


def _shown(array: np.ndarray, axes: str, page: Any, path: Path, indices: bool) -> StoredPixels:
    planes = _arranged(array, axes, path)
    if planes.shape[3] > 1 and page.photometric == PHOTOMETRIC.PALETTE:
        indices = True  # ImageJ's palette only tints its channels on the screen
    samples, colour = _meant(planes, page, path, indices)
    pages = samples.reshape(*samples.shape[:3], -1)
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    return StoredPixels(upright(pages, orientation), colour and planes.shape[3] == 1)


def _arranged(array: np.ndarray, axes: str, path: Path) -> np.ndarray:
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


def _meant(samples: np.ndarray, page: Any, path: Path, indices: bool) -> tuple[np.ndarray, bool]:
    """The samples as values or colours, and whether they are colours."""
    kind, bits = page.photometric, page.bitspersample
    if (
        indices
        and page.extrasamples
        and page.extrasamples[-1] in _ALPHA
        and drawn_in_alpha(samples)
    ):
        return samples[..., -1:], False
    samples = _opaque(samples, page)
    if kind in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return _grey(samples, page, indices), False
    if kind == PHOTOMETRIC.PALETTE:
        if indices:
            return samples.astype(np.min_scalar_type(2**bits - 1), copy=False), False
        return eight_bit_palette(page.colormap.T).take(samples[..., 0], axis=0), True
    if kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and page.compression in _JPEG):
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


def _grey(samples: np.ndarray, page: Any, indices: bool) -> np.ndarray:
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

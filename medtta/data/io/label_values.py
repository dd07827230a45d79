"""From the voxels of an image file to the mask that they stand for."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from medtta.data.io.formats.suffixes import ITK, JPEG, suffix_of
from medtta.data.io.markers import only_whole_slices
from medtta.data.io.mask import Mask
from medtta.data.io.numbering import IGNORE_LABELS
from medtta.data.io.volume import Volume
from medtta.errors import InputError

_ROUNDING_ERROR = 0.02
_HIGHEST_LABEL = 2**32 - 1


def mask_of(volume: Volume, path: Path, ignored: Collection[int]) -> Mask:
    """With the file's own numbers. Only `ignored` values, and left-out slices, may be negative."""
    if suffix_of(path) in ITK and (mask := _slicer_mask(volume)):
        return mask
    channels = volume.array
    if suffix_of(path) in JPEG:
        return Mask(_without_artefacts(channels.max(axis=0), path), volume.grid)
    if len(channels) > 1 and volume.colour:
        return Mask(_without_colour(channels, path), volume.grid)
    if len(channels) > 1:
        return _one_hot_mask(volume)
    return Mask(_whole_numbers(channels[0], path, ignored), volume.grid)


def _slicer_mask(volume: Volume) -> Mask | None:
    from medtta.data.io.formats.itk import read_segments

    segments = read_segments(volume.path)
    if not segments:
        return None
    if len(volume.array) == 1:
        names = {segment.value: segment.name for segment in segments}
        return Mask(_whole_numbers(volume.array[0], volume.path), volume.grid, names)
    numbered = {segment.value: segment for segment in segments}
    if len(numbered) < len(segments):  # each layer may count its values from 1
        numbered = dict(enumerate(segments, 1))
    structures = ((n, volume.array[one.layer] == one.value) for n, one in numbered.items())
    return Mask.of_structures(structures, volume.grid, {n: one.name for n, one in numbered.items()})


def _one_hot_mask(volume: Volume) -> Mask:
    """A channel for each structure, after one for the background if they partition the image."""
    channels = _whole_numbers(volume.array, volume.path)
    if channels.max() == 255 and not (channels % 255).any():
        channels = channels // 255
    if channels.max() > 1:
        raise InputError(
            f"{volume.path}: this label has {len(channels)} channels that are not all 0 or 1. "
            "Save one label map, or one binary channel for each structure."
        )
    if (channels.sum(axis=0, dtype=np.uint16) == 1).all():
        channels = channels[1:]
    return Mask.of_structures(enumerate(channels != 0, 1), volume.grid)


def _whole_numbers(array: np.ndarray, path: Path, ignored: Collection[int] = ()) -> np.ndarray:
    rounded = np.rint(array) if array.dtype.kind == "f" else array
    whole = rounded is array or np.abs(array - rounded).max() <= _ROUNDING_ERROR
    low, high = rounded.min(), rounded.max()
    explained = low >= 0 or _marks_unlabelled(rounded, ignored)
    if not (whole and explained and high <= _HIGHEST_LABEL):
        remedy = "Threshold a soft mask, and resample labels by nearest neighbour."
        if whole and not explained:
            remedy = f"List a value that marks unlabelled voxels under {IGNORE_LABELS}."
        raise InputError(
            f"{path}: labels are whole numbers from 0 up, and these values, from {array.min():g} "
            f"to {array.max():g}, are not. {remedy}"
        )
    smallest = np.result_type(*(np.min_scalar_type(int(end)) for end in (low, high)))
    return rounded.astype(smallest, copy=False)


def _marks_unlabelled(labels: np.ndarray, ignored: Collection[int]) -> bool:
    """Whether the negative values are ignored, but for one that fills whole slices."""
    others = set(np.unique(labels[labels < 0]).tolist()) - set(ignored)
    return not others or (len(others) == 1 and only_whole_slices(labels == others.pop()))


def _without_artefacts(grey: np.ndarray, path: Path) -> np.ndarray:
    """JPEG blurs edges, so only a black and white mask can be recovered from it."""
    if ((grey > 64) & (grey < 192)).sum() > (grey >= 192).sum() / 4 or 0 < grey.max() < 192:
        raise InputError(
            f"{path}: JPEG compression has blurred this label, and it is not black and white. "
            "Export it again as PNG."
        )
    return (grey >= 128).view(np.uint8)


def _without_colour(channels: np.ndarray, path: Path) -> np.ndarray:
    if (channels == channels[0]).all():
        return _whole_numbers(channels[0], path)
    inside = channels.max(axis=0) > 0
    colours = channels[:, inside]
    if (colours != colours[:, :1]).any():
        raise InputError(
            f"{path}: this label has several colours, which do not say which class is which. "
            "Save it as a grey or palette image of class numbers."
        )
    return inside.view(np.uint8)

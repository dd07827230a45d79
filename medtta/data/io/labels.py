"""Reading a label or a prediction of any format."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from medtta.data.io.alignment import embedded, rearranged, resampled
from medtta.data.io.dicom.index import label_modality
from medtta.data.io.formats.suffixes import ITK, JPEG, PICTURES, stem_of, suffix_of
from medtta.data.io.listing import list_images
from medtta.data.io.mask import Mask
from medtta.data.io.numbering import LabelMap, Numbering
from medtta.data.io.reading import located, read_image
from medtta.data.io.sources import ImageSource, Series, Structures, files_of
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError

_ROUNDING_ERROR = 0.02
_HIGHEST_LABEL = 2**32 - 1


def read_mask(
    source: str | ImageSource,
    grid: Grid | None = None,
    *,
    classes: Mapping[int, str] | None = None,
    label_map: LabelMap | None = None,
    resample: bool = False,
) -> Mask:
    """Read a mask and, given a grid, bring it onto that grid or refuse.

    Named structures take the numbers that `label_map`, or else `classes`, gives their names.
    """
    numbering = Numbering(classes or {}, label_map or {})
    source = _resolved(source)
    if isinstance(source, Structures):
        (name, only), *others = source.parts
        if others or numbering.knows(name):
            return numbering.by_name(_read_structures(source, grid, resample), source)
        numbering.warn_if_taken_on_trust([name], source)
        source = _resolved(only)
    mask, kind = _read(source, grid)
    if grid is not None:
        mask = _moved(mask, grid, source, cropped=kind != "image", resample=resample)
    if kind == "RTSTRUCT" and len(mask.names) > 1:
        return numbering.by_name(mask, source)
    return numbering.apply(mask, source)


def _resolved(source: str | ImageSource) -> ImageSource:
    if isinstance(source, Structures):
        return source
    if not isinstance(source, Series) and Path(source).is_dir():
        entries = list_images(Path(source), stack=True)
        drawn = [entry.source for entry in entries if entry.dicom and entry.dicom.is_label]
        if len(drawn) > 1:
            raise InputError(f"{source}: holds {len(drawn)} SEG or RTSTRUCT files. Name one.")
        if drawn:
            return drawn[0]
        files = [entry.source for entry in entries if isinstance(entry.source, Path)]
        if len(files) == len(entries) > 1:
            return Structures(tuple((stem_of(file), file) for file in files))
    return located(source)


def _read(source: ImageSource, grid: Grid | None) -> tuple[Mask, str]:
    """The mask as stored, and its kind. All but a plain `image` may be cropped."""
    path = files_of(source)[0]
    if modality := label_modality(path):
        from medtta.data.io.dicom.rtstruct import read_rtstruct
        from medtta.data.io.dicom.seg import read_seg

        return (read_seg if modality == "SEG" else read_rtstruct)(path, grid), modality
    volume = read_image(source, indices=True)
    if suffix_of(path) in ITK and (mask := _slicer_mask(volume)):
        return mask, "Slicer"
    channels = volume.array
    if suffix_of(path) in JPEG:
        return Mask(_without_artefacts(channels.max(axis=0), path), volume.grid), "image"
    if len(channels) > 1 and suffix_of(path) in PICTURES:
        return Mask(_without_colour(channels, path), volume.grid), "image"
    if len(channels) > 1:
        return _one_hot_mask(volume), "image"
    return Mask(_whole_numbers(channels[0], path), volume.grid), "image"


def _read_structures(source: Structures, grid: Grid | None, resample: bool) -> Mask:
    grid = grid or read_mask(source.parts[0][1]).grid
    structures = (
        (value, read_mask(part, grid, resample=resample).flattened().array != 0)
        for value, (_, part) in enumerate(source.parts, 1)
    )
    names = {value: name for value, (name, _) in enumerate(source.parts, 1)}
    return Mask.of_structures(structures, grid, names)


def _moved(mask: Mask, grid: Grid, source: ImageSource, *, cropped: bool, resample: bool) -> Mask:
    frames = {mask.grid.frame_of_reference, grid.frame_of_reference} - {""}
    if len(frames) > 1:
        raise InputError(
            f"{source}: was drawn in another DICOM frame of reference than its scan. "
            "Pair it with the series on which it was drawn."
        )
    stored = rearranged(mask.stored, mask.grid, grid)
    if stored is None and cropped:
        stored = embedded(mask.stored, mask.grid, grid)
    if stored is None and resample:
        stored = resampled(mask.stored, mask.grid, grid)
        if mask.stored.any() and not stored.any():
            raise InputError(
                f"{source}: this label ({mask.grid}) lies outside its image ({grid}). "
                "Check that they belong together."
            )
    if stored is None:
        raise InputError(
            f"{source}: this label ({mask.grid}) is on another grid than its image ({grid}). "
            "Check that they belong together; if so, resample the label, which a site does "
            "with `resample_labels: true`."
        )
    return replace(mask, stored=stored, grid=grid)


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
    if channels.max() > 1:
        raise InputError(
            f"{volume.path}: this label has {len(channels)} channels that are not all 0 or 1. "
            "Save one label map, or one binary channel for each structure."
        )
    if (channels.sum(axis=0, dtype=np.uint16) == 1).all():
        channels = channels[1:]
    return Mask.of_structures(enumerate(channels != 0, 1), volume.grid)


def _whole_numbers(array: np.ndarray, path: Path) -> np.ndarray:
    rounded = np.rint(array) if array.dtype.kind == "f" else array
    whole = rounded is array or np.abs(array - rounded).max() <= _ROUNDING_ERROR
    if not (whole and rounded.min() >= 0 and rounded.max() <= _HIGHEST_LABEL):
        raise InputError(
            f"{path}: labels are whole numbers from 0 up, and these values, from {array.min():g} "
            f"to {array.max():g}, are not. Threshold a soft mask, and resample labels by "
            "nearest neighbour."
        )
    return rounded.astype(np.min_scalar_type(int(rounded.max())), copy=False)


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

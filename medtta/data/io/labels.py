"""Reading a label or a prediction of any format."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from medtta.data.io.alignment import corners, embedded, rearranged, resampled
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.index import label_modality
from medtta.data.io.formats.suffixes import ITK, stem_of, suffix_of
from medtta.data.io.label_values import mask_of
from medtta.data.io.listing import list_images
from medtta.data.io.mask import Mask
from medtta.data.io.numbering import Ignored, LabelMap, Numbering
from medtta.data.io.reading import located, read_image
from medtta.data.io.sources import ImageSource, Series, Structures, files_of
from medtta.data.io.volume import Grid
from medtta.errors import InputError


def read_mask(
    source: str | ImageSource,
    grid: Grid | None = None,
    *,
    classes: Mapping[int, str] | None = None,
    label_map: LabelMap | None = None,
    ignored: Ignored = (),
    resample: bool = False,
    predicted: bool = False,
) -> Mask:
    """Read a mask and, given a grid, bring it onto that grid or refuse.

    Named structures take the numbers that `label_map`, or else `classes`, gives their names.
    The voxels of an `ignored` value or structure become the mask's `unlabelled`.
    A `predicted` mask is not refused for what would be implausible in a label.
    """
    numbering = Numbering(classes or {}, label_map or {}, ignored, predicted)
    source = _resolved(source)
    if isinstance(source, Structures):
        (name, only), *others = source.parts
        if others or numbering.knows(name) or numbering.ignores(name):
            return numbering.by_name(_read_structures(source, grid, numbering, resample), source)
        mask = _read_numbered(_resolved(only), grid, numbering, resample)
        return mask if mask.names else numbering.lone(mask, name, source)
    return _read_numbered(source, grid, numbering, resample)


def structure_names(source: ImageSource) -> list[str] | None:
    """The names that a mask lists, from its header alone. A plain label map has None."""
    source = _resolved(source)
    if isinstance(source, Structures):
        return [name for name, _ in source.parts]
    path = files_of(source)[0]
    if label_modality(path):
        with discreetly(path):
            dataset = read_dataset(path, pixels=False)
            names = [str(roi.ROIName) for roi in dataset.get("StructureSetROISequence") or []]
            background = int(dataset.get("PixelPaddingValue") or 0)
            segments = dataset.get("SegmentSequence") or []
            return names + [str(s.SegmentLabel) for s in segments if s.SegmentNumber != background]
    if suffix_of(path) in ITK:
        from medtta.data.io.formats.itk import read_segments

        if (found := read_segments(path)) or suffix_of(path) == ".seg.nrrd":
            return [segment.name for segment in found]
    return None


def _read_numbered(
    source: ImageSource, grid: Grid | None, numbering: Numbering, resample: bool
) -> Mask:
    mask, kind = _placed(source, grid, numbering, resample)
    if kind == "RTSTRUCT":
        # Contours have no values, and planning templates list many that nobody draws.
        names = {
            v: name for v, name in mask.names.items() if v in mask.bits or numbering.knows(name)
        }
        named = [key for key in numbering.ignored if isinstance(key, str)]
        mask, numbering = replace(mask, names=names), replace(numbering, ignored=named)
        if len(names) > 1:
            return numbering.by_name(mask, source)
    return numbering.apply(mask, source)


def ignored_by_dataset(label: ImageSource, label_map: LabelMap) -> list[int]:
    """The ignore label that nnU-Net's dataset.json gives its `labelsTr`, unless it is mapped."""
    folder = files_of(label)[0].absolute().parent
    description = folder.parent / "dataset.json"
    if not (folder.name.startswith(("labels", "gt_segmentations")) and description.is_file()):
        return []
    try:
        value = int(json.loads(description.read_bytes())["labels"]["ignore"])
    except (json.JSONDecodeError, UnicodeError) as error:
        if b"ignore" not in description.read_bytes():
            return []
        raise InputError(
            f"{description}: cannot be read ({error}), and may name a label to ignore. Mend it."
        ) from None
    except (OSError, ValueError, LookupError, TypeError):
        return []
    return [] if str(value) in map(str, label_map) else [value]


def may_be_cropped(source: ImageSource) -> bool:
    """DICOM and Slicer segmentations may hold only the part of the grid that they mark."""
    file = files_of(source)[0]
    return suffix_of(file) == ".seg.nrrd" or label_modality(file) is not None


def extent(source: ImageSource) -> tuple[Grid | None, np.ndarray]:
    """A mask's own grid, which contours lack, and RAS points that span what it marks."""
    if isinstance(source, Structures):
        grids, points = zip(*(extent(part) for _, part in source.parts), strict=True)
        return next(filter(None, grids), None), np.concatenate(points)
    if label_modality(path := files_of(source)[0]) == "RTSTRUCT":
        from medtta.data.io.dicom.rtstruct import contour_points

        return None, contour_points(path)
    mask, _ = _read(source, None, Numbering({}, {}))
    return mask.grid, corners(mask.grid) if mask.stored.any() else np.zeros((0, 3))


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


def _placed(
    source: ImageSource, grid: Grid | None, numbering: Numbering, resample: bool
) -> tuple[Mask, str]:
    mask, kind = _read(source, grid, numbering)
    if grid is not None:
        mask = _moved(mask, grid, source, cropped=kind != "image", resample=resample)
    return mask, kind


def _read(source: ImageSource, grid: Grid | None, numbering: Numbering) -> tuple[Mask, str]:
    """The mask as stored, and its kind. All but a plain `image` may be cropped."""
    path = files_of(source)[0]
    if modality := label_modality(path):
        from medtta.data.io.dicom.rtstruct import read_rtstruct
        from medtta.data.io.dicom.seg import read_seg

        mask = read_seg(path, grid) if modality == "SEG" else read_rtstruct(path, grid, numbering)
        return mask, modality
    mask = mask_of(read_image(source, indices=True), path, numbering.ignored_values)
    return mask, "Slicer" if mask.names or suffix_of(path) == ".seg.nrrd" else "image"


def _read_structures(
    source: Structures, grid: Grid | None, numbering: Numbering, resample: bool
) -> Mask:
    """Only the files that have a use are opened: a hundred others may lie there, or the scan."""
    parts = dict(enumerate(source.parts, 1))
    names = {value: name for value, (name, _) in parts.items()}
    used = [value for value in parts if numbering.knows(names[value])] or list(parts)
    used += [value for value in parts if numbering.ignores(names[value]) and value not in used]
    grid = grid or _placed(_resolved(parts[used[0]][1]), None, numbering, resample)[0].grid
    unlabelled = np.zeros(grid.shape, bool, order="F")

    def structures() -> Iterator[tuple[int, np.ndarray]]:
        for value in used:
            name, file = parts[value]
            part, kind = _placed(_resolved(file), grid, numbering, resample)
            if kind != "RTSTRUCT":
                part = numbering.without_markers(part)
            if part.unlabelled is not None:
                unlabelled[part.unlabelled] = True
            if numbering.class_of(name):
                numbering.check_binary(part.flattened(), file)
            yield value, part.flattened().stored != 0

    mask = Mask.of_structures(structures(), grid, names)
    return mask.unlabelled_at(unlabelled) if unlabelled.any() else mask


def _moved(mask: Mask, grid: Grid, source: ImageSource, *, cropped: bool, resample: bool) -> Mask:
    frames = {mask.grid.frame_of_reference, grid.frame_of_reference} - {""}
    if len(frames) > 1:
        raise InputError(
            f"{source}: was drawn in another DICOM frame of reference than its scan. "
            "Pair it with the series on which it was drawn."
        )
    stored = rearranged(mask.stored, mask.grid, grid)
    if stored is None and cropped and not mask.stored.any():
        # An empty segmentation has no extent, and its file a made-up geometry.
        stored = np.zeros((*mask.stored.shape[:-3], *grid.shape), np.uint8)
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

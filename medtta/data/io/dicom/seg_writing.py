"""Writing a mask as a DICOM Segmentation that refers to its series."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.derived import (
    IDENTIFIERS,
    MODEL_NAME,
    colour_of,
    on_series,
    short_text,
    write_derived,
)
from medtta.data.io.dicom.files import require_extra
from medtta.data.io.mask import Mask
from medtta.data.io.sources import Series
from medtta.version import __version__

if TYPE_CHECKING:
    from highdicom.seg import Segmentation, SegmentDescription
    from pydicom import Dataset


def write_seg(
    mask: Mask,
    series: Series,
    path: str | Path,
    classes: Mapping[int, str],
    description: str,
) -> None:
    """Write a segment for each class, numbered from 1 in the order of their labels.

    The file repeats the series' patient and study identifiers, as viewers need it to.
    """
    require_extra(series.files[0], "highdicom")
    frames, mask = on_series(mask, series, classes)
    # highdicom wants frames in the order of the source files, then of the frames within each.
    order = sorted(range(len(frames)), key=lambda place: (frames[place].path, frames[place].index))
    sources = list({frames[place].path: frames[place].dataset for place in order}.values())
    pixels = _segment_pixels(replace(mask, stored=mask.stored[..., order]), list(mask.names))
    names = list(mask.names.values())
    write_derived(series, path, lambda: _segmentation(sources, pixels, names, description))


def _segment_pixels(mask: Mask, values: list[int]) -> np.ndarray:
    """(frames, rows, columns) of segment numbers, with a last axis of segments if they overlap."""
    if mask.overlapping:
        return np.stack([mask.select(value).T for value in values], axis=-1)
    numbers = np.zeros(mask.grid.shape[::-1], np.min_scalar_type(len(values)))
    for number, value in enumerate(values, 1):
        numbers[mask.select(value).T] = number
    return numbers


def _segmentation(
    sources: list["Dataset"], pixels: np.ndarray, names: list[str], description: str
) -> "Segmentation":
    import highdicom as hd

    # Anonymisers delete these or fill them with nonsense, and highdicom refuses both.
    identifiers = {keyword: str(sources[0].get(keyword) or "") for keyword in IDENTIFIERS}
    frame_of_reference = sources[0].get("FrameOfReferenceUID") or hd.UID()
    for source in sources:
        for keyword in IDENTIFIERS:
            setattr(source, keyword, None)
        _share_geometry(source)
        source.FrameOfReferenceUID = frame_of_reference
        source.SliceThickness = source.get("SliceThickness") or 1
    segmentation = hd.seg.Segmentation(
        source_images=sources,
        pixel_array=pixels,
        segmentation_type="BINARY",
        segment_descriptions=[_segment(number, name) for number, name in enumerate(names, 1)],
        series_instance_uid=hd.UID(),
        series_number=1000 + int(sources[0].get("SeriesNumber") or 0),
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="medtta",
        manufacturer_model_name=MODEL_NAME,
        software_versions=__version__,
        device_serial_number="none",
        series_description=short_text(description),
        specific_character_set="ISO_IR 192",
    )
    for keyword, value in identifiers.items():
        setattr(segmentation, keyword, value)
    return segmentation


def _share_geometry(source: "Dataset") -> None:
    """Philips repeats in every frame what highdicom looks for once."""
    for shared in source.get("SharedFunctionalGroupsSequence", []):
        first = source.PerFrameFunctionalGroupsSequence[0]
        for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
            if keyword in first:
                shared[keyword] = first[keyword]


def _segment(number: int, name: str) -> "SegmentDescription":
    import highdicom as hd
    from pydicom.sr.codedict import codes

    algorithm = hd.AlgorithmIdentificationSequence(
        "medtta", codes.cid7162.ArtificialIntelligence, __version__
    )
    tissue = codes.SCT.Tissue
    colour = hd.color.CIELabColor.from_rgb(*colour_of(number))
    return hd.seg.SegmentDescription(
        number, short_text(name), tissue, tissue, "AUTOMATIC", algorithm, display_color=colour
    )

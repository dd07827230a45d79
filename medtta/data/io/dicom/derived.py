"""What the DICOM files that medtta writes, SEG and RTSTRUCT, have in common."""

from collections.abc import Callable, Mapping
from colorsys import hsv_to_rgb
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from medtta.atomic import written_whole
from medtta.data.io.alignment import rearranged
from medtta.data.io.dicom.files import discreetly
from medtta.data.io.dicom.frames import Frame
from medtta.data.io.dicom.series import series_frames
from medtta.data.io.mask import Mask
from medtta.data.io.sources import Series
from medtta.errors import InputError
from medtta.names import class_name

if TYPE_CHECKING:
    from pydicom import Dataset

IDENTIFIERS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
"""Repeated from the series, so that an archive files the result under the same study."""
MODEL_NAME = "medtta (research use only)"
_LONGEST_TEXT = 64
# Steps of this share of the colour wheel never repeat, and keep neighbours far apart.
_GOLDEN_TURN = (3 - 5**0.5) / 2


def on_series(mask: Mask, series: Series, classes: Mapping[int, str]) -> tuple[list[Frame], Mask]:
    """The series' slices, and the mask in their order, with a name for each label in turn."""
    frames, grid = series_frames(series)
    stored = rearranged(mask.stored, mask.grid, grid)
    if stored is None:
        raise InputError(
            f"{series}: ({grid}) is not the mask's grid ({mask.grid}). Give its own scan."
        )
    values = sorted({*classes, *mask.values()} - {0}) or [1]
    names = {value: classes.get(value, class_name(value)) for value in values}
    return frames, Mask(stored, grid, names, mask.bits)


def write_derived(series: Series, path: str | Path, make: Callable[[], "Dataset"]) -> None:
    buffer = BytesIO()
    with discreetly(series.files[0]):
        try:
            make().save_as(buffer, enforce_file_format=True)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{series}: its headers lack UIDs or other attributes that a SEG or RTSTRUCT must "
                "refer to. Export the series again with them, or use the NIfTI mask."
            ) from None
    with written_whole(path) as scratch:
        scratch.write_bytes(buffer.getvalue())


def colour_of(number: int) -> list[int]:
    """Red, green and blue, from 0 to 255."""
    rgb = hsv_to_rgb((0.11 + (number - 1) * _GOLDEN_TURN) % 1, 0.75, 0.95)
    return [round(255 * part) for part in rgb]


def short_text(text: str) -> str:
    return text.replace("\\", "/")[:_LONGEST_TEXT]

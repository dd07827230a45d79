"""What the DICOM files that medtta writes, SEG and RTSTRUCT, have in common."""

from collections.abc import Callable, Mapping
from colorsys import hsv_to_rgb
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from medtta.atomic import written_whole
from medtta.data.io.alignment import rearranged
from medtta.data.io.dicom.files import discreetly, integer, text
from medtta.data.io.dicom.frames import Frame
from medtta.data.io.dicom.identity import fitted, identity_of
from medtta.data.io.dicom.kinds import MODEL_NAME
from medtta.data.io.dicom.series import stack_of
from medtta.data.io.dicom.stacking import Stack
from medtta.data.io.mask import Mask
from medtta.data.io.sources import Series
from medtta.errors import InputError
from medtta.names import class_name
from medtta.version import __version__

if TYPE_CHECKING:
    from pydicom import Dataset

# Steps of this share of the colour wheel never repeat, and keep neighbours far apart.
_GOLDEN_TURN = (3 - 5**0.5) / 2
_LARGEST_NUMBER = 2**31 - 1


def write_derived(
    mask: Mask,
    series: Series,
    path: str | Path,
    classes: Mapping[int, str],
    make: Callable[[Stack, Mask], "Dataset"],
) -> None:
    """Write what `make` makes of the mask on the series' own slices, with each label named."""
    stack = stack_of(series)
    stored = rearranged(mask.stored, mask.grid, stack.grid)
    if stored is None:
        raise InputError(
            f"{series}: ({stack.grid}) is not the mask's grid ({mask.grid}). Give its own scan."
        )
    values = sorted({*classes, *mask.values()} - {0}) or [1]
    names = {value: classes.get(value, class_name(value)) for value in values}
    buffer = BytesIO()
    with discreetly(series.files[0]):
        needed = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
        if not all(text(frame.dataset, key) for frame in stack.frames for key in needed):
            raise InputError(
                f"{series}: its headers lack UIDs that a SEG or RTSTRUCT must refer to. "
                "Export the series again with them, or use the NIfTI mask."
            )
        dataset = make(stack, Mask(stack.gathered(stored), stack.grid, names, mask.bits))
        dataset.save_as(buffer, enforce_file_format=True)
    with written_whole(path) as scratch:
        scratch.write_bytes(buffer.getvalue())


def new_series(first: Frame, number: int, description: str, mask: Mask, syntax: str) -> "Dataset":
    """The start of a file in the frame's study, numbered `number` higher than its series."""
    from pydicom.dataset import FileMetaDataset
    from pydicom.uid import UID, generate_uid

    source, now = first.dataset, datetime.now()
    dataset = identity_of(source, "".join([description, *mask.names.values()]))
    dataset.update(
        item(
            SOPInstanceUID=generate_uid(None),
            InstanceNumber=1,
            InstanceCreationDate=f"{now:%Y%m%d}",
            InstanceCreationTime=f"{now:%H%M%S}",
            SeriesInstanceUID=generate_uid(None),
            SeriesNumber=min(number + (integer(source, "SeriesNumber") or 0), _LARGEST_NUMBER),
            SeriesDate=f"{now:%Y%m%d}",
            SeriesTime=f"{now:%H%M%S}",
            SeriesDescription=fitted(description),
            Manufacturer="medtta",
            ManufacturerModelName=MODEL_NAME,
            DeviceSerialNumber="none",
            SoftwareVersions=__version__,
        )
    )
    if first.placed:
        # Made from the series' UID where it is missing, so that a SEG and an RTSTRUCT agree.
        made = generate_uid(entropy_srcs=[text(source, "SeriesInstanceUID")])
        dataset.FrameOfReferenceUID = text(source, "FrameOfReferenceUID") or made
        dataset.PositionReferenceIndicator = ""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = UID(syntax)
    return dataset


def reference_to(frame: Frame, *, whole_file: bool = False) -> "Dataset":
    source = frame.dataset
    image = item(
        ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID
    )
    if "PerFrameFunctionalGroupsSequence" in source and not whole_file:
        image.ReferencedFrameNumber = frame.index + 1
    return image


def item(**values: object) -> "Dataset":
    from pydicom import Dataset

    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def colour_of(number: int) -> list[int]:
    """Red, green and blue, from 0 to 255."""
    rgb = hsv_to_rgb((0.11 + (number - 1) * _GOLDEN_TURN) % 1, 0.75, 0.95)
    return [round(255 * part) for part in rgb]

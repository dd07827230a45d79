"""One file of a series, and how it compares with another."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from medtta.data.io.dicom.files import discreetly, integer, read_dataset, text, texts
from medtta.data.io.dicom.frames import (
    SAME_POSITION_MM,
    Frame,
    frames_of,
    heights_of,
    why_not_parallel,
)
from medtta.data.io.dicom.index import is_other_kind
from medtta.data.io.dicom.pixels import as_displayed, decoded
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

# What tells apart the volumes of one series, and stays the same when an image is corrected.
_ACQUISITION = (
    *("EchoNumbers", "EchoTime", "InversionTime", "FlipAngle", "DiffusionBValue", "SequenceName"),
    *("TemporalPositionIdentifier", "TriggerTime", "FrameReferenceTime"),
    *("AcquisitionNumber", "AcquisitionTime", "AcquisitionDateTime"),
)


@dataclass(frozen=True, eq=False)
class Instance:
    """Use it inside `discreetly`."""

    path: Path
    header: "Dataset" = field(repr=False)
    frames: list[Frame] = field(repr=False)
    fault: str = ""
    """Why it has no frames that could be slices, which matters unless it is set aside."""

    @classmethod
    def read(cls, path: Path) -> Self:
        with discreetly(path):
            header = read_dataset(path, pixels=False)
            if fault := _why_no_slices(header):
                return cls(path, header, [], fault)
            try:
                frames = list(frames_of(path, header))
                for frame in frames:
                    if frame.placed:
                        frame.grid(1, frame.normal)  # refuses what is no position or orientation
            except InputError as error:
                return cls(path, header, [], str(error).removeprefix(f"{path}: "))
            return cls(path, header, frames)

    @cached_property
    def uid(self) -> str:
        return text(self.header, "SOPInstanceUID")

    @cached_property
    def number(self) -> int | None:
        return integer(self.header, "InstanceNumber")

    @cached_property
    def acquisition(self) -> tuple[object, ...]:
        first = self.frames[0]
        return (
            *texts(self.header, "ImageType")[2:],
            *(text(self.header, keyword) for keyword in _ACQUISITION),
            first.get("FrameContentSequence", "TemporalPositionIndex"),
            first.get("FrameContentSequence", "FrameAcquisitionDateTime"),
            first.get("MREchoSequence", "EffectiveEchoTime"),
            first.get("MRDiffusionSequence", "DiffusionBValue"),
        )

    @cached_property
    def created(self) -> str:
        """Sorts by time, and is empty if the header does not say."""
        time = text(self.header, "InstanceCreationTime")
        return time and text(self.header, "InstanceCreationDate") + time

    @cached_property
    def content(self) -> bytes | None:
        """A digest of its values however they are compressed, or None if they cannot be read."""
        digest = hashlib.sha256()
        try:
            with discreetly(self.path):
                pixels = decoded(self.path, read_dataset(self.path))
                for frame in self.frames:
                    digest.update(as_displayed(pixels[frame.index], frame).tobytes())
        except InputError:
            return None
        return digest.digest()

    def lies_like(self, other: "Instance") -> bool:
        return len(self.frames) == len(other.frames) and all(
            np.abs(ours.position - theirs.position).max() <= SAME_POSITION_MM
            and not why_not_parallel([ours, theirs])
            for ours, theirs in zip(self.frames, other.frames, strict=True)
        )

    def repeats(self, earlier: "Instance") -> bool:
        """Also where the earlier one is damaged."""
        return self.lies_like(earlier) and earlier.content in (None, self.content)

    def overlaps(self, other: "Instance") -> bool:
        ours, theirs = np.split(heights_of(self.frames + other.frames), [len(self.frames)])
        return max(ours.min(), theirs.min()) <= min(ours.max(), theirs.max()) + SAME_POSITION_MM


def _why_no_slices(header: "Dataset") -> str:
    if text(header, "Modality") in ("SEG", "RTSTRUCT"):
        return "is a segmentation, not a scan. Give it under `labels`."
    if "Rows" not in header and is_other_kind(header):
        return "is DICOM without an image, such as a report or a plan. Give a scan's files."
    if "MOSAIC" in texts(header, "ImageType"):
        return (
            "is a Siemens mosaic, with a volume's slices tiled in one image. "
            "Convert the series with dcm2niix."
        )
    return ""

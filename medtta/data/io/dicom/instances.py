"""One image file of a series, and whether it repeats, corrects or accompanies another."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.files import discreetly, integer, read_dataset, text, texts
from medtta.data.io.dicom.frames import (
    SAME_POSITION_MM,
    Frame,
    evenly_spaced,
    heights_of,
    why_not_parallel,
)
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

    def overlaps(self, other: "Instance") -> bool:
        ours, theirs = np.split(heights_of(self.frames + other.frames), [len(self.frames)])
        return max(ours.min(), theirs.min()) <= min(ours.max(), theirs.max()) + SAME_POSITION_MM


class Versions:
    """A series' files in order of arrival, split where one corrects an earlier one.

    A correction is a file that reuses another's UID or number for other pixels or another place.
    Other pixels under a new number, or from another acquisition, belong to another volume.
    """

    def __init__(self, instances: Sequence[Instance]) -> None:
        self.latest: dict[Instance, None] = {}
        """The files of the newest version, each image once."""
        self.earlier: list[list[Instance]] = []
        self.corrections: list[tuple[Instance, Instance]] = []
        """Pairs of a replaced file and the one that replaced it."""
        # Anonymisers may give every file the same UID or number.
        self._has_uids = len({one.uid for one in instances}) > 1
        self._has_numbers = len({one.number for one in instances}) > 1
        self._repeated: list[Instance] = []
        self._carried: list[Instance] = []
        if self._is_plain_stack(instances):
            self.latest = dict.fromkeys(instances)
            return
        distinct = list(dict.fromkeys(instances))
        related = _related(distinct, self._has_uids, self._has_numbers)
        for instance in instances:
            self._add(instance, [one for one in related[instance] if one in self.latest])

    def _is_plain_stack(self, instances: Sequence[Instance]) -> bool:
        """Even slices, whose numbers may start again in each part of the body."""
        frames = [frame for one in instances for frame in one.frames]
        if why_not_parallel(frames):
            return False
        order = np.argsort(heights := heights_of(frames))
        numbers = [one.number for one in instances if len(one.frames) == 1]
        if self._has_numbers and len(numbers) == len(frames):
            ordered = np.array(numbers, float)[order]
            if (np.diff(ordered) == 0).any():
                return False
        apart = (np.diff(heights[order]) > SAME_POSITION_MM).all()
        return bool(apart) and evenly_spaced(heights[order])

    def _add(self, new: Instance, related: list[Instance]) -> None:
        twins = (old for old in related if new.lies_like(old))
        if twin := next((old for old in twins if old.content in (None, new.content)), None):
            del self.latest[twin]
            self._repeated = [new] if twin in self._repeated else [*self._repeated, new]
        else:
            if replaced := [old for old in related if self._corrects(new, old)]:
                self.corrections += [(old, new) for old in replaced]
                self._replace(set(replaced))
            self._repeated = []
        self.latest[new] = None

    def _replace(self, replaced: set[Instance]) -> None:
        """A resend may begin with images that needed no correction, and these are carried over."""
        if replaced.issubset(self._carried):  # they were only repeats of the earlier version
            self.latest = {one: None for one in self.latest if one not in self._carried}
            self._carried = []
            return
        self.earlier.append(list(self.latest))
        self._carried = self._repeated if replaced.isdisjoint(self._repeated) else []
        self.latest = dict.fromkeys(self._carried)

    def _corrects(self, new: Instance, old: Instance) -> bool:
        if new.uid == old.uid and (self._has_uids or len(new.frames) > 1):
            return True
        if new.number != old.number or new.acquisition != old.acquisition:
            return False
        numbered = self._has_numbers and new.number is not None
        return new.frames[0].faces(old.frames[0]) and (numbered or new.overlaps(old))


def _related(
    instances: list[Instance], by_uid: bool, by_number: bool
) -> dict[Instance, list[Instance]]:
    """For each, the few that it could repeat or correct, itself included."""
    positions = np.array([one.frames[0].position for one in instances])
    uids = np.unique([one.uid for one in instances], return_inverse=True)[1]
    numbers = np.array([one.number for one in instances], float)
    multiframe = np.array([len(one.frames) > 1 for one in instances])
    related = {}
    for place, instance in enumerate(instances):
        close = np.abs(positions - positions[place]).max(axis=1) <= SAME_POSITION_MM
        close |= (uids == uids[place]) & by_uid | (numbers == numbers[place]) & by_number
        related[instance] = [instances[other] for other in np.flatnonzero(close | multiframe)]
    return related

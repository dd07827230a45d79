"""Duplicates and corrected resends among the files of a series."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from medtta.data.io.dicom.frames import (
    SAME_POSITION_MM,
    evenly_spaced,
    heights_of,
    why_not_parallel,
)
from medtta.data.io.dicom.instances import Instance


class Versions:
    """A series' files in order of arrival, split where one corrects an earlier one.

    A correction is a file that reuses another's UID or number for other pixels or another place.
    Other pixels under a new number, or from another acquisition, belong to another volume.
    `transfers` says of each file with which others it came: those are of its version.
    """

    def __init__(self, instances: Sequence[Instance], transfers: Sequence[object]) -> None:
        self.latest: dict[Instance, object] = {}
        """The files of the newest version, each image once, with their transfers."""
        self.earlier: list[list[Instance]] = []
        self.corrections: list[tuple[Instance, Instance]] = []
        """Pairs of a replaced file and the one that replaced it."""
        # Anonymisers may give every file the same UID or number.
        self._has_uids = len({one.uid for one in instances}) > 1
        self._has_numbers = len({one.number for one in instances}) > 1
        self._carried: set[Instance] = set()
        distinct = list(dict.fromkeys(instances))
        related = _related(distinct, self._has_uids, self._has_numbers)
        for instance in instances:
            twins = [old for old in related[instance] if old in self.latest]
            for twin in filter(instance.repeats, twins):
                del self.latest[twin]
            self.latest[instance] = None
        if self._is_plain_stack(list(self.latest)):
            return
        self.latest = {}
        for instance, transfer in zip(instances, transfers, strict=True):
            self._add(instance, transfer, [one for one in related[instance] if one in self.latest])

    def _is_plain_stack(self, instances: Sequence[Instance]) -> bool:
        """Even slices, whose numbers may start again in each part of the body."""
        frames = [frame for one in instances for frame in one.frames]
        if why_not_parallel(frames):
            return False
        order = np.argsort(heights := heights_of(frames))
        if self._has_numbers and len(instances) == len(frames):
            numbers = [instances[place].number or 0 for place in order]
            uses = [count for _, count in sorted(Counter(numbers).items())]
            if (np.diff(numbers) == 0).any() or (np.diff(uses) > 0).any():
                return False
        apart = (np.diff(heights[order]) > SAME_POSITION_MM).all()
        return bool(apart) and evenly_spaced(heights[order])

    def _add(self, new: Instance, transfer: object, related: list[Instance]) -> None:
        if twin := next(filter(new.repeats, related), None):
            del self.latest[twin]
        elif replaced := {old for old in related if self._corrects(new, old)}:
            self.corrections += [(old, new) for old in replaced]
            self._replace(replaced, transfer)
        self.latest[new] = transfer

    def _replace(self, replaced: set[Instance], transfer: object) -> None:
        """A resend may begin with images that contradict nothing, and these are carried over."""
        if replaced <= self._carried:  # they belonged to the earlier version after all
            kept = self.latest.keys() - self._carried
            self._carried = set()
        else:
            self.earlier.append(list(self.latest))
            together = {one for one, own in self.latest.items() if own == transfer}
            kept = self._carried = together if replaced.isdisjoint(together) else set()
        self.latest = {one: own for one, own in self.latest.items() if one in kept}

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

"""What the headers of a volume's slices show to be missing."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.files import integer, texts
from medtta.data.io.dicom.frames import Frame, evenly_spaced, heights_of

if TYPE_CHECKING:
    from pydicom import Dataset

_GE_LOCATIONS = (0x0021, 0x4F, "GEMS_RELA_01")
_PHILIPS_SLICES = (0x2001, 0x18, "Philips Imaging DD 001")
# A lone gap this many times its neighbours is a hole, however the slices are numbered.
_WIDEST_LONE_GAP = 2.5


class Completeness:
    """The evidence of frames in slice order. Use it inside `discreetly`.

    `strays` are the instance numbers of the series' localisers and captures. With `as_sent`, the
    files are all that a scanner sent, and not a part that somebody chose to keep.
    """

    def __init__(self, frames: Sequence[Frame], strays: Collection[int], as_sent: bool) -> None:
        self._frames, self._as_sent = frames, as_sent
        self._headers = list({frame.path: frame.dataset for frame in frames}.values())
        self._heights = heights_of(frames)
        self._gaps = np.diff(self._heights)
        self.numbers = _slice_numbers(frames)
        """In slice order; empty unless each slice has one of its own."""
        self._strays = set(strays).difference(self.numbers.tolist())
        self._stated = max(map(_stated_count, self._headers))
        self._present = len(frames) + sum(0 < number <= self._stated for number in self._strays)

    @property
    def counted(self) -> bool:
        """Whether the headers say how many images there are, and just those are here."""
        parts = integer(self._headers[0], "InConcatenationTotalNumber")
        return self._stated in (len(self._frames), self._present) or parts == len(self._headers)

    @property
    def in_order(self) -> bool:
        """Whether the numbers run along the stack."""
        return len(set(np.sign(np.diff(self.numbers)))) < 2

    def missing(self) -> str:
        """The evidence that slices are missing, or ""."""
        if evidence := self._short_of_count() or self._parts_missing():
            return evidence
        if self.counted and not self.numbers.size:
            return ""
        between = self._between_even if evenly_spaced(self._heights) else self._between_uneven
        return between() or self._at_the_ends()

    def _short_of_count(self) -> str:
        if self._present >= self._stated:
            return ""
        # Data sets for 2D networks keep one slice of each series.
        if not self._as_sent and (len(self._frames) == 1 or self._is_one_of_several()):
            return ""
        return f"it has {self._present} of the {self._stated} images that its headers count"

    def _is_one_of_several(self) -> bool:
        """Whether the count is that of all echoes or time points, of which this is a whole one."""
        header, count = self._headers[0], len(self._frames)
        volumes, rest = divmod(self._stated, count)
        steps = set(np.abs(np.diff(self.numbers)).tolist())
        spaced = bool(self._frames[0].stated_gap or self._frames[0].thickness)
        return not rest and (
            count == _private(header, *_GE_LOCATIONS)
            or volumes == integer(header, "NumberOfTemporalPositions")
            or volumes == integer(header, "EchoNumbers")
            or (spaced and steps == {volumes})  # the gaps show if every other slice is missing
        )

    def _parts_missing(self) -> str:
        parts = {integer(header, "InConcatenationNumber") or 0 for header in self._headers} - {0}
        total = max([integer(self._headers[0], "InConcatenationTotalNumber") or 0, *parts, 2])
        if parts and len(parts) < total:
            return f"it has {len(parts)} of the {total} files into which it was split"
        return ""

    def _between_even(self) -> str:
        if not self._gaps.size:
            return ""
        first, gap = self._frames[0], self._gaps.mean()
        if self.numbers.size:
            step, stated = np.diff(np.sort(self.numbers)).min(), first.stated_gap or first.thickness
            room = gap >= 0.9 * step * stated if stated else self._as_sent and not self.counted
            if step > 1 and room:
                return f"its slices are numbered in steps of {step}, and lie {gap:.3g} mm apart"
        elif first.stated_gap and gap > 1.9 * max(first.stated_gap, first.thickness):
            return f"its slices lie {gap:.3g} mm apart, where its headers say {first.stated_gap:g}"
        return ""

    def _between_uneven(self) -> str:
        gaps = self._gaps
        ratios = gaps / gaps.min()
        if not self.numbers.size or not self.in_order:
            multiples = gaps[:, None] / gaps
            holes = ((multiples > 1.7) & (np.abs(multiples - multiples.round()) < 0.15)).any(axis=1)
        else:
            steps = np.abs(np.diff(self.numbers))
            holes = (steps > 1) & (ratios > 1.25)
            if steps.min() == steps.max() and gaps.min() < 1.5 * self._frames[0].thickness:
                holes[:] = False  # numbered in tens, say
        # Exports may number the slices anew, and so hide a loss.
        padded = np.pad(gaps, 1, "reflect")
        lone = gaps / np.maximum(padded[:-2], padded[2:])
        stated = np.array([frame.stated_gap or np.inf for frame in self._frames])
        contradicted = (gaps > 1.7 * np.maximum(stated[:-1], stated[1:])) & (not self.counted)
        if (holes | (lone > _WIDEST_LONE_GAP) | (lone > 1.7) & contradicted).any():
            listed = ", ".join(f"{gap:g}" for gap in np.unique(gaps.round(2))[:8])
            return f"slices are missing between others (gaps of {listed} mm)"
        return ""

    def _at_the_ends(self) -> str:
        if not self._as_sent or not self.numbers.size or self.counted:
            return ""
        numbers = np.array(sorted({*self.numbers.tolist(), *self._strays}))
        steps = np.diff(np.sort(self.numbers))
        first, step = self.numbers.min(), steps.min() if steps.size else 1
        while first - 1 in self._strays:
            first -= 1
        if first % 100 > step:  # some scanners start each series at a new hundred
            return f"its first image has the number {first}"
        inner = numbers[(numbers >= first) & (numbers <= self.numbers.max())]
        if not self.in_order and np.diff(inner).max() > step:
            return "some of its images' numbers are missing"
        return ""


def _slice_numbers(frames: Sequence[Frame]) -> np.ndarray:
    files = [integer(frame.dataset, "InstanceNumber") for frame in frames]
    classic = len({frame.path for frame in frames}) == len(frames)
    in_stack = (frame.get("FrameContentSequence", "InStackPositionNumber") for frame in frames)
    numbers = files if classic else list(in_stack)
    if None not in numbers and len(set(numbers)) == len(numbers):
        return np.array(numbers, int)
    if classic:
        return np.zeros(0, int)
    # No frame gets lost within a file, so only the files' own numbers can show a hole.
    known = [number or 1 for number in files]
    return np.cumsum([min(known), *np.abs(np.diff(known)).clip(min=1)])


def _stated_count(header: "Dataset") -> int:
    counts = [integer(header, "ImagesInAcquisition")]
    if header.get("Modality") == "PT":
        counts.append(integer(header, "NumberOfSlices"))
    if "ORIGINAL" in texts(header, "ImageType"):
        counts.append(_private(header, *_PHILIPS_SLICES))  # reformats inherit it unchanged
    return max(count or 0 for count in counts)


def _private(header: "Dataset", group: int, element: int, creator: str) -> int | None:
    with suppress(KeyError, TypeError, ValueError):
        value = header.get_private_item(group, element, creator).value
        return int.from_bytes(value, "little") if isinstance(value, bytes) else int(value)
    return None

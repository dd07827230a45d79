"""The series sorter: which of a series' files make up its volume, and whether that is whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from medtta.data.io.dicom.completeness import Completeness
from medtta.data.io.dicom.files import discreetly, integer, text
from medtta.data.io.dicom.frames import (
    SAME_POSITION_MM,
    Frame,
    evenly_spaced,
    heights_of,
    why_not_parallel,
)
from medtta.data.io.dicom.instances import Instance
from medtta.data.io.dicom.kinds import LOCALISER
from medtta.data.io.dicom.stacking import sideways
from medtta.data.io.dicom.strays import strays_among
from medtta.data.io.dicom.versions import Versions
from medtta.errors import InputError

State = Literal["whole", "incomplete", "ambiguous", "unusable", "not a scan"]
Aside = Literal["localiser", "capture", "duplicate", "replaced"]

_EXPORT_AGAIN = "Export all of it or, if just these slices are wanted, convert them to NIfTI."
_ONE_VOLUME = "Keep one volume's files in a folder of their own, or convert with dcm2niix."


@dataclass(eq=False)
class SortedSeries:
    state: State = "whole"
    """More files could mend an `incomplete` series. An `ambiguous` one holds several volumes."""
    cause: str = ""
    """Why it is not whole, to follow a path. It quotes no header."""
    culprit: Path | None = None
    """The file that the cause is about, if it is about one."""
    frames: list[Frame] = field(default_factory=list, repr=False)
    """The volume's slices, in order."""
    set_aside: dict[Path, Aside] = field(default_factory=dict)
    counted: bool = False
    """Whether the headers' count of images proves that nothing more is to come."""
    number: int = 0
    description: str = field(default="", repr=False)

    @property
    def reason(self) -> str:
        """The cause as a sentence without a path."""
        if self.culprit:
            return f"One of its files: {self.cause}"
        return self.cause[:1].upper() + self.cause[1:]

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(frame.path for frame in self.frames))

    @property
    def slices(self) -> int:
        return len(self.frames)


class _NotWholeError(Exception):
    def __init__(self, state: State, cause: str, culprit: Path | None = None) -> None:
        self.state, self.cause, self.culprit = state, cause, culprit


def sort_series(
    files: Sequence[Path],
    *,
    by_arrival: bool = False,
    transfers: Sequence[object] = (),
    vouched: bool = False,
) -> SortedSeries:
    """Sort the files of one series. Pixels are read only where two files claim one place.

    With `by_arrival`, `files` is all that a scanner has sent, oldest first, repeats included,
    and `transfers` may name the association that brought each. Without those, a resend that
    starts with unchanged images counts as incomplete.
    With `vouched`, the files were found whole before, and are only put in order.
    """
    series = SortedSeries()
    log = list(zip(files, transfers or range(len(files)), strict=True))
    try:
        with discreetly(files[0].parent):
            try:
                _sort(series, log, by_arrival, vouched)
            except _NotWholeError as error:
                series.state, series.cause, series.culprit = error.state, error.cause, error.culprit
    except InputError as error:
        series.state, series.cause = "unusable", str(error).removeprefix(f"{files[0].parent}: ")
    return series


def _sort(
    series: SortedSeries, log: list[tuple[Path, object]], by_arrival: bool, vouched: bool
) -> None:
    read = {path: _instance(path) for path in dict(log)}
    strays = {} if vouched else strays_among(list(read.values()))
    if len(strays) == len(read):
        if by_arrival:
            raise _NotWholeError("not a scan", next(iter(strays.values())))
        strays = {}  # somebody asked for just these
    for stray, reason in strays.items():
        series.set_aside[stray.path] = "localiser" if reason == LOCALISER else "capture"
    log = [(path, transfer) for path, transfer in log if read[path] not in strays]
    images = [read[path] for path, _ in log]
    series.number = integer(images[-1].header, "SeriesNumber") or 0
    series.description = text(images[-1].header, "SeriesDescription")
    for image in images:
        if image.fault:
            raise _NotWholeError("unusable", image.fault, image.path)
    if not any(frame.placed for image in images for frame in image.frames):
        series.frames = _lone_picture(series, images, by_arrival)
        return
    if not all(frame.placed for image in images for frame in image.frames):
        raise _NotWholeError(
            "unusable", "some slices have no position. Export the original series."
        )
    if vouched:
        series.frames = frames = _in_order(images)
        _check_one_stack(frames, Completeness(frames, (), as_sent=False))
        return
    versions = Versions(images, [own for _, own in log]) if by_arrival else _by_creation(images)
    replaced = {one for version in versions.earlier for one in version}
    for image in set(images).difference(versions.latest):
        series.set_aside[image.path] = "replaced" if image in replaced else "duplicate"
    _judge(series, versions, {one.number for one in strays if one.number is not None}, by_arrival)


def _judge(series: SortedSeries, versions: Versions, strays: set[int], by_arrival: bool) -> None:
    series.frames = frames = _in_order(list(versions.latest))
    evidence = Completeness(frames, strays, as_sent=by_arrival)
    if missing := evidence.missing():
        remedy = "Send all of it again." if by_arrival else _EXPORT_AGAIN
        raise _NotWholeError("incomplete", f"the series is incomplete: {missing}. {remedy}")
    _check_one_stack(frames, evidence)
    for earlier in versions.earlier:
        _check_replaces(list(versions.latest), earlier, evidence.counted)
    series.counted = evidence.counted


def _instance(path: Path) -> Instance:
    try:
        return Instance.read(path)
    except InputError as error:
        raise _NotWholeError("unusable", str(error).removeprefix(f"{path}: "), path) from None


def _lone_picture(series: SortedSeries, images: list[Instance], by_arrival: bool) -> list[Frame]:
    """An image without a position, such as a radiograph."""
    last = images[-1]
    for image in set(images) - {last}:
        same = image.content == last.content
        if not (same or (by_arrival and image.uid == last.uid)):
            raise _NotWholeError(
                "ambiguous",
                "the series holds several images without a position. Export the original "
                "series, or give each image on its own.",
            )
        series.set_aside[image.path] = "duplicate" if same else "replaced"
    if len(last.frames) > 1:
        raise _NotWholeError("unusable", "its frames have no positions. Export it again.")
    return last.frames


def _by_creation(images: list[Instance]) -> Versions:
    """Files on disk have no order of arrival but the one that their headers give."""
    images = sorted(images, key=lambda image: (image.created, image.path))
    versions = Versions(images, range(len(images)))
    if not versions.corrections:
        return versions
    pairs = versions.corrections
    if damaged := {new for old, new in pairs if old.repeats(new)}:
        return _by_creation([image for image in images if image not in damaged])
    if not all("" < old.created < new.created for old, new in pairs):
        raise _NotWholeError(
            "ambiguous",
            "the series holds different images for the same position or number, as echoes or time "
            f"points do, and nothing shows that one replaces the other. {_ONE_VOLUME}",
        )
    last_replaced = max(old.created for old, _ in pairs)
    return Versions(images, [image.created > last_replaced for image in images])


def _in_order(images: list[Instance]) -> list[Frame]:
    frames = [frame for image in images for frame in image.frames]
    if cause := why_not_parallel(frames):
        raise _NotWholeError("ambiguous", cause)
    if len({text(image.header, "PatientID") for image in images}) > 1:
        raise _NotWholeError(
            "ambiguous", "the series' files name different patients. Keep each one's apart."
        )
    frames = [frames[place] for place in np.argsort(heights_of(frames))]
    places = 1 + np.count_nonzero(np.diff(heights_of(frames)) > SAME_POSITION_MM)
    echoes = {text(image.header, "EchoNumbers") for image in images}
    if places < len(frames) or len(echoes) > 1:
        raise _NotWholeError(
            "ambiguous",
            f"{len(frames)} images at {places} positions, so the series holds several echoes or "
            f"time points. {_ONE_VOLUME}",
        )
    return frames


def _check_one_stack(frames: list[Frame], evidence: Completeness) -> None:
    if len(frames) < 3:
        return
    heights, shifts = heights_of(frames), sideways(frames)
    straight = np.outer((heights - heights[0]) / np.ptp(heights), shifts[-1])
    if np.abs(shifts - straight).max() > max(0.5, 0.1 / min(frames[0].spacing or (1, 1))):
        raise _NotWholeError(
            "ambiguous", f"its slices are shifted sideways against one another. {_ONE_VOLUME}"
        )
    stated = min(frames[0].stated_gap or np.inf, frames[0].thickness)
    crowded = np.median(np.diff(heights)) < 0.6 * stated
    if not evidence.in_order and (crowded or not evenly_spaced(heights)):
        raise _NotWholeError(
            "ambiguous", f"it holds several stacks of slices that overlap. {_ONE_VOLUME}"
        )


def _check_replaces(latest: list[Instance], earlier: list[Instance], counted: bool) -> None:
    """A resend shows the same part of the body. With fewer slices, it must still reach as far."""
    new, old = ([frame for one in own for frame in one.frames] for own in (latest, earlier))
    now, before = np.split(heights_of(new + old), [len(new)])
    gap = np.ptp(now) / max(len(now) - 1, 1)
    if not counted and len(now) < len(before) and np.ptp(now) + 0.9 * gap < np.ptp(before):
        raise _NotWholeError(
            "incomplete",
            f"the corrected series is incomplete: it has {len(now)} slices to replace "
            f"{len(before)}. Send all of it again or, if it is meant to be shorter, send it "
            "as a new series.",
        )
    elsewhere = max(now.min(), before.min()) > min(now.max(), before.max()) + SAME_POSITION_MM
    if elsewhere and {one.uid for one in latest}.isdisjoint(one.uid for one in earlier):
        raise _NotWholeError(
            "ambiguous", f"it holds several stacks of slices that are numbered alike. {_ONE_VOLUME}"
        )

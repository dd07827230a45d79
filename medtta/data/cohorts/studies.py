"""The series of DICOM studies that a site asks for, as cases or as a case's channels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from medtta.data.io.dicom.channels import choose_channels
from medtta.data.io.listing import Entry, without_strays
from medtta.data.io.sources import ImageSource
from medtta.errors import InputError
from medtta.names import some_of


class Channels(NamedTuple):
    sources: tuple[ImageSource, ...]
    problem: str = ""
    """Why these are not the channels that the scan needs, so that it must fail."""


Scans = dict[Entry, Channels]


def chosen_series(entries: list[Entry], wanted: str, problems: list[str]) -> list[Entry]:
    """The images of the wanted DICOM series. Folders that have none are added to `problems`."""
    entries = without_strays(entries, [wanted])
    if not wanted:
        return entries
    chosen = [entry for entry in entries if entry.dicom and entry.dicom.matches(wanted)]
    served = {(entry.core, *entry.aliases)[-1] for entry in chosen}
    missed = [entry for entry in entries if (entry.core, *entry.aliases)[-1] not in served]
    _report_unmatched(missed, wanted, problems)
    return chosen


def as_channels(entries: list[Entry], wanted: Sequence[str], problems: list[str]) -> Scans:
    """A scan for each study that has any of the wanted series, named after the study's folder."""
    studies, others = defaultdict(list), []
    for entry in without_strays(entries, wanted):
        if entry.dicom:
            studies[entry.dicom.identity, entry.dicom.study].append(entry)
        else:
            others.append(entry)
    scans: list[tuple[Entry, str, Channels]] = []
    for study in studies.values():
        if found := next(_channels_in(study, wanted), None):
            scans.append((found[0], _common_name(study), found[1]))
        else:
            others += study
    _report_unmatched(others, f"[{', '.join(wanted)}]", problems)
    names = [name.casefold() for _, name, _ in scans]
    return {
        replace(first, name=name) if name and names.count(name.casefold()) == 1 else first: channels
        for first, name, channels in scans
    }


def _common_name(study: list[Entry]) -> str:
    columns = zip(*(entry.core.split("_") for entry in study), strict=False)
    return "_".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))


def _channels_in(study: list[Entry], wanted: Sequence[str]) -> Iterator[tuple[Entry, Channels]]:
    """The first channel's entry with all the channels; nothing if no series is wanted."""
    entries = {entry.dicom: entry for entry in study if entry.dicom}
    fitting = [entry for name in wanted for one, entry in entries.items() if one.matches(name)]
    if not fitting:
        return
    try:
        chosen = [entries[series] for series in choose_channels(wanted, list(entries))]
    except InputError as error:
        yield fitting[0], Channels((fitting[0].source,), str(error))
    else:
        yield chosen[0], Channels(tuple(entry.source for entry in chosen))


def _report_unmatched(entries: list[Entry], wanted: str, problems: list[str]) -> None:
    if missed := [f"{entry.source} ({entry.dicom or 'not DICOM'})" for entry in entries]:
        problems.append(f"`series: {wanted}` matches none of {some_of(missed)}.")

"""Pairing images with their labels as people name them. A doubtful pair is left unpaired."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from medtta.data.cohorts.structures import StructureFiles
from medtta.data.io.listing import Entry, list_images
from medtta.data.io.sources import ImageSource, Structures
from medtta.names import check_distinct, folded, without_role

Keys = Callable[[Entry], set[str]]


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, tuple[ImageSource, ImageSource]]
    """For each case, its prediction and its label."""
    unpaired: list[str]
    """Predictions without a label."""
    spare: list[str]
    """Labels without a prediction."""


def pair_masks(
    predictions: str | Path, labels: str | Path, structures: Collection[str] = ()
) -> Pairing:
    """Pair two folders or globs of masks. Two single files are a pair, whatever their names.

    Where the files are named after `structures`, those of one case are one mask.
    """
    locations = Path(predictions), Path(labels)
    left, right = (_without_series(list_images(location)) for location in locations)
    check_distinct((entry.name, entry.source) for entry in left)
    single = [location.is_file() for location in locations]
    sides = StructureFiles(locations[0], left), StructureFiles(locations[1], right)
    if not all(single) and any(side.several_of(structures) for side in sides):
        left, right = (side.as_cases(structures) for side in sides)
        single = [
            one or side.is_one_case(structures) for one, side in zip(single, sides, strict=True)
        ]
    if all(single) and len(left) == len(right) == 1:
        partners = {left[0]: right[0]}
    else:
        partners = pair(_without_scans(left), _without_scans(right))
    pairs = {one.name: (one.source, other.source) for one, other in partners.items()}
    left, right = _without(left, partners), _without(right, partners)
    for one, (parts, used) in gather_structures(left, right).items():
        pairs[one.name] = one.source, parts
        left, right = _others(left, [one]), _others(right, used)
    for other, (parts, used) in gather_structures(right, left).items():
        pairs[other.name] = parts, other.source
        left, right = _others(left, used), _others(right, [other])
    return Pairing(dict(sorted(pairs.items())), [e.name for e in left], [e.name for e in right])


def pair(left: Sequence[Entry], right: Sequence[Entry]) -> dict[Entry, Entry]:
    """Match by ever looser rules, each time only where one entry on each side has the key."""
    partners: dict[Entry, Entry] = {}
    taken: set[Entry] = set()
    for left_keys, right_keys in _RULES:
        lefts, rights = _by_unique_key(left, left_keys), _by_unique_key(right, right_keys)
        for key in sorted(lefts.keys() & rights.keys()):
            if not taken & {lefts[key], rights[key]}:
                partners[lefts[key]] = rights[key]
                taken |= {lefts[key], rights[key]}
    return partners


def gather_structures(
    wholes: Sequence[Entry], parts: Sequence[Entry]
) -> dict[Entry, tuple[Structures, list[Entry]]]:
    """Collect files named `<case>_<structure>` or `<case>/<structure>` under their case."""
    owners = _by_unique_key(wholes, lambda entry: {folded(entry.name), *_cores(entry)})
    found: dict[Entry, list[tuple[str, Entry]]] = defaultdict(list)
    for part in parts:
        splits = [(case, rest) for case, rest in _splits(part.name) if case in owners]
        # After `case1`, a number is more likely another case than a structure.
        if splits and not splits[0][1][0].isdigit() and not isinstance(part.source, Structures):
            found[owners[splits[0][0]]].append((splits[0][1], part))
    return {
        whole: (Structures(tuple((name, e.source) for name, e in named)), [e for _, e in named])
        for whole, named in found.items()
    }


def _without_series(entries: list[Entry]) -> list[Entry]:
    """Beside SEG or RTSTRUCT files, DICOM images are the scans on which those were drawn."""
    if not any(entry.dicom and entry.dicom.is_label for entry in entries):
        return entries
    return [e for e in entries if not e.dicom or e.dicom.is_label or not e.dicom.modality]


def _without_scans(entries: list[Entry]) -> list[Entry]:
    """Beside `case1_seg`, a plain `case1` is the scan."""
    labelled = {without_role(entry.name) for entry in entries if entry.is_label}
    return [entry for entry in entries if entry.is_label or not _cores(entry) & labelled]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Every way to read a name as case and structure, the longest case first."""
    words = folded(name).split("_")
    for cut in range(len(words) - 1, 0, -1):
        yield "_".join(words[:cut]), "_".join(words[cut:])


def _by_unique_key(entries: Sequence[Entry], keys: Keys) -> dict[str, Entry]:
    holders = defaultdict(list)
    for entry in entries:
        for key in keys(entry) - {""}:
            holders[key].append(entry)
    return {key: group[0] for key, group in holders.items() if len(group) == 1}


def _without(entries: list[Entry], partners: dict[Entry, Entry]) -> list[Entry]:
    return _others(entries, [*partners, *partners.values()])


def _others(entries: list[Entry], used: list[Entry]) -> list[Entry]:
    excluded = set(used)
    return [entry for entry in entries if entry not in excluded]


def _plain(entry: Entry) -> set[str]:
    return {without_role(entry.name)}


def _cores(entry: Entry) -> set[str]:
    names = (entry.name, entry.name.removesuffix("_0000"), entry.core)
    return {without_role(name) for name in names}


def _aliases(entry: Entry) -> set[str]:
    return {without_role(alias) for alias in entry.aliases}


def _series(entry: Entry) -> set[str]:
    return set(entry.dicom.series) if entry.dicom else set()


def _frame(entry: Entry) -> set[str]:
    return {entry.dicom.frame_of_reference} if entry.dicom else set()


_RULES: tuple[tuple[Keys, Keys], ...] = (
    (_series, _series),
    (lambda entry: {entry.name},) * 2,
    (lambda entry: {folded(entry.name)},) * 2,
    (_plain, _plain),
    (_cores, _cores),
    (_aliases, _plain),
    (_plain, _aliases),
    (_frame, _frame),
)

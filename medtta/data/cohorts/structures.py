"""Telling cases from structures, among masks that are saved as a file for each structure."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from medtta.data.io.formats.suffixes import stem_of
from medtta.data.io.labels import read_mask
from medtta.data.io.listing import Entry, list_images
from medtta.data.io.numbering import Ignored
from medtta.data.io.sources import Structures
from medtta.errors import InputError
from medtta.names import names_a_role, some_of, without_role

log = logging.getLogger(__name__)

Reading = tuple[str, str]
"""A case and a structure. The case is empty where the folder that was given is the case."""

_SEPARATOR = re.compile(r"[\s._-]+")


class StructureFiles:
    """The masks of one side, and every way in which their paths could name a structure."""

    def __init__(self, location: Path, entries: list[Entry]) -> None:
        self._root = next(path for path in (location, *location.parents) if path.is_dir())
        self._readings = {entry: list(self._readings_of(entry)) for entry in entries}

    def several_of(self, structures: Collection[str]) -> bool:
        """Files that all have one structure's name, such as `case1_liver`, may be label maps."""
        return len({without_role(name) for _, name in self._chosen(structures).values()}) > 1

    def is_one_case(self, structures: Collection[str]) -> bool:
        return {case for case, _ in self._chosen(structures).values()} == {""}

    def as_cases(self, structures: Collection[str]) -> list[Entry]:
        """The entries, with the structures of each case joined into one."""
        chosen = self._chosen(structures)
        parts = defaultdict(list)
        for entry, (case, name) in chosen.items():
            parts[case or self._root.absolute().name].append((name, entry.source))
        joined = [Entry(case, Structures(tuple(named)), case) for case, named in parts.items()]
        return [*joined, *(entry for entry in self._readings if entry not in chosen)]

    def recurring(self, *, in_folders: bool) -> dict[str, Entry]:
        """One file for each name, if the cases share two or more names that could be structures."""
        cases: dict[str, dict[str, Entry]] = defaultdict(dict)
        for entry, readings in self._readings.items():
            if in_folders:
                likely = [(case, name) for case, name in readings[:1] if case]
            else:
                likely = [(c, name) for c, name in readings if _numbered(c) and not _numbered(name)]
            for case, name in likely[:1]:
                if not names_a_role(name):
                    cases[case][name] = entry
        words = [{name for name in names if not _numbered(name)} for names in cases.values()]
        shared = words if len(words) == 1 else (a & b for a, b in combinations(words[:50], 2))
        if not any(len(names) > 1 for names in shared):
            return {}
        return {name: entry for names in cases.values() for name, entry in names.items()}

    def _chosen(self, structures: Collection[str]) -> dict[Entry, Reading]:
        """Read by the structures' names, and by those of the other files of the same cases."""
        known = {without_role(name) for name in structures}
        found = self._first_readings(known)
        cases = {case for case, _ in found.values()}
        for entry, readings in self._readings.items():
            for case, name in readings[:1] if entry in found else readings:
                # After `case1`, a number is more likely another case than a structure.
                if case in cases and not name[0].isdigit():
                    known.add(without_role(name))
        return self._first_readings(known)

    def _first_readings(self, known: set[str]) -> dict[Entry, Reading]:
        return {
            entry: reading
            for entry, readings in self._readings.items()
            if (reading := next((one for one in readings if without_role(one[1]) in known), None))
        }

    def _readings_of(self, entry: Entry) -> Iterator[Reading]:
        """As `case/structure`, as `structure/case`, and as `case_structure`."""
        if not isinstance(entry.source, Path):
            return
        stem = stem_of(entry.source)
        parents = entry.source.relative_to(self._root).parts[:-1]
        folders = [folder for folder in parents if not names_a_role(folder)]
        if folders:
            stem = re.sub(rf"^{re.escape(folders[-1])}{_SEPARATOR.pattern}(?=.)", "", stem)
        yield "_".join(folders), stem
        if folders:
            yield "_".join([*folders[:-1], stem]), folders[-1]
        for separator in _SEPARATOR.finditer(stem):
            head, tail = stem[: separator.start()], stem[separator.end() :]
            if head and tail:
                yield "_".join([*folders, head]), tail


def evident_structures(predictions: Path, labels: Path, ignored: Ignored) -> list[str]:
    """The structures, if on both sides each case is a folder of binary masks with the same names.

    Names like `case1_left` and `case1_right` could as well be cases, so they get only a warning.
    """
    if predictions.is_file() or labels.is_file():
        return []
    sides = [StructureFiles(path, list_images(path, problems=[])) for path in (predictions, labels)]
    for in_folders in (True, False):
        predicted, true = (side.recurring(in_folders=in_folders) for side in sides)
        files = predicted | true if predicted and true else {}
        names = sorted(name for name, entry in files.items() if _is_binary(entry, ignored))
        if len(names) > 1 and in_folders:
            log.info(
                "Each folder is read as one case, with the structures %s. If each file is a case, "
                "name its class, as in --class 1=organ.",
                some_of(names),
            )
            return [name for name in names if name not in ignored]
        if len(names) > 1:
            log.warning(
                "Each file is scored as a case. If %s are structures, name them with --class.",
                some_of(names),
            )
    return []


def _numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_binary(entry: Entry, ignored: Ignored) -> bool:
    with suppress(InputError):
        return read_mask(entry.source, ignored=ignored).values() in ([], [1])
    return False

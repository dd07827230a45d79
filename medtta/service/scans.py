"""The cases that a command's SCAN arguments stand for."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from medtta.data.cohorts.case import Case
from medtta.data.cohorts.folders import file_cases
from medtta.data.cohorts.manifest import is_manifest
from medtta.data.cohorts.sites import sites_in, survey
from medtta.data.io.formats.suffixes import READABLE, is_dicom
from medtta.errors import InputError
from medtta.names import check_distinct, checked_name, some_of

logger = logging.getLogger(__name__)


def path_argument(path: str | Path, argument: str) -> Path:
    # An unset shell variable would otherwise stand for the working folder.
    if not str(path).strip():
        raise InputError(f"{argument} is empty. Give a path.")
    full = Path(path).expanduser().absolute()
    return full.resolve() if full.name == ".." else full


def find_scans(paths: Sequence[Path], is_output: Callable[[Path], bool]) -> list[Case]:
    """Cases without site or label, in the order given; those of one folder in name order.

    Files for which `is_output` holds are left out, since masks look just like scans.
    """
    places = {path: place for place, path in enumerate(dict.fromkeys(paths))}
    found: list[tuple[int, Case]] = []
    folders: dict[Path, list[Path]] = defaultdict(list)
    for path, place in places.items():
        if path.is_file() and not is_manifest(path):
            folders[path.parent].append(path)
        else:
            found += [(place, case) for case in _listed(path)]
    for files in folders.values():
        for case in _joined(files):
            found.append((min(places[file] for file in case.image_files if file in places), case))
    found.sort(key=lambda pair: pair[0])
    cases, outputs = [], []
    for case in {case.images: case for _, case in found}.values():
        if all(map(is_output, case.image_files)):
            outputs.append(str(case.images[0]))
        else:
            name = checked_name(case.name, "case name")
            cases.append(replace(case, site="", name=name, label=None))
    if outputs:
        logger.info("Left out, since medtta wrote them: %s.", some_of(outputs, 3))
    if not cases:
        raise InputError("There is no scan to segment. Give a scan's file, or a folder of scans.")
    check_distinct((case.name, case.images[0]) for case in cases)
    return cases


def _listed(path: Path) -> list[Case]:
    """A folder, glob or manifest is read as a run reads its sites."""
    cases = []
    for name, spec in sites_in(path).items():
        found = survey(name, spec)
        cases += found.cases
        for problem in found.problems:
            if not problem.endswith("scored."):  # missing labels do not matter here
                logger.warning("%s", problem)
    return cases


def _joined(files: list[Path]) -> list[Case]:
    cases = file_cases(files)
    used = {file for case in cases for file in case.image_files}
    if unused := [str(file) for file in files if file not in used]:
        raise InputError(
            f"{some_of(unused)}: not a scan, which is an image in {READABLE}. "
            "Convert it or leave it out, or give the folder instead of its files."
        )
    if any(map(is_dicom, used.intersection(files))):
        _refuse_parts_of_series(files[0].parent, used)
    return cases


def _refuse_parts_of_series(folder: Path, given: set[Path]) -> None:
    """Viewers open a whole series from any one of its files, so users expect that here too."""
    for series in file_cases([*given.union(filter(Path.is_file, folder.glob("[!.]*")))]):
        files = series.image_files
        if 0 < (number := len(given.intersection(files))) < len(files):
            raise InputError(
                f"{folder}: only {number} of the {len(files)} files of {series.name} were given. "
                "Give them all, or the folder."
            )

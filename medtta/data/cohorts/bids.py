"""A cohort in the Brain Imaging Data Structure."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from medtta.config.sites import SiteSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.folders import labelled
from medtta.data.cohorts.studies import Channels, Scans
from medtta.data.cohorts.table import read_table
from medtta.data.io.formats.suffixes import NIFTI, stem_of, suffix_of
from medtta.data.io.listing import Entry, list_images
from medtta.errors import InputError
from medtta.names import some_of


def is_bids(path: Path) -> bool:
    described = (path / "dataset_description.json").exists() or (path / "participants.tsv").exists()
    return described and any(path.glob("sub-*"))


def bids_cases(root: Path, spec: SiteSpec, problems: list[str]) -> list[Case]:
    """The scans of the wanted suffixes, with their sites and with labels from derivatives/."""
    patterns = ("sub-*/*/sub-*", "sub-*/ses-*/*/sub-*")
    named = sorted(file for pattern in patterns for file in root.glob(pattern))
    files = [file for file in named if suffix_of(file) in NIFTI]
    if not files and (others := [file.name for file in named if file.suffix != ".json"]):
        problems.append(f"in a BIDS folder only NIfTI is supported, not {some_of(others)}.")
    suffixes = {_suffix(file) for file in files}
    spellings = {suffix.casefold(): suffix for suffix in suffixes}
    wanted = [spellings.get(name.casefold(), "") for name in spec.wanted_series or suffixes]
    if suffixes and (not all(wanted) or len(wanted) > max(len(spec.wanted_series), 1)):
        raise InputError(
            f"{root}: holds scans with the suffixes {', '.join(sorted(suffixes))}. "
            "Choose one of them, or one for each channel, with the site's key `series`."
        )
    scans = _scans([file for file in files if _suffix(file) in wanted], wanted)
    labels = [
        replace(label, core=label.name)
        for label in _labels(
            spec.labels or root / "derivatives", problems, optional=not spec.labels
        )
        if not suffixes.difference(wanted) & set(label.name.split("_"))
    ]
    found = labelled(list(scans), labels, problems)
    sites = participant_sites(root)
    cases = []
    for scan, (sources, problem) in scans.items():
        subject = scan.name.partition("_")[0]
        site = sites.get(subject, "")
        cases.append(Case(site, scan.name, subject, sources, found.get(scan), problem=problem))
    return cases


def _scans(files: list[Path], suffixes: list[str]) -> Scans:
    """Files whose names differ only in these suffixes are the channels of one scan."""
    if len(suffixes) < 2:
        return {_entry(file): Channels((file,)) for file in files}
    groups = defaultdict(list)
    for file in sorted(files, key=lambda file: suffixes.index(_suffix(file))):
        groups[_entry(file).core].append(file)
    problem = f"needs one file for each of {', '.join(suffixes)}, named alike but for that suffix."
    return {
        _entry(own[0]): Channels(tuple(own), "" if list(map(_suffix, own)) == suffixes else problem)
        for own in groups.values()
    }


def participant_sites(root: Path) -> dict[str, str]:
    """Each subject's site, where participants.tsv has a column for it."""
    table = root / "participants.tsv"
    if not table.exists():
        return {}
    rows = read_table(table, "participant_id".__eq__, "participant_id").values()
    sites = {
        row["participant_id"]: row.get("site") or row.get("institution_id", "") for row in rows
    }
    return {subject: site for subject, site in sites.items() if site != "n/a"}


def _suffix(file: Path) -> str:
    return stem_of(file).rpartition("_")[2]


def _entry(file: Path) -> Entry:
    """Labels repeat a scan's name, with or without its suffix."""
    name = stem_of(file)
    return Entry(name, file, core=name.rpartition("_")[0])


def _labels(location: Path, problems: list[str], *, optional: bool) -> list[Entry]:
    """Unless the user chose them, only derivatives named as masks: others are processed scans."""
    if optional and not location.exists():
        return []
    entries = list_images(location, problems=[] if optional else problems)
    files = [entry.source for entry in entries if isinstance(entry.source, Path)]
    return [
        _entry(file)
        for file in files
        if not optional or any(word in file.name.lower() for word in ("seg", "mask", "manual"))
    ]

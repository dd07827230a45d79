"""Every method at its defaults, alone and with source scans, on one network for each of five tasks.

MEDTTA_DATA=... python benchmarks/leaderboard.py [--only heart_unet]

Scores are cached under --out, so several processes can share the work. Delete those whose code has
changed.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from entries import SOURCE, Entry, cell, scores
from studies import harmed, print_table

from medtta.adapter.registry import METHODS

STUDIES = ("abdomen_unet", "cord", "heart_unet", "prostate_monai", "polyp_smp")
ENTRIES = {f"`{name}`": Entry(name) for name in METHODS}
ENTRIES["`tsd`, `steady: false`"] = Entry("tsd", {"steady": False})


def both_ways(entry: Entry) -> tuple[Entry, Entry]:
    """A method that takes nothing from source scans is run once."""
    return entry, replace(entry, with_source=bool(entry.resolved.wanted_calibration()))


def summary(tables, sources):
    """Mean Dice, cases harmed and plain passes. A study that it refuses counts as unadapted."""
    ran = [(own, source) for own, source in zip(tables, sources, strict=True) if len(own)]
    if not ran:
        return -1, ["refused", "", ""]
    pairs = zip(tables, sources, strict=True)
    dice = fmean((own if len(own) else source)["dice"].mean() for own, source in pairs)
    cost = fmean(own["seconds"].sum() / source["seconds"].sum() for own, source in ran)
    mark = "*" * (len(ran) < len(tables))
    harm = sum(harmed(own["dice"], source["dice"]) for own, source in ran)
    return dice, [f"{dice:.1f}{mark}", str(harm), f"{cost:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/entries"))
    parser.add_argument("--only", choices=STUDIES, help="compute this study, and print nothing")
    arguments = parser.parse_args()
    out, studies = arguments.out, [arguments.only] if arguments.only else STUDIES
    sources = [scores(study, SOURCE, out) for study in studies]
    ranked = []
    for title, entry in ENTRIES.items():
        alone, helped = ([scores(s, way, out) for s in studies] for way in both_ways(entry))
        (dice, first), (_, second) = (summary(tables, sources) for tables in (alone, helped))
        cells = [cell(*pair) for pair in zip(alone, sources, strict=True)]
        ranked.append((dice, [title, *first, *second], [title, *cells]))
    if not arguments.only:
        _, rows, by_study = zip(*sorted(ranked, reverse=True), strict=True)
        header = ["Method", "Alone", "Harmed", "Cost", "With source scans", "Harmed", "Cost"]
        print_table(header, rows, "leaderboard")
        print_table(["Alone", *STUDIES], by_study, "leaderboard_studies")


if __name__ == "__main__":
    main()

"""The tables that panel.py prints. Dice is in points."""

from itertools import product

import pandas as pd
from panel_studies import CALIBRATED
from studies import HARM, dice_and_harm, print_table

CASE = ["group", "organ", "study", "site", "case", "picture"]
HEADINGS = {"auto": ["`auto`, alone", "Worst"], CALIBRATED: ["With source scans", "Its worst"]}


def show(rows: pd.DataFrame) -> None:
    rows = rows.reset_index(drop=True).assign(flagged=lambda table: table["unsuitable"] != "")
    columns = ["dice", "flagged", "voxels"]
    cases = 100 * rows.groupby([*CASE, "method"])[columns].mean().unstack("method")
    for group, table in cases.groupby("group", sort=False):
        print(f"\n{group}\n")
        {"wrong": _wrong, "empty": _empty}.get(group, _scores)(table.dropna(axis=1, how="all"))
    stress = cases.query("group not in ('panel', 'strangers', 'wrong')")
    for title, table in (("panel", cases.query("group == 'panel'")), ("stress set", stress)):
        for (picture, own), method in product(table.groupby("picture"), HEADINGS):
            if ("dice", method) in own:
                change = (own["dice", method] - own["dice", "source"]).dropna()
                good = own[own["dice", method] > 70]
                print(
                    f"{title}, {method}, {len(change)} {'pictures' if picture else 'volumes'}: "
                    f"{(change < -HARM).sum()} harmed, worst {change.min():.1f}; "
                    f"{(good['flagged', method] > 0).sum()} of the {len(good)} above 70 are flagged"
                )


def _scores(cases: pd.DataFrame) -> None:
    group = cases.index.unique("group")[0]
    methods = [method for method in HEADINGS if ("dice", method) in cases]
    parts = cases["dice"].groupby("site" if group == "lesions" else "study")
    lines, means = [], parts.mean().mean()
    for name, dice in parts:
        lines.append([f"{name} ({len(dice)})", f"{dice['source'].mean():.1f}"])
        for method in methods:
            own, source = dice[method], dice["source"]
            lines[-1] += [dice_and_harm(own, source), f"{(own - source).min():z.1f}"]
    header, last = ["Study (cases)", "Unadapted"], ["mean", f"{means['source']:.1f}"]
    for method in methods:
        header += HEADINGS[method]
        last += [f"{means[method]:.1f}", ""]
    print_table(header, [*lines, last], group)


def _empty(cases: pd.DataFrame) -> None:
    marked = (cases["voxels"] / 100).groupby("study").sum().round().astype(int)
    rows = [[name, *map(str, row)] for name, row in marked.iterrows()]
    print_table(["Voxels marked", *marked], rows, "empty")


def _wrong(cases: pd.DataFrame) -> None:
    flagged = cases["flagged"][CALIBRATED] > 0
    groups = flagged.groupby(["study", "site"])
    counts = groups.sum().astype(str) + " of " + groups.size().astype(str)
    table = counts.unstack(fill_value="–")
    print_table(["Flagged", *table], [[name, *row] for name, row in table.iterrows()], "wrong")
    print(f"\nIn all, {flagged.sum()} of {len(flagged)}.")

"""Commissioning the demo's model for one site, as if somebody had labelled a single scan there."""

from pathlib import Path

import pandas as pd

from medtta.commissioning.command import commission
from medtta.evaluation.tables import write_table
from medtta.names import BASELINE
from medtta.report.results import load_results
from medtta.runs.study import run

SITE = "surface_coil"


def commission_demo(config: Path, steps: int) -> str:
    """Call it after the demo's run, whose Dice it compares with. Returns what to print."""
    folder = config.parent
    first, *others = sorted((folder / "data" / SITE / "images").iterdir())
    images = [file.relative_to(folder).as_posix() for file in (first, *others)]
    labels = [images[0].replace("/images/", "/labels/")] + [""] * len(others)
    write_table(pd.DataFrame({"image": images, "label": labels}), folder / "one_label.csv")
    sites = {SITE: folder / "one_label.csv"}
    result = commission(config, out=folder / "commissioned", sites=sites, steps=steps)[SITE]

    sites = {SITE: folder / "data" / SITE}
    after = run(result.config, sites=sites, out=folder / "commissioned-run", overwrite=True)
    before = load_results(folder / "run")
    dice = [
        100 * rows[rows["case"] != first.name.partition(".")[0]].groupby("method")["dice"].mean()
        for rows in (before.scores[before.scores["site"] == SITE], after.scores)
    ]
    return (
        f"{result}\n\nTrue Dice on the {len(others)} scan(s) whose labels it was not given: "
        f"{dice[0][BASELINE]:.1f} unadapted, {dice[1][after.methods[-1]]:.1f} commissioned."
    )

"""Running the four cross-site benchmarks, and tabulating them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import medtta
from medtta.report.results import Results

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
BENCHMARKS = ("prostate", "prostate_monai", "cord", "breast")
HARM = 2  # Dice points
PANEL = (
    *("abdomen_strong", "abdomen_unet", "breast", "cord", "heart_dynunet", "heart_strong"),
    *("heart_unet", "polyp_smp", "prostate", "prostate_monai", "prostate_strong"),
)


def run(benchmark: str, methods: Sequence[Any], out: Path, **overrides: Any) -> Results:
    """Resumes from what `out` already holds, so remove it after changing a method's code."""
    overrides |= {"methods": list(methods), "report.pictures": False}
    return medtta.run(ROOT / "configs" / f"{benchmark}.yaml", out=out, overrides=overrides)


def case_dice(results: Results) -> pd.DataFrame:
    """Dice in points: a row for each case, a column for each method."""
    return 100 * results.scores.pivot_table("dice", ["site", "case"], "method", sort=False)


def cell(dice: pd.DataFrame, method: str) -> str:
    """Mean Dice, with the number of cases harmed."""
    if method not in dice:
        return "refused"
    harmed = (dice[method] < dice["source"] - HARM).sum()
    return f"{dice[method].mean():.1f}" + ("" if method == "source" else f" ({harmed})")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], name: str = "") -> None:
    """A table with a name is also kept in `results/`, from which the manual takes it."""
    if name:
        pd.DataFrame(rows, columns=header).to_csv(RESULTS / f"{name}.csv", index=False)
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")

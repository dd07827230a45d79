"""What the benchmarks share: the panel's studies, Dice, and tables that record their commit."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
HARM = 2  # Dice points
PANEL = (
    *("abdomen_strong", "abdomen_unet", "breast", "cord", "heart_dynunet", "heart_strong"),
    *("heart_unet", "polyp_smp", "prostate", "prostate_monai", "prostate_strong"),
)


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


# Asked at the start, since the checkout may move on during a long benchmark.
COMMIT = _git("rev-parse", "--short", "HEAD").strip() or "unknown"
COMMIT += ", with changes" if _git("status", "--porcelain", "medtta") else ""


def config_file(study: str) -> Path:
    return Path(os.environ["MEDTTA_DATA"], "studies", f"{study}.yaml")


def dice_of(a: np.ndarray, b: np.ndarray) -> float:
    """Of two boolean masks, in points. Two empty ones agree."""
    return 200 * (a & b).sum() / n if (n := a.sum() + b.sum()) else 100


def harmed(dice: pd.Series, source: pd.Series) -> int:
    return int((dice - source < -HARM).sum())


def dice_and_harm(dice: pd.Series, source: pd.Series) -> str:
    """Mean Dice, with the number of cases harmed."""
    return f"{dice.mean():.1f} ({harmed(dice, source)})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], name: str = "") -> None:
    """A table with a name is also kept in `results/`, with its commit, for the manual."""
    if name:
        table = pd.DataFrame(rows, columns=header).to_csv(index=False, lineterminator="\n")
        (RESULTS / f"{name}.csv").write_text(f"{table}# Measured at commit {COMMIT}.\n", "utf-8")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")

"""What can be said of a run without labels: which cases to look at first."""

import pandas as pd

from medtta.evaluation.comparison import GAP
from medtta.evaluation.display import Table
from medtta.evaluation.summary import CASE, last_round, method_order
from medtta.names import BASELINE

QUALITY_RULE = "Quality needs no labels. It ranks cases for review, higher being better."


def final_cases(cases: pd.DataFrame) -> pd.DataFrame:
    """A row per method and case: the first seed's, from the last round."""
    return last_round(cases[cases["seed"] == cases["seed"].iloc[0]])


def volume_columns(cases: pd.DataFrame) -> list[str]:
    return [name for name in cases if name.startswith("volume_") and name != "volume_unit"]


def review_list(cases: pd.DataFrame) -> pd.DataFrame:
    """Each method's cases from the lowest quality up, failures first, beside `source`'s volume.

    `volume` is the sum over classes, and `volume_change` a fraction of `source_volume`.
    """
    final = final_cases(cases)
    final = final.assign(volume=final[volume_columns(final)].sum(axis=1, min_count=1))
    unadapted = final.loc[final["method"] == BASELINE, [*CASE, "volume"]]
    final = final.merge(unadapted.rename(columns={"volume": "source_volume"}), how="left")
    growth = final["volume"] - final["source_volume"]
    final["volume_change"] = (growth / final["source_volume"]).mask(growth == 0, 0.0)
    return final.sort_values("quality", kind="stable", na_position="first").reset_index(drop=True)


def review_table(cases: pd.DataFrame) -> Table:
    """A line per method, for a run in which no case has a score."""
    review = review_list(cases)
    rows = []
    for method in method_order(cases["method"]):
        made = review[(review["method"] == method) & (review["status"] != "failed")]
        decisions = made["decision"].map(decision).value_counts()
        rows.append(
            [
                method,
                ", ".join(f"{count} {name}" for name, count in decisions.items()) or GAP,
                str(len(made)),
                quality(made["quality"].median()),
                quality(made["quality"].min()),
            ]
        )
    header = ["method", "decisions", "masks", "median quality", "lowest quality"]
    title = "Masks and their quality (no case was scored against a label)"
    return Table(title, header, rows, [QUALITY_RULE], labels=2)


def decision(name: str) -> str:
    """A decision in cases.csv, for a reader who does not know that `source` means unadapted."""
    return "not adapted" if name == BASELINE else name


def quality(value: float) -> str:
    return GAP if pd.isna(value) else f"{value:.2f}"

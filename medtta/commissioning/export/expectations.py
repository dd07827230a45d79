"""The Dice to expect of the chosen candidate, from the best evidence that there is."""

from typing import Literal

import pandas as pd
from pydantic import BaseModel

from medtta.commissioning.roles import FEWEST_KEPT_ASIDE, FOLDS
from medtta.report.review import ABOVE, BELOW


class Expectation(BaseModel):
    """Of one structure, from 0 to 1."""

    structure: str
    basis: Literal["kept aside", "labels", "estimate"]
    patients: int
    mean: float
    low: float
    high: float
    """With labels, the range over patients. Without, the likely range of the site's mean."""
    bound: float | None = None
    """A new patient's Dice is at least this, with probability `bound_level`."""
    bound_level: float | None = None


def expectations(evidence: pd.DataFrame, kept_aside: pd.DataFrame) -> list[Expectation]:
    """Both tables hold the chosen candidate's rows alone."""
    return [
        _expectation(str(name), rows, kept_aside[kept_aside["structure"] == name])
        for name, rows in evidence.groupby("structure", sort=False)
    ]


def conformal_bound(scores: pd.Series) -> tuple[float | None, float | None]:
    """A new score falls below the k-th lowest of n with probability k / (n + 1) at most."""
    rank = (len(scores) + 1) // (FEWEST_KEPT_ASIDE + 1)
    if not rank:
        return None, None
    return scores.nsmallest(rank).max(), 1 - rank / (len(scores) + 1)


def _expectation(name: str, rows: pd.DataFrame, aside: pd.DataFrame) -> Expectation:
    # Healthy patients with an empty mask score 1, which says nothing about outlines.
    unseen, labelled = (
        _by_patient(t.query("volume > 0 or dice < 1"), "dice") for t in (aside, rows)
    )
    scores = unseen if len(unseen) >= FOLDS else labelled
    if len(scores) >= FOLDS:
        basis, low, high = "kept aside" if scores is unseen else "labels", min(scores), max(scores)
    else:
        basis, scores = "estimate", _by_patient(rows.fillna({"estimate": 0}), "estimate")
        low, high = max(scores.mean() - BELOW, 0), min(scores.mean() + ABOVE, 1)
    bound, level = conformal_bound(unseen)
    figures = {"mean": scores.mean(), "low": low, "high": high, "bound": bound}
    return Expectation.model_validate(
        {"structure": name, "basis": basis, "patients": len(scores), "bound_level": level} | figures
    )


def _by_patient(rows: pd.DataFrame, column: str) -> pd.Series:
    return rows.groupby("patient")[column].mean().dropna()

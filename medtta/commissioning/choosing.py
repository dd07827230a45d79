"""Choosing a candidate from the evidence, and what that evidence lets one expect of it.

The evidence has a row for each candidate, case and structure. Its columns are `contender`, `case`,
`structure`, `patient`, `estimate`, `volume` and `dice`. `dice` is NaN unless the case has a label
that the row's network did not learn from, and that does not leave the structure out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from medtta.commissioning.fine_tuning import TUNED
from medtta.commissioning.roles import FOLDS
from medtta.names import BASELINE
from medtta.quality.fine_tuned import Reliance
from medtta.report.page import counted

DEFAULT = "auto"
_CONFIDENCE = 0.9  # one-sided, that a gain on labels is no accident of these patients
_LEAST_GAIN = 0.005
_NOISE = 0.05  # estimates this close could as well be the other way round
_MOST_RESIZED = 2
_ESTIMATE_SPREAD = 0.25  # one patient's estimate is seldom further above the true Dice


class Choice(NamedTuple):
    label: str
    reason: str


@dataclass(frozen=True)
class PairedGains:
    """One candidate against another, patient by patient."""

    by_labels: pd.Series
    by_estimate: pd.Series
    estimate_bias: float
    """How far the other's estimate lies above its Dice, where there are labels; 0 if nowhere."""
    resized: bool
    """Whether a structure's total volume over the site was halved or doubled."""

    @classmethod
    def of(
        cls, evidence: pd.DataFrame, label: str, other: str = DEFAULT, *, taught: bool = False
    ) -> "PairedGains":
        """Unless labels `taught` it, a structure that it alone draws counts against it.

        An absent structure's estimate is 0, so a false lesion would otherwise be a large gain.
        """
        rows = evidence.set_index(["contender", "patient", "case", "structure"]).sort_index()
        ours, theirs = rows.loc[label].align(rows.loc[other], join="inner")
        new = (theirs["volume"] == 0) & (not taught)
        ours = ours.assign(estimate=ours["estimate"].mask(new, -ours["estimate"]))
        cases = [one.groupby(["patient", "case"]).mean() for one in (ours, theirs)]
        gains = (cases[0] - cases[1]).groupby("patient").mean()
        volumes = [one.groupby("structure")["volume"].sum() for one in (ours, theirs)]
        resized = (np.maximum(*volumes) > _MOST_RESIZED * np.minimum(*volumes)).any()
        drawn = rows.loc[other].query("volume > 0 or dice < 1")
        estimate_bias = np.fmax((drawn["estimate"] - drawn["dice"]).mean(), 0)
        return cls(gains["dice"].dropna(), gains["estimate"].dropna(), estimate_bias, bool(resized))


def has_something_to_learn(evidence: pd.DataFrame) -> bool:
    """A network that learns from its own masks only hardens its mistakes."""
    return bool(PairedGains.of(evidence, DEFAULT, BASELINE).by_estimate.mean() > _LEAST_GAIN)


def reliance_from(evidence: pd.DataFrame) -> Reliance:
    """How far the guard should rely on a network that has learnt these cases' labels."""
    rows = evidence[evidence["contender"] == BASELINE].dropna(subset="dice")
    overrated = (rows["estimate"] - rows["dice"]).where(rows["volume"] > 0).groupby(rows["patient"])
    by_chance = max(_ESTIMATE_SPREAD / rows["patient"].nunique() ** 0.5, _NOISE)
    return "high" if overrated.mean().mean() > by_chance else "medium"


def choose(evidence: pd.DataFrame, labels_learnt: int, pictures: bool) -> Choice:
    """`auto` stays unless there is clear evidence for another."""
    supported = []
    for label in evidence["contender"].unique():
        against = PairedGains.of(evidence, label, taught=label == TUNED and labels_learnt > 0)
        if label != DEFAULT and (reason := _support(label, against, labels_learnt, pictures)):
            measured = len(against.by_labels) >= FOLDS
            rank = against.by_labels.mean() if measured else against.by_estimate.mean()
            supported.append((not measured and label == TUNED, rank, Choice(label, reason)))
    if supported:
        return max(supported)[-1]
    return Choice(DEFAULT, "There was no clear evidence that anything does better, so auto stays.")


def _support(label: str, against: PairedGains, labels_learnt: int, pictures: bool) -> str:
    """Why a candidate should replace `auto`, or nothing."""
    measured, estimated = against.by_labels, against.by_estimate
    # It is adapting that must earn its place, and one false lesion is enough to lose it.
    if label == BASELINE and measured.mean() > (_LEAST_GAIN if len(measured) >= FOLDS else _NOISE):
        return (
            f"Against the labels of {counted(len(measured), 'patient')}, auto scored "
            f"{100 * measured.mean():.1f} points of Dice below the unadapted network."
        )
    if len(measured) >= FOLDS:
        said = (
            f"Against the labels of {len(measured)} patients that it had not learnt from, it "
            f"gained {100 * measured.mean():.1f} points of Dice over auto"
        )
        margin = stats.t.ppf(_CONFIDENCE, len(measured) - 1) * measured.sem()
        if measured.mean() > max(margin, _LEAST_GAIN):
            return f"{said}."
        agreed = label == TUNED and measured.mean() > _LEAST_GAIN and estimated.mean() > 0
        return f"{said}, and its estimated Dice is higher too." if agreed else ""
    if estimated.empty or measured.mean() < 0:
        return ""
    said = (
        f"On {counted(len(estimated), 'patient')} without labels, its estimated Dice is "
        f"{100 * abs(estimated.mean()):.1f} points {'above' if estimated.mean() > 0 else 'below'} "
        "auto's."
    )
    if label == TUNED and labels_learnt:
        learnt = f"It learnt from {counted(labels_learnt, 'label')}, too few to cross-validate."
        return f"{learnt} {said}" if estimated.mean() + against.estimate_bias > -_NOISE else ""
    if against.resized or len(estimated) < FOLDS:
        return ""
    if label == TUNED:
        return f"It learnt from the site's trusted masks. {said}" if estimated.mean() > 0 else ""
    # Many methods raise their own confidence, which on single pictures is most of the estimate.
    return said if not pictures and estimated.quantile(0.25) > _NOISE else ""

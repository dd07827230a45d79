"""Paired statistics on one difference per patient."""

from dataclasses import dataclass
from math import nan

import numpy as np
from scipy import stats

from medtta.evaluation.metrics import FRACTIONS

SIGNIFICANT = 0.05
MIN_FOR_INTERVAL = 5
# With five pairs, even the most one-sided outcome has p = 0.0625.
MIN_PATIENTS = 6
# A small sample usually lacks its population's long tail. benchmarks/intervals.py tests both.
UNSEEN_SKEWNESS = 2.0
UNSEEN_CHANGE = 0.15
# Beyond this many changed patients, counting is slow and the normal approximation is close.
_MOST_COUNTED = 500
# Differences that are equal but for rounding error must rank as ties.
_DECIMALS = 12


@dataclass(frozen=True)
class PairedTest:
    """A mean difference with its 95% interval and p-value, or a note on why it lacks one."""

    difference: float = nan
    ci_low: float = nan
    ci_high: float = nan
    p: float = nan
    note: str = ""


def paired_test(differences: np.ndarray, metric: str = "dice") -> PairedTest:
    """The mean with its interval, and Wilcoxon's two-sided signed-rank test."""
    differences = np.round(differences, _DECIMALS)
    count = len(differences)
    if not count:
        return PairedTest(note="no case to compare")
    mean, low, high = float(differences.mean()), nan, nan
    if count >= MIN_FOR_INTERVAL:
        low, high = map(float, mean_interval(differences, fraction=metric in FRACTIONS))
    if not differences.any():
        return PairedTest(mean, low, high, note="no patient's score changed")
    if count < MIN_PATIENTS:
        return PairedTest(mean, low, high, note=f"too few patients to test ({count})")
    return PairedTest(mean, low, high, _wilcoxon(differences))


def mean_interval(differences: np.ndarray, *, fraction: bool) -> tuple[np.ndarray, np.ndarray]:
    """A 95% confidence interval for the mean along the last axis, which allows for skew.

    It is Student's interval, with each end moved out by the first Cornish-Fisher term,
    (2t² + 1) / 6√n standard errors for each unit of skewness towards that end. The skewness is
    taken to be the sample's, give or take `UNSEEN_SKEWNESS`.

    No spread tells of a kind of patient that the sample missed altogether. So for a `fraction`
    such as Dice, each end also allows for as many such patients as chance could have hidden,
    whose change differs from the others' by `UNSEEN_CHANGE`.
    """
    count = differences.shape[-1]
    mean, sd = differences.mean(-1), differences.std(-1, ddof=1)
    standardised = (differences - mean[..., None]) / np.where(sd > 0, sd, 1)[..., None]
    skewness = (standardised**3).sum(-1) * count / ((count - 1) * (count - 2))
    t = stats.t.isf(SIGNIFICANT / 2, count - 1)
    per_skewness = (2 * t**2 + 1) / (6 * count**0.5)
    hidden_share = 1 - SIGNIFICANT ** (1 / count)
    least = hidden_share * UNSEEN_CHANGE if fraction else 0

    def reach(towards: np.ndarray) -> np.ndarray:
        errors = t + per_skewness * np.maximum(towards + UNSEEN_SKEWNESS, 0)
        return np.maximum(errors * sd / count**0.5, least)

    limit = np.where(fraction & (np.abs(differences).max(-1) <= 1), 1, np.inf)
    return np.maximum(mean - reach(-skewness), -limit), np.minimum(mean + reach(skewness), limit)


def direction(p_holm: float, ci_low: float, ci_high: float) -> int:
    """1 for a rise, -1 for a fall, and 0 unless the test and the interval both show one."""
    return int(ci_low > 0) - int(ci_high < 0) if p_holm < SIGNIFICANT else 0


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down adjustment. A NaN stands for a test that was not made, and stays."""
    p_values = np.asarray(p_values, dtype=float)
    count = np.count_nonzero(~np.isnan(p_values))
    ascending = np.argsort(p_values)[:count]
    adjusted = np.full(len(p_values), nan)
    adjusted[ascending] = np.maximum.accumulate(p_values[ascending] * np.arange(count, 0, -1))
    return np.minimum(adjusted, 1.0)


def _wilcoxon(differences: np.ndarray) -> float:
    # Given zeros or ties, scipy turns to an approximation that small samples cannot bear.
    changes = differences[differences != 0]
    tied = len(np.unique(np.abs(changes))) < len(changes)
    if tied and len(changes) <= _MOST_COUNTED:
        return _exact_with_ties(changes)
    return float(stats.wilcoxon(changes).pvalue)


def _exact_with_ties(changes: np.ndarray) -> float:
    """The share of all choices of signs whose rank sum is as one-sided as this one."""
    ranks = (2 * stats.rankdata(np.abs(changes))).astype(int)  # doubled, as ties share halves
    smaller = min(ranks[changes > 0].sum(), ranks[changes < 0].sum())
    chances = np.zeros(smaller + 1)  # of each sum up to the one observed
    chances[0] = 1
    for rank in ranks:
        chances[rank:] += chances[:-rank]
        chances /= 2
    return min(2 * float(chances.sum()), 1.0)

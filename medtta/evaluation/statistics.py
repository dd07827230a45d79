"""Paired statistics on one difference per patient."""

from dataclasses import dataclass
from math import nan

import numpy as np
from scipy import stats

# With five pairs, even the most one-sided outcome has p = 0.0625.
MIN_PATIENTS = 6
RESAMPLES = 9999
_RESAMPLES_AT_ONCE = 1000
# Beyond this many changed patients, counting is slow and the normal approximation is close.
_MOST_COUNTED = 500
# Differences that are equal but for rounding error must rank as ties.
_DECIMALS = 12


@dataclass(frozen=True)
class PairedTest:
    """A mean difference with its 95% interval and p-value, or a note on why it has none."""

    difference: float = nan
    ci_low: float = nan
    ci_high: float = nan
    p: float = nan
    note: str = ""


def paired_test(differences: np.ndarray) -> PairedTest:
    """A percentile bootstrap of the mean, and Wilcoxon's two-sided signed-rank test."""
    differences = np.round(differences, _DECIMALS)
    if not len(differences):
        return PairedTest(note="no case to compare")
    mean = float(differences.mean())
    if not differences.any():
        return PairedTest(mean, note="no patient's score changed")
    if len(differences) < MIN_PATIENTS:
        return PairedTest(mean, note=f"too few patients to test ({len(differences)})")
    low, high = _bootstrap_interval(differences)
    return PairedTest(mean, low, high, _wilcoxon(differences))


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


def _bootstrap_interval(differences: np.ndarray) -> tuple[float, float]:
    # Sorted and seeded, so that the interval depends on the scores alone.
    low, high = stats.bootstrap(
        (np.sort(differences),),
        np.mean,
        n_resamples=RESAMPLES,
        batch=_RESAMPLES_AT_ONCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)

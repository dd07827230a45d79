"""What a run found, in a sentence."""

from collections.abc import Sequence

import pandas as pd

from medtta.evaluation.comparison import figure
from medtta.evaluation.statistics import direction
from medtta.evaluation.summary import MARGIN
from medtta.names import ALL, BASELINE
from medtta.report.results import Results

_MOST_NAMES = 3


def ranked_methods(results: Results) -> list[str]:
    """The adapted methods, by their mean gain where there are labels; else `source` alone."""
    adapted = [method for method in results.methods if method != BASELINE]
    if not results.scores.empty:
        gains = pd.Series({method: results.paired(method)["change"].mean() for method in adapted})
        adapted = list(gains.sort_values(ascending=False, kind="stable").index)
    return adapted or [BASELINE]


def answer(results: Results, method: str) -> str:
    """Whether the method helped, where, and whom it harmed; without labels, where to look."""
    cases = results.paired(method)
    if cases.empty:
        return _without_scores(results, method)
    before, after = figure(cases["baseline"].mean()), figure(cases["dice"].mean())
    if method == BASELINE:
        return f"Nothing was adapted: the model's mean Dice on {counted(len(cases))} is {after}."
    overall = results.summary.set_index(["method", "site", "class"]).loc[(method, ALL, ALL)]
    return (
        f"{_verdict(overall, cases['change'].mean())}: {method} took mean Dice from {before} to "
        f"{after}{_where(cases)}, and {_harm(cases, overall['harmed'])}."
    )


def counted(count: int, noun: str = "case") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _verdict(overall: pd.Series, gain: float) -> str:
    if overall["helped"] == overall["harmed"] == 0:
        return "Adaptation changed little"
    if pd.isna(overall["p_holm"]):
        return f"Too few patients ({overall['patients']}) to be sure whether adaptation helps"
    # The sentence quotes the mean over cases, which may lean otherwise than that over patients.
    if direction(overall["p_holm"], overall["ci_low"], overall["ci_high"]) * gain > 0:
        return "Adaptation helped" if gain > 0 else "Adaptation made the masks worse"
    return "Adaptation brought no clear gain or loss overall"


def _where(cases: pd.DataFrame) -> str:
    sites = cases.groupby("site", sort=False)["change"].mean()
    if len(sites) == 1:
        return f" at {sites.index[0]}"
    moves = {
        "gaining": sites[sites > MARGIN].sort_values(ascending=False),
        "losing": sites[sites < -MARGIN].sort_values(),
    }
    parts = [f"{verb} at {_changes(moved)}" for verb, moved in moves.items() if len(moved)]
    return ", " + (" but ".join(parts) or f"moving no site by over {100 * MARGIN:g} points")


def _harm(cases: pd.DataFrame, count: int) -> str:
    if not count:
        return f"harmed none of {counted(len(cases))}"
    worst = cases.nsmallest(count, "change")
    losses = worst["change"].set_axis(_names(worst, cases))
    return f"harmed {count:,} of {counted(len(cases))}: {_changes(losses)}"


def _without_scores(results: Results, method: str) -> str:
    review = results.review[results.review["method"] == method]
    made = review[review["status"] != "failed"]
    if made.empty:
        return f"There is nothing to judge: {method} failed on all of {counted(len(review))}."
    first = made.head(_MOST_NAMES)
    start = _listed(_names(first, review))
    if method == BASELINE:
        return (
            f"Nothing was adapted or scored: review the {counted(len(made), 'mask')} from {start}."
        )
    kept = made["decision"].isin([BASELINE, "fallback", "rolled back"]).sum()
    return (
        f"Without labels, whether adaptation helped cannot be measured: {method} adapted "
        f"{len(made) - kept:,} of {counted(len(review))}, and the first to review "
        f"{'is' if len(first) == 1 else 'are'} {start}."
    )


def _names(chosen: pd.DataFrame, cohort: pd.DataFrame) -> list[str]:
    """The chosen cases, each with its site where the cohort has several."""
    several = cohort["site"].nunique() > 1
    return list(chosen["case"] + " at " + chosen["site"] if several else chosen["case"])


def _changes(changes: pd.Series) -> str:
    named = [f"{name} ({figure(change, sign='+')})" for name, change in changes.items()]
    if len(named) > _MOST_NAMES:
        named[_MOST_NAMES:] = [f"{len(named) - _MOST_NAMES:,} more"]
    return _listed(named)


def _listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"

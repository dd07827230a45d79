"""The Dice that a run expects of its masks without labels: by site, and against the truth."""

import pandas as pd
from matplotlib.figure import Figure

from medtta.evaluation.comparison import GAP, figure
from medtta.evaluation.display import Table
from medtta.report.results import Results
from medtta.report.style import BLUE, GREY, NotebookFigure

_PREFIX = "estimated_dice_"
# How far a site's true mean lay below and above its estimate, at nine benchmark sites in ten.
BELOW, ABOVE = 0.11, 0.09
RANGE_RULE = (
    "The estimate needs no labels. The range is that of its errors at nine in ten of the "
    "benchmark's sites, and is no guarantee: a network that is consistently wrong looks right. "
    "A single case, or a weak network, can be off by far more. A structure that is not drawn "
    "counts as 0."
)


def with_weakest(cases: pd.DataFrame) -> pd.DataFrame:
    """Add the structure to look at first, and its estimate. Rows of 0.1.0 have none."""
    by_class = cases.filter(regex=f"^{_PREFIX}").dropna(how="all")
    weakest = by_class.idxmin(axis=1).str.removeprefix(_PREFIX) if by_class.size else None
    return cases.assign(
        estimated_dice=cases.get("estimated_dice", float("nan")),
        unsuitable=cases.get("unsuitable", ""),
        weakest=weakest,
        weakest_dice=by_class.min(axis=1),
    )


def site_table(review: pd.DataFrame) -> Table | None:
    """For one method's rows, `with_weakest`. Unsuitable scans are counted apart."""
    rows = []
    for site, cases in review.dropna(subset="estimated_dice").groupby("site"):
        suitable = cases[cases["unsuitable"] == ""]
        mean = suitable["estimated_dice"].mean()
        low, high = figure(max(mean - BELOW, 0)), figure(min(mean + ABOVE, 1))
        first = suitable.nsmallest(1, "weakest_dice").itertuples()
        look = "".join(f"{row.weakest} in {row.case} ({figure(row.weakest_dice)})" for row in first)
        counts = map(str, (len(suitable), len(cases) - len(suitable)))
        span = GAP if suitable.empty else f"{low} to {high}"
        rows.append([site, look or GAP, figure(mean), span, *counts])
    header = ["site", "look first at", "estimated Dice", "likely range", "cases", "unsuitable"]
    return Table("Estimated Dice (%)", header, rows, [RANGE_RULE], labels=2) if rows else None


def plot_estimates(results: Results, method: str) -> Figure:
    """Each scored case's estimated Dice against its true one."""
    review = with_weakest(results.review[results.review["method"] == method])
    cases = review.merge(results.paired(method)[["site", "case", "dice"]])
    truth, estimates = 100 * cases["dice"], 100 * cases["estimated_dice"]
    chart = NotebookFigure(figsize=(9.5, 3.7), layout="constrained")
    axes = chart.add_subplot(xlim=(-3, 103), ylim=(-3, 103), aspect="equal")
    axes.axline((0, 0), slope=1, color=GREY, linestyle="--", linewidth=1)
    axes.scatter(truth, estimates, s=18, c=BLUE, alpha=0.7, rasterized=len(cases) > 200)
    error = (estimates - truth).abs().mean()
    axes.set(xlabel="True Dice (%)", ylabel="Estimated Dice (%)")
    axes.set_title(f"Off by {error:.1f} points on average", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    return chart

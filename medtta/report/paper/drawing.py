"""One figure of all methods."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medtta.evaluation.comparison import heading
from medtta.evaluation.metrics import FRACTIONS
from medtta.names import ALL
from medtta.report.style import BLUE, GREY, NotebookFigure, literal

_MOST_PANELS_ACROSS = 5


def plot_methods(
    panels: Mapping[str, pd.DataFrame], dots: pd.DataFrame, metric: str, baseline: str, unit: str
) -> Figure:
    """`panels` has each site's rows of `numbers` under its heading, and `dots` a row per `unit`."""
    methods = list(dots["method"].unique())
    across, scale = min(len(panels), _MOST_PANELS_ACROSS), 100 if metric in FRACTIONS else 1
    down = -(-len(panels) // across)
    size = (max(2 + 2.3 * across, 6), 0.5 + down * (0.9 + 0.3 * len(methods)))
    figure = NotebookFigure(figsize=size, layout="constrained")
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).flatten()
    seeded = any(numbers["sd"].notna().any() for numbers in panels.values())
    label = "mean ± SD over seeds" if seeded else "mean"
    for axes, (title, numbers) in zip(grid, panels.items(), strict=False):
        site = numbers["site"].iloc[0]
        own = dots if site == ALL else dots[dots["site"] == site]
        offsets = own.groupby("method").cumcount() / (len(own) / len(methods)) - 0.5
        heights = own["method"].map(methods.index) + 0.4 * offsets
        axes.plot(scale * own[metric], heights, ".", c=GREY, alpha=0.4, mew=0, label=f"one {unit}")
        means = scale * numbers.set_index("method")["mean"]
        axes.axvline(means[baseline], c=GREY, ls="--", lw=1, label=literal(baseline))
        places, spread = np.arange(len(methods)), scale * numbers["sd"].fillna(0)
        axes.errorbar(means, places, xerr=spread, fmt="D", c=BLUE, ms=5, label=label)
        axes.set_title(literal(title), fontsize="medium")
        axes.set_xlabel(heading(metric))
        axes.tick_params(labelbottom=True)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    grid[0].set_yticks(range(len(methods)), map(literal, methods))
    grid[0].set_ylim(len(methods) - 0.5, -0.5)
    handles, labels = grid[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return figure

"""`medtta compare`: the table and the figure of all methods that a paper needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medtta.atomic import written_whole
from medtta.errors import InputError
from medtta.evaluation.comparison import GAP, dagger, figure, heading, mean_and_sd, site_title
from medtta.evaluation.metrics import FRACTIONS, METRICS
from medtta.evaluation.statistics import (
    CASE,
    MARGIN,
    MIN_PATIENTS,
    SIGNIFICANT,
    PairedTest,
    holm,
    paired_test,
)
from medtta.evaluation.tables import Table, export
from medtta.names import ALL, BASELINE
from medtta.report.plots import BLUE, GREY, NotebookFigure, literal, panel_grid, with_legend
from medtta.report.pooling import on_shared_cases, pooled
from medtta.report.results import Results, check_choice, load_results
from medtta.report.sensitivity import sweeps

_TABLES, _FIGURES = (".tex", ".md", ".csv"), (".pdf", ".png", ".svg")
_PATIENT = ["site", "patient"]

Run = str | Path | Results

_MOST_PANELS_ACROSS = 5


def compare(
    runs: Run | Sequence[Run],
    *,
    baseline: str = BASELINE,
    metric: str = "dice",
    structure: str | None = None,
    by: Literal["case", "patient"] = "case",
    intersect: bool = False,
    each_round: bool = False,
) -> "PaperTable":
    """Compare the methods of one or more runs, given as folders or as results.

    The other arguments are the flags of `medtta compare`; `structure` is `--class`.
    """
    given = [runs] if isinstance(runs, Run) else list(runs)
    if not given or by not in ("case", "patient"):
        raise InputError("Give at least one run, and let `by` be case or patient.")
    loaded = [run if isinstance(run, Results) else load_results(run) for run in given]
    rows, apart = pooled(loaded, structure or ALL, each_round)
    rows, left_out = on_shared_cases(rows, intersect)
    remarks = apart + left_out
    check_choice("metric", metric, [name for name in METRICS if name in rows])
    if rows[metric].isna().any():
        raise InputError(f"Only some cases have {metric}, as their units differ. Use another.")
    tolerances = {run.provenance.config.get("evaluation", {}).get("tolerance") for run in loaded}
    if metric == "surface_dice" and len(tolerances) > 1:
        raise InputError("These runs differ in `evaluation.tolerance`. Give them the same one.")
    if any(map(sweeps, loaded)):
        remarks.append("The best of a sweep is chosen by the target's labels, which flatters it.")
    # Where runs differ in a method of that label, the first run's is meant.
    names = dict(zip(rows["label"][::-1], rows["method"][::-1], strict=True))
    names |= {name: name for name in rows["method"]}
    check_choice("method", baseline, names)
    return PaperTable(rows, names[baseline], metric, structure or ALL, by, remarks)


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (*_TABLES, *_FIGURES):
        raise InputError(
            f"{path}: unknown kind of file. End a table's name in {', '.join(_TABLES)}, or a "
            f"figure's in {', '.join(_FIGURES)}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class PaperTable:
    """What `compare` returns. Printing it gives the table."""

    rows: pd.DataFrame
    """A row per method, seed and case."""
    baseline: str
    metric: str
    structure: str
    by: str
    remarks: list[str]

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """A row per method and site, unrounded. The site `(all)` pools the others."""
        sites = [*self.rows.groupby("site", sort=False), (ALL, self.rows)]
        table = pd.DataFrame(
            {"method": method, "site": site} | self._cell(own, rows)
            for site, rows in sites
            for method, own in rows.groupby("method", sort=False)
        )
        # As in a run's summary: the sites' tests are one family, and the pooled tests another.
        adjusted = table.groupby(table["site"] == ALL)["p"].transform(holm)
        table.insert(table.columns.get_loc("p") + 1, "p_holm", adjusted)
        return table.assign(metric=self.metric, averaged_by=self.by, baseline=self.baseline)

    def table(self) -> Table:
        """The rounded figures, with their caption."""
        sites = self._shown()
        pooled_rows = self.numbers[self.numbers["site"] == ALL]
        columns = [[self._text(row) for row in own.itertuples()] for own in sites.values()]
        rows = [
            [row.method, *cells, self._harmed(row), figure(row.seconds, "seconds")]
            for row, *cells in zip(pooled_rows.itertuples(), *columns, strict=True)
        ]
        bold = {(r, c) for c, own in enumerate(sites.values(), 1) for r in self._best(own["mean"])}
        header = ["method", *sites, "harmed", "s/case"]
        what = "mean over classes" if self.structure == ALL else f"of {self.structure}"
        title = f"{heading(self.metric)}, {what}, averaged by {self.by} ({self.by}s in brackets)"
        return Table(title, header, rows, self._notes(), bold=bold)

    def figure(self) -> Figure:
        """Every method at every site: a dot for each case or patient, and the mean."""
        unit = CASE if self.by == "case" else _PATIENT
        dots = self.rows.groupby(["method", *unit], sort=False, as_index=False)[self.metric].mean()
        return _plot_methods(self._shown(), dots, self.metric, self.baseline, self.by)

    def export(self, path: str | Path) -> None:
        """By the suffix: the table as .tex or .md, `numbers` as .csv, or the figure."""
        check_output(path := Path(path))
        if path.suffix.lower() in _TABLES:
            export(self.numbers, self.table(), path)
            return
        with written_whole(path) as scratch:
            self.figure().savefig(scratch, dpi=200)

    def _cell(self, own: pd.DataFrame, everyone: pd.DataFrame) -> dict[str, object]:
        metric, unit = self.metric, CASE if self.by == "case" else _PATIENT
        seeds = own.groupby(["seed", *unit])[metric].mean().groupby("seed").mean()
        ours, theirs = (
            rows.groupby([*_PATIENT, "case"])[list({metric, "dice"})].mean()
            for rows in (own, everyone[everyone["method"] == self.baseline])
        )
        change = ours - theirs
        patients = change[metric].groupby(_PATIENT).mean()
        is_baseline = own["method"].iloc[0] == self.baseline
        test = PairedTest() if is_baseline else paired_test(patients.to_numpy(), metric)
        return {
            "cases": len(change),
            "patients": len(patients),
            "seeds": len(seeds),
            "mean": seeds.mean(),
            "sd": seeds.std(),
            "difference": test.difference,
            "ci_low": test.ci_low,
            "ci_high": test.ci_high,
            "p": test.p,
            "harmed": int((change["dice"].round(12) < -MARGIN).sum()),
            "seconds": own["seconds"].mean(),
        }

    def _shown(self) -> dict[str, pd.DataFrame]:
        """Each column's heading and numbers. One site needs no pooled column."""
        sites = list(self.numbers.groupby("site", sort=False))
        return {
            f"{site_title(str(site))} ({own[f'{self.by}s'].iloc[0]})": own
            for site, own in (sites if len(sites) > 2 else sites[:1])
        }

    def _text(self, row: pd.Series) -> str:
        return mean_and_sd(row.mean, row.sd, self.metric) + dagger(row)

    def _harmed(self, row: pd.Series) -> str:
        return GAP if row.method == self.baseline else str(row.harmed)

    def _best(self, means: pd.Series) -> list[int]:
        """All that read the same as the best, since the reader cannot tell them apart."""
        best = means.max() if self.metric in FRACTIONS else means.iloc[means.abs().argmin()]
        shown = [figure(mean, self.metric) for mean in means]
        return [n for n, text in enumerate(shown) if text == figure(best, self.metric)]

    def _notes(self) -> list[str]:
        seeds = sorted(set(self.numbers["seeds"]))
        spread = f"Mean ± standard deviation over {' or '.join(map(str, seeds))} seeds"
        tested = self.numbers.dropna(subset="p")
        # The least p of n patients is 2 / 2ⁿ, which Holm's correction multiplies.
        family = tested.groupby(tested["site"] == ALL)["p"].transform("size")
        hopeless = (family * 2.0 ** (1 - tested["patients"]) >= SIGNIFICANT) & ~(
            tested["p_holm"] < SIGNIFICANT
        )
        few = hopeless.any() or self.numbers["patients"].min() < MIN_PATIENTS
        pooling = ", or over methods for all sites together" if len(self._shown()) > 1 else ""
        caution = " Too few patients for so many tests can hide a difference." if few else ""
        return [
            f"{spread if seeds[-1] > 1 else 'One seed'}; the best is in bold.",
            f"† Differs clearly from {self.baseline}, for better or worse: the 95% interval of the "
            f"mean change excludes zero, and p < {SIGNIFICANT} in Wilcoxon's "
            "signed-rank test over patients, with Holm's correction over methods and sites"
            f"{pooling}.{caution}",
            f"A case is harmed when its Dice is over {100 * MARGIN:g} points below that of "
            f"{self.baseline}. Seconds are those of adapting, predicting and estimating Dice.",
            *self.remarks,
        ]

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _plot_methods(
    panels: Mapping[str, pd.DataFrame], dots: pd.DataFrame, metric: str, baseline: str, unit: str
) -> Figure:
    """`panels` has each site's rows of `numbers` under its heading, and `dots` a row per `unit`."""
    methods = list(dots["method"].unique())
    across, scale = min(len(panels), _MOST_PANELS_ACROSS), 100 if metric in FRACTIONS else 1
    down = -(-len(panels) // across)
    size = (max(2 + 2.3 * across, 6), 0.5 + down * (0.9 + 0.3 * len(methods)))
    figure = NotebookFigure(figsize=size, layout="constrained")
    grid = panel_grid(figure, down, across, len(panels), sharex=True)
    seeded = any(numbers["sd"].notna().any() for numbers in panels.values())
    label = "mean ± SD over seeds" if seeded else "mean"
    for axes, (title, numbers) in zip(grid, panels.items(), strict=True):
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
    grid[0].set_yticks(range(len(methods)), map(literal, methods))
    grid[0].set_ylim(len(methods) - 0.5, -0.5)
    return with_legend(figure)

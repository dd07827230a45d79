"""report.html: one file that needs no network and runs no script."""

from math import isinf
from pathlib import Path

import jinja2
import pandas as pd

from medtta.atomic import written_whole
from medtta.evaluation.comparison import (
    GAP,
    figure,
    metrics_table,
    statistics_table,
    tolerance_note,
)
from medtta.evaluation.summary import MARGIN
from medtta.report.answer import counted, ranked_methods
from medtta.report.results import Results
from medtta.report.review import QUALITY_RULE, decision, final_cases, quality
from medtta.report.sections import section

# The methods' lists of cases share these rows, which bounds the page. cases.csv has them all.
_MOST_ROWS = 8000


def write_report(results: Results, pictures: bool = True, path: Path | None = None) -> Path:
    """Write the page, by default into the run's folder. `pictures` allows pictures of scans."""
    path = path or results.folder / "report.html"
    cases, scored = results.cases, not results.scores.empty
    problems = cases[cases["status"] != "ok"].drop_duplicates(["method", "site", "case"])
    page = _template().render(
        results=results,
        cohort=final_cases(cases).drop_duplicates(["site", "case"]),
        scored=scored,
        problems=_by_cause(problems),
        sections=[section(results, method, pictures) for method in ranked_methods(results)],
        details=[statistics_table(results.summary), metrics_table(results.summary)]
        if scored
        else [],
        pictures=pictures,
        most_listed=_MOST_ROWS // len(results.methods),
    )
    with written_whole(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return path


def _by_cause(problems: pd.DataFrame) -> pd.DataFrame:
    """An unreadable scan fails under every method, but is one problem."""
    causes = problems.groupby(["site", "case", "status", "error"], sort=False, as_index=False)
    return causes.agg(methods=("method", ", ".join))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("medtta.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "counted": counted,
        "decision": decision,
        "figure": figure,
        "quality": quality,
        "tolerance_note": tolerance_note,
        "volume": _volume,
        "growth": _growth,
    }
    constants = {"MARGIN": MARGIN, "QUALITY_RULE": QUALITY_RULE}
    return environment.get_template("report.html", globals=constants)


def _volume(volume: float, unit: str) -> str:
    return GAP if pd.isna(volume) else f"{volume:,.{2 if unit == 'ml' else 0}f} {unit}"


def _growth(fraction: float) -> str:
    if pd.isna(fraction):
        return GAP
    return "new" if isinf(fraction) else f"{fraction:+z,.0%}"

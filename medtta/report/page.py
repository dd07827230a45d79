"""report.html: one file that needs no network and runs no script."""

import warnings
from base64 import b64encode
from dataclasses import dataclass
from math import isinf
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from medtta.atomic import written_whole
from medtta.errors import InputError
from medtta.evaluation.comparison import (
    GAP,
    figure,
    metrics_table,
    statistics_table,
    tolerance_note,
)
from medtta.evaluation.comparison import figure as per_cent
from medtta.evaluation.display import Table
from medtta.evaluation.summary import CASE, MARGIN
from medtta.names import BASELINE
from medtta.report.answer import answer, counted, ranked_methods
from medtta.report.estimates import plot_estimates, site_table, with_weakest
from medtta.report.overlays import Overlay
from medtta.report.plots import plot_paired, plot_stream
from medtta.report.results import Results
from medtta.report.review import QUALITY_RULE, decision, final_cases, quality
from medtta.report.sensitivity import FLATTERY, plot_sensitivity, sweeps
from medtta.report.style import encoded

# The methods' lists of cases share these rows, which bounds the page. cases.csv has them all.
_MOST_ROWS = 8000


def write_report(results: Results, pictures: bool = True, path: Path | None = None) -> Path:
    """Write the page, by default into the run's folder. `pictures` allows pictures of scans."""
    path = path or results.folder / "report.html"
    cases, scored = results.cases, not results.scores.empty
    problems = cases[cases["status"] != "ok"].drop_duplicates(["method", "site", "case"])
    write_page(
        path,
        "report.html",
        results=results,
        cohort=final_cases(cases).drop_duplicates(["site", "case"]),
        scored=scored,
        problems=_by_cause(problems),
        sections=[section(results, method, pictures) for method in ranked_methods(results)],
        sweeps={name: _svg(plot_sensitivity(results, name)) for name in sweeps(results) if scored},
        details=[statistics_table(results.summary), metrics_table(results.summary)]
        if scored
        else [],
        pictures=pictures,
        most_listed=_MOST_ROWS // len(results.methods),
    )
    return path


def write_page(path: Path, template: str, **content: object) -> None:
    page = _template(template).render(content)
    with written_whole(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def _by_cause(problems: pd.DataFrame) -> pd.DataFrame:
    """An unreadable scan fails under every method, but is one problem."""
    causes = problems.groupby(["site", "case", "status", "error"], sort=False, as_index=False)
    return causes.agg(methods=("method", ", ".join))


def _template(name: str) -> jinja2.Template:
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
    constants = {"MARGIN": MARGIN, "QUALITY_RULE": QUALITY_RULE, "FLATTERY": FLATTERY}
    return environment.get_template(name, globals=constants)


def _volume(volume: float, unit: str) -> str:
    return GAP if pd.isna(volume) else f"{volume:,.{2 if unit == 'ml' else 0}f} {unit}"


def _growth(fraction: float) -> str:
    if pd.isna(fraction):
        return GAP
    return "new" if isinf(fraction) else f"{fraction:+z,.0%}"


_REVIEW_PICTURES = 3


@dataclass(frozen=True)
class Example:
    """A case to look at. `picture` is empty where it could not be drawn, and `caption` says why."""

    title: str
    finding: str
    picture: str
    caption: str


@dataclass(frozen=True)
class MethodSection:
    method: str
    answer: str
    notes: list[str]
    paired: str
    stream: str
    sites: Table | None
    estimates: str
    examples: list[Example]
    review: pd.DataFrame


def section(results: Results, method: str, pictures: bool) -> MethodSection:
    scored = results.paired(method)
    review = with_weakest(results.review[results.review["method"] == method])
    sites = site_table(review)
    review = review.merge(scored[[*CASE, "dice", "change"]], how="left")
    chosen = _scored_examples(scored, method) | _unscored_examples(review) if pictures else {}
    with warnings.catch_warnings():
        # The reader's browser draws the plots' text, in fonts that have every script.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        return MethodSection(
            method,
            answer(results, method),
            results.record["notes"].get(method, []),
            "" if scored.empty or method == BASELINE else _svg(plot_paired(results, method)),
            "" if scored.empty else _svg(plot_stream(results, method)),
            sites,
            "" if scored.empty or not sites else _svg(plot_estimates(results, method)),
            [_example(results, method, *case, *texts) for case, texts in chosen.items()],
            review,
        )


Chosen = dict[tuple[str, str], tuple[str, str]]
"""For a site and a case, why it was chosen and what was found."""


def _scored_examples(scored: pd.DataFrame, method: str) -> Chosen:
    ranked = scored.sort_values(["change", "dice"], ascending=False)
    what = "Dice" if method == BASELINE else "change"
    # With under three cases, the ranks fall together, and the later name stands.
    ranks = {0: "Best", len(ranked) // 2: "Median", len(ranked) - 1: "Worst"} if len(ranked) else {}
    chosen = {}
    for rank, name in ranks.items():
        row = ranked.iloc[rank]
        finding = f"Dice {per_cent(row['baseline'])} unadapted"
        if method != BASELINE:
            finding += f", {per_cent(row['dice'])} adapted ({per_cent(row['change'], sign='+')})"
        reason = f"{name} {what}" if len(ranked) > 1 else "The only scored case"
        chosen[row["site"], row["case"]] = reason, finding
    return chosen


def _unscored_examples(review: pd.DataFrame) -> Chosen:
    first = review[review["dice"].isna() & (review["status"] != "failed")].head(_REVIEW_PICTURES)
    return {
        (row.site, row.case): ("To review", f"Quality {quality(row.quality)}. {row.reason}")
        for row in first.itertuples()
    }


def _example(
    results: Results, method: str, site: str, case: str, reason: str, finding: str
) -> Example:
    title = f"{reason}: {case} at {site}"
    try:
        overlay = Overlay.load(results, site, case, method)
    except InputError as error:
        return Example(title, finding, "", f"No picture. {error}")
    return Example(title, finding, *pictured(overlay))


def pictured(overlay: Overlay) -> tuple[str, str]:
    """Its most telling slice as a data URL, and a caption."""
    index, count = overlay.telling_slice(), len(overlay.image)
    caption = f"{overlay.view.plane} slice {index + 1} of {count}" if count > 1 else ""
    jpeg = encoded(
        overlay.draw(index), "jpeg", dpi=125, pil_kwargs={"quality": 85, "subsampling": 0}
    )
    return _data_url("image/jpeg", jpeg), caption.strip().capitalize()


def _svg(figure: Figure) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "medtta"}):
        return _data_url("image/svg+xml", encoded(figure, "svg", dpi=130, metadata={"Date": None}))


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"

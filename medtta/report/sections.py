"""What the page shows of one method: its plots, example cases and review list."""

import warnings
from base64 import b64encode
from dataclasses import dataclass

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from medtta.errors import InputError
from medtta.evaluation.comparison import figure as per_cent
from medtta.evaluation.summary import BASELINE, CASE
from medtta.report.answer import answer
from medtta.report.overlays import Overlay
from medtta.report.plots import plot_paired, plot_stream
from medtta.report.results import Results
from medtta.report.review import quality
from medtta.report.style import encoded

_REVIEW_PICTURES = 3


@dataclass(frozen=True)
class Example:
    """A case to look at. `picture` is empty where it could not be drawn, and `caption` says why."""

    title: str
    finding: str
    picture: str
    caption: str


@dataclass(frozen=True)
class Section:
    method: str
    answer: str
    notes: list[str]
    paired: str
    stream: str
    examples: list[Example]
    review: pd.DataFrame


def section(results: Results, method: str, pictures: bool) -> Section:
    scored = results.paired(method)
    review = results.review[results.review["method"] == method]
    review = review.merge(scored[[*CASE, "dice", "change"]], how="left")
    chosen = _scored_examples(scored, method) | _unscored_examples(review) if pictures else {}
    with warnings.catch_warnings():
        # The reader's browser draws the plots' text, in fonts that have every script.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        return Section(
            method,
            answer(results, method),
            results.record["notes"].get(method, []),
            "" if scored.empty or method == BASELINE else _svg(plot_paired(results, method)),
            "" if scored.empty else _svg(plot_stream(results, method)),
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
    index, count = overlay.telling_slice(), len(overlay.image)
    caption = f"{overlay.view.plane} slice {index + 1} of {count}" if count > 1 else ""
    jpeg = encoded(
        overlay.draw(index), "jpeg", dpi=125, pil_kwargs={"quality": 85, "subsampling": 0}
    )
    return Example(title, finding, _data_url("image/jpeg", jpeg), caption.strip().capitalize())


def _svg(figure: Figure) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "medtta"}):
        return _data_url("image/svg+xml", encoded(figure, "svg", dpi=130, metadata={"Date": None}))


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"

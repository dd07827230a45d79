"""Signs that labels and predictions do not mean the same by their values."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import pandas as pd

from medtta.data.io.mask import Mask
from medtta.data.io.numbering import IGNORE_LABELS, LABEL_MAP
from medtta.errors import InputError
from medtta.names import BASELINE, class_name, folded, some_of

log = logging.getLogger(__name__)


def check_labelled(label: Mask, source: object) -> None:
    if label.unlabelled is not None and label.unlabelled.all():
        raise InputError(
            f"{source}: every voxel is unlabelled, so there is nothing to score. "
            f"Leave this label out, or check {IGNORE_LABELS}."
        )


def check_reference(label: Mask, source: object, drawn: Collection[int]) -> None:
    """Refuse a label against which a network that draws these values cannot be scored."""
    check_labelled(label, source)
    if strays := [value for value in label.values() if value not in drawn]:
        raise InputError(
            f"{source}: holds the values {strays[:20]}, but the network draws only "
            f"{list(drawn)}. Renumber or discard them with the site's `label_map` or, if they "
            "mark unlabelled voxels, list them under `ignore_labels`."
        )


def log_unmatched_values(predicted: set[int], true: set[int], named: Collection[int]) -> None:
    """Point out the values that only predictions hold, and those that only labels hold.

    A named class that one side lacks is simply missed, unless the other side has one too.
    """
    if (predicted | true) <= set(named) and not (predicted and true):
        return
    findings = [
        f"only the {side} hold {some_of([str(value) for value in sorted(values)])}"
        for side, values in (("labels", true), ("predictions", predicted))
        if values
    ]
    log.warning(
        "Of the masks' values, %s. %s If the two sides are numbered differently, give "
        "--label-map or --prediction-map.%s",
        " and ".join(findings),
        "Those that --class does not name count as background."
        if named
        else "Each is scored as a class.",
        " If a value marks unlabelled voxels, give --ignore-label." if true else "",
    )


def log_mixed_names(cases: Iterable[Mapping[int, str]]) -> None:
    """Segments are numbered in the order in which they were drawn, which differs between cases."""
    meanings = defaultdict(set)
    for names in cases:
        for value, name in names.items():
            meanings[value].add(folded(name))
    mixed = [
        f"{class_name(value)} is {some_of(sorted(names), 4)}"
        for value, names in sorted(meanings.items())
        if len(names) > 1
    ]
    if mixed:
        log.warning(
            "Depending on the case, %s. To keep them apart, name them with --class.",
            "; ".join(mixed[:4]),
        )


def log_run_doubts(scores: pd.DataFrame) -> None:
    """Judged by the unadapted model, since a method that collapses says nothing of the labels."""
    if not scores.empty:
        for site, rows in scores[scores["method"] == BASELINE].groupby("site", sort=False):
            log_doubts(rows, f"Site {site}: ")


def log_doubts(scores: pd.DataFrame, prefix: str = "") -> None:
    """Point out classes that no label holds, and those that mostly lie under another number."""
    classes = scores[~scores["region"]]
    drawn = classes[classes["detection"].isin(["present", "missed"])]
    if undrawn := classes.loc[~classes["class"].isin(drawn["class"]), "class"].unique().tolist():
        log.warning(
            "%s%s, so a prediction scores 1 where it is empty and 0 elsewhere. "
            "Check that these are the right labels, and how they are numbered.",
            prefix,
            f"No label holds {some_of(undrawn)}" if len(drawn) else "Nothing is drawn in any label",
        )
    if "confused_with" not in drawn:
        return
    confusions = [
        f"the labels' {name} lies where the predictions have {others.mode()[0]:g}"
        for name, others in drawn.groupby("class", sort=False)["confused_with"]
        if others.notna().mean() >= 0.5
    ]
    if confusions:
        log.warning(
            "%sIn half of the cases or more, %s. If the two are numbered differently, say so "
            "with %s.",
            prefix,
            some_of(confusions),
            LABEL_MAP,
        )

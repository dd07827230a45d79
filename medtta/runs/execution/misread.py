"""Noticing from the unadapted masks that a whole site's labels are misread."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pandas as pd

from medtta.config.study import Evaluation
from medtta.data.cohorts.case import Case
from medtta.data.io.labels import read_mask
from medtta.data.io.numbering import WHITES, Numbering
from medtta.engine.prediction import predict
from medtta.errors import InputError
from medtta.evaluation.doubts import Names, check_numbering
from medtta.evaluation.metrics import score_masks
from medtta.names import BASELINE, class_name
from medtta.runs.plan.schedule import Slot, Visit
from medtta.runs.plan.setup import Setup
from medtta.runs.store.record import Record

_SOURCE_SCANS_TRIED = 3


def without_misread(
    visits: Sequence[Visit], records: Mapping[Slot, Record], classes: Mapping[int, str]
) -> dict[Slot, Record]:
    """The records for the tables. Those on disk stay, since one more case may lift the doubt."""
    sites: dict[str, dict[Slot, Visit]] = defaultdict(dict)
    for visit in visits:
        # Whoever gave a map has said what the values mean.
        if visit.case.label and not visit.case.label_map:
            sites[visit.case.site][visit.slot] = visit
    checked = dict(records)
    for site, own in sites.items():
        # Judged by the unadapted model, since a method that collapses says nothing of the labels.
        unadapted = {
            visit.case: records[slot]
            for slot, visit in own.items()
            if visit.lane.method.label == BASELINE
        }
        rows = [row | {"case": case.name} for case, one in unadapted.items() for row in one.scores]
        try:
            check_site_labels(list(unadapted), rows, classes)
        except InputError as error:
            for slot in own:
                cause = records[slot].label_error or f"Site {site} is not scored. {error}"
                outcome = {"scores": [], "label_error": cause}
                checked[slot] = records[slot].model_copy(update=outcome)
    return checked


def check_source_labels(setup: Setup, cases: Sequence[Case]) -> None:
    """Refuse source labels that are numbered otherwise than the network's own masks of them."""
    labelled = [case for case in cases if case.label and not case.label_map]
    rows, classes = [], {}
    for case in labelled[:: -(-len(labelled) // _SOURCE_SCANS_TRIED) or 1]:
        prepared, output = setup.probe(case)
        drawn = prepared.channel_labels.fitted(output.kind, output.channels).labels
        classes = {value: (setup.classes or {}).get(value, class_name(value)) for value in drawn}
        label = case.read_label(prepared.grid, classes).ignoring(prepared.ignored)
        scores = score_masks(predict(prepared, setup.baseline).mask, label, classes, Evaluation())
        rows += [row | {"case": case.name} for row in scores]
    try:
        if rows:
            check_numbering(pd.DataFrame(rows), classes)
    except InputError as error:
        raise InputError(f"`{labelled[0].site}`: {error}") from None


def check_site_labels(
    cases: Sequence[Case], rows: Sequence[Mapping[str, object]], classes: Mapping[int, str]
) -> None:
    """`rows` are the unadapted masks' scores, each with its `case`. Some cases may have none."""
    if not rows:
        return
    numbering = Numbering(classes, {}, cases[0].ignore_labels)
    scored = {row["case"] for row in rows}
    labels = (case.label for case in cases if case.label and case.name in scored)
    Names.of(labels, numbering).check_cover(numbering)
    check_numbering(pd.DataFrame(rows), classes)
    if len(scored) < len(cases):
        _check_white(cases)


def _check_white(cases: Sequence[Case]) -> None:
    """Where some labels hold 255 beside classes, one that holds only 255 is not a binary mask."""
    kept, held = {value: class_name(value) for value in WHITES}, []
    for case in cases:
        with suppress(InputError):
            assert case.label
            held.append(read_mask(case.label, classes=kept, ignored=case.ignore_labels).values())
    for white in WHITES:
        if [white] in held and any(white in values[1:] for values in held):
            raise InputError(
                f"Some labels hold {white} beside other values, so where it is alone it may not be "
                "class 1. List it under the site's `ignore_labels`, or number it with `label_map`."
            )

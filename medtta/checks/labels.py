"""Whether a run would score a site's labels, as judged by the unadapted model's masks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from medtta.config.study import Evaluation
from medtta.data.cohorts.case import Case
from medtta.errors import InputError
from medtta.evaluation.metrics import score_masks
from medtta.preprocessing.channel_labels import check_regions
from medtta.runs.execution.misread import check_site_labels
from medtta.runs.failures import blamed_on
from medtta.runs.plan.preflight import Classes
from medtta.runs.plan.setup import Setup
from medtta.segmentation import predict

_SAMPLED_SCANS = 5


def check_meaning(setup: Setup, cases: Sequence[Case], classes: Classes) -> None:
    """A few scans are predicted, and the others only if those raise a doubt."""
    labelled = [case for case in cases if case.label]
    sample = labelled[:: 1 + (len(labelled) - 1) // _SAMPLED_SCANS] if labelled else []
    rows = [row for case in sample for row in _scores(setup, case, classes)]
    # Whoever gave a map has said what the values mean.
    if not labelled or labelled[0].label_map:
        return
    with suppress(InputError):
        check_site_labels(labelled, rows, classes.scored)
        return
    rows += [
        row for case in labelled if case not in sample for row in _scores(setup, case, classes)
    ]
    check_site_labels(labelled, rows, classes.scored)


def _scores(setup: Setup, case: Case, classes: Classes) -> list[dict[str, Any]]:
    prepared = setup.read(case).prepared
    try:
        label = case.read_label(prepared.grid, classes.scored).ignoring(classes.ignored)
    except InputError:  # which was reported when it was first read
        return []
    if not set(label.values()) <= set(classes.names):
        return []
    with blamed_on(case):
        mask = predict(prepared, setup.baseline).mask
    if classes.assumed:
        check_regions(mask, label, classes.names)
    rows = score_masks(mask, label, classes.scored, Evaluation())
    return [row | {"case": case.name} for row in rows]

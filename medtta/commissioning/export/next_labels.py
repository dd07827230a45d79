"""The scans most worth labelling next, and their masks for correcting."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from medtta.atomic import write_text
from medtta.commissioning.trials import TrialMasks
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.runs.plan.fingerprints import digest_files

logger = logging.getLogger(__name__)

_SUGGESTED = 3


def worth_labelling(masks: TrialMasks, cases: Sequence[Case]) -> list[Case]:
    """The lowest estimates among patients with no label yet, one scan of each."""
    done = {case.patient for case in cases if case.label}
    estimates = {c: fmean(masks.columns[c].estimates.values()) for c in cases if not c.label}
    by_patient: dict[str, Case] = {}
    # An empty mask may be a healthy patient's, and then there is nothing to draw.
    for case in sorted(
        estimates, key=lambda c: (c.patient in done, not estimates[c], estimates[c])
    ):
        by_patient.setdefault(case.patient, case)
    return list(by_patient.values())[:_SUGGESTED]


def write_drafts(masks: TrialMasks, cases: Sequence[Case], folder: Path, ledger: Path) -> None:
    """Earlier drafts go, unless somebody has worked on them."""
    written = json.loads(ledger.read_bytes()) if ledger.exists() else {}
    for file in folder.glob("*"):
        if written.get(file.name) == digest_files([file]):
            file.unlink()
        else:
            logger.warning(
                "%s: was edited, so is kept. It counts once it is among the labels.", file
            )
    written = {}
    for case in cases:
        mask = _in_site_numbers(masks.mask(case), case.label_map)
        path = folder / f"{case.name}{masks.site.surveyed[case.name].mask_suffix}"
        present = set(folder.glob("*"))
        if present.isdisjoint(mask.files(path)):
            mask.save(path)
            written |= {file.name: digest_files([file]) for file in set(folder.glob("*")) - present}
    write_text(ledger, json.dumps(written))


def _in_site_numbers(mask: Mask, label_map: dict[str, int]) -> Mask:
    """The corrected mask will be read through the site's `label_map`."""
    numbers = {value: int(key) for key, value in label_map.items() if value and key.isdecimal()}
    if mask.overlapping or not numbers:
        return mask
    table = np.array([numbers.get(value, value) for value in range(256)], np.uint16)
    return replace(mask, stored=table[mask.array], bits=(), names={})

"""Labels that cannot score a model: those that it learnt from, and those that seem misread.

A commissioned folder says which labels its model learnt. The unadapted network's masks show when
a whole site's labels are numbered otherwise than the network's.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ValidationError

from medtta.config.model import ModelSpec
from medtta.data.cohorts.case import Case, Signature, signs_of
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.numbering import WHITES, Numbering
from medtta.data.io.volume import Volume
from medtta.engine.store import LabelLearnt
from medtta.errors import InputError
from medtta.evaluation.doubts import Names, check_numbering
from medtta.evaluation.metrics import dice
from medtta.names import class_name

RECORD, REVIEW, EVIDENCE, MODEL = "commission.json", "{}-review", "evidence.csv", "model"


class TrainingRecord(BaseModel):
    """The part of commission.json that a run reads."""

    format: Literal[1, 2] = 2
    site: str
    labels_learnt: int
    learnt_scans: list[str] = []
    """The signatures of the scans whose labels were learnt. Format 1 has none."""


AnyRecord = TypeVar("AnyRecord", bound=TrainingRecord)


def record_in(folder: Path, kind: type[AnyRecord]) -> AnyRecord | None:
    if not (folder / RECORD).is_file():
        return None
    try:
        return kind.model_validate_json((folder / RECORD).read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{folder / RECORD}: is damaged, or was written by a newer medtta. Upgrade medtta, "
            "or move that folder away."
        ) from error


def as_commissioned(spec: ModelSpec) -> ModelSpec:
    """An nnU-Net of format 1 was tried and accepted as its plans build it, whatever its trainer."""
    record = _record_of(spec.path) if (spec.path / "plans.json").is_file() else None
    planned = record is not None and record.format == 1 and not spec.trainer
    return spec.model_copy(update={"trainer": "nnUNetTrainer"}) if planned else spec


def _record_of(model: Path) -> TrainingRecord | None:
    return record_in(model.resolve().parent, TrainingRecord) if model.stem == MODEL else None


@dataclass(frozen=True)
class LearntLabels:
    signs: np.ndarray
    names: frozenset[str] | None = frozenset()
    """For format 1, the cases that its review folder shows as labelled; None if that is gone."""

    @classmethod
    def of(cls, model: Path) -> Self | None:
        """None unless this is the model of a commissioned folder, and it has learnt labels."""
        record = _record_of(model)
        if record is None or not (record.labels_learnt or record.learnt_scans):
            return None
        signs = signs_of(record.learnt_scans)
        if record.format > 1:
            return cls(signs)
        evidence = model.resolve().parent.with_name(REVIEW.format(record.site)) / EVIDENCE
        if not evidence.is_file():
            return cls(signs, None)
        rows = pd.read_csv(evidence, dtype=str, keep_default_na=False)
        return cls(signs, frozenset(rows.loc[rows["dice"] != "", "case"]))

    def includes(self, case: str, volume: Volume) -> LabelLearnt | None:
        if self.names is None:
            return "unknown"
        found = case in self.names or Signature.of(volume).matches(self.signs).any()
        return "yes" if found else None


def check_not_learnt(learnt: LabelLearnt | None, label: object) -> None:
    if learnt == "yes":
        raise InputError(
            f"{label}: the model was fine-tuned on this scan's label, so a score against it would "
            "flatter the model. Score it on other scans."
        )
    if learnt == "unknown":
        raise InputError(
            f"{label}: the model was fine-tuned on labels that its folder does not list, and this "
            "may be one. Put its review folder back beside it, or commission it again."
        )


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


def mask_dice(mask: Mask, label: Mask) -> float:
    """The mean over the structures in either, where the label says anything; 1 if there is none."""
    scores = []
    for value in {*mask.values(), *label.values()}:
        ours, theirs = labelled_part(mask, label, value), label.select(value)
        if ours.any() or theirs.any():
            scores.append(dice(ours, theirs))
    return fmean(scores) if scores else 1.0


def labelled_part(mask: Mask, label: Mask, value: int) -> np.ndarray:
    """One structure of the mask, on the voxels of which the label says anything."""
    inside = mask.select(value)
    return inside if label.unlabelled is None else inside & ~label.unlabelled

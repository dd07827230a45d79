"""What a run reads of a commissioned folder: above all, the labels that cannot score it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ValidationError

from medtta.config.model import ModelSpec
from medtta.data.cohorts.case import Signature, signs_of
from medtta.data.io.volume import Volume
from medtta.errors import InputError

RECORD, REVIEW, EVIDENCE, MODEL = "commission.json", "{}-review", "evidence.csv", "model"

LabelLearnt = Literal["yes", "unknown"]


class TrainingRecord(BaseModel):
    """The part of commission.json that a run reads."""

    format: Literal[1, 2] = 2
    site: str
    labels_learnt: int
    learnt_scans: list[str] = []
    """The signatures of the scans whose labels were learnt. Format 1 has none."""


Stored = TypeVar("Stored", bound=TrainingRecord)


def record_in(folder: Path, kind: type[Stored]) -> Stored | None:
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

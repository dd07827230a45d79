"""What is kept about each result, and the tables that are made afresh from that."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import pandas as pd
from pydantic import BaseModel, ConfigDict

from medtta import __version__
from medtta.config.study import Extra, Precision
from medtta.evaluation.tables import write_table
from medtta.runs.plan.learnt import LabelLearnt
from medtta.runs.plan.schedule import Slot, Visit

LOW_ESTIMATE = 0.7
"""Under this Dice, by the usual convention, an overlap is no longer called good."""


class Columns(BaseModel):
    """How a mask was made. Each field is a column of cases.csv, empty where it is None."""

    quality: float | None = None
    estimates: dict[int, float] = {}
    """Of each label's Dice."""
    unsuitable: str | None = None
    label_learnt: LabelLearnt | None = None
    """Whether the model was fine-tuned on this scan's label, which then cannot score it."""
    decision: str | None = None
    reason: str | None = None
    seconds: float | None = None
    volume_unit: str | None = None
    volumes: dict[int, int | float] = {}
    """By label value, so that classes can be renamed without computing anything again."""

    def cells(self, classes: Mapping[int, str]) -> dict[str, Any]:
        per_class = {"volumes": "volume", "estimates": "estimated_dice"}
        estimates = [self.estimates[value] for value in classes if value in self.estimates]
        cells = self.model_dump(exclude={*per_class, "unsuitable", "label_learnt"})
        for field, prefix in per_class.items():
            cells |= {
                f"{prefix}_{name}": getattr(self, field).get(v) for v, name in classes.items()
            }
        mean = fmean(estimates) if estimates else None
        flags = self.model_dump(include={"unsuitable", "label_learnt"})
        return cells | {"estimated_dice": mean} | flags


class Record(BaseModel):
    """Written before the files that it lists, so that no mask exists without its provenance.

    A result is finished once all of those files exist, and it holds their checksums.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    version: str = __version__
    """Of the medtta that made the result."""
    slot: Slot
    inputs: dict[str, str]
    """A digest of each thing that decided the mask."""
    code: dict[str, str] = {}
    """The same for the user's code. Apart from `inputs`, since 0.1.0 did not record it."""
    precision: Precision | None = None
    """`fp32` or `bf16`. None up to 0.2.0, whose `auto` depended on the hardware."""
    history: str
    """A digest of the scans that the method had learnt from by then."""

    error: str = ""
    """Why there is no mask."""
    mask: str = ""
    files: tuple[str, ...] = ()
    checksums: dict[str, str] | None = None
    """Of those files, once they are written. None in 0.1.0's records."""
    classes: dict[int, str] = {}
    """The names under which the files were written."""
    extras: tuple[Extra, ...] = ()
    extras_error: str = ""
    """Why the mask lacks a file that `save` asked for."""
    columns: Columns = Columns()

    scored_against: str = ""
    """A digest of the label and the evaluation settings behind `scores`."""
    scores: list[dict[str, Any]] = []
    label_error: str = ""

    def status(self, *, labelled: bool) -> tuple[str, str]:
        """The `status` and `error` of cases.csv."""
        problems = {
            "failed": self.error,
            "incomplete": self.extras_error,
            "unscored": self.label_error if labelled else "",
        }
        return next(((status, error) for status, error in problems.items() if error), ("ok", ""))


def case_row(visit: Visit, record: Record, classes: Mapping[int, str]) -> dict[str, Any]:
    """A row of cases.csv, whatever command writes it."""
    status, error = record.status(labelled=visit.case.label is not None)
    return (
        _key(visit)
        | {"position": visit.position, "status": status}
        | record.columns.cells(classes)
        | {"mask": record.mask, "error": error, "version": record.version}
    )


def _key(visit: Visit) -> dict[str, Any]:
    return {
        "method": visit.lane.method.label,
        "site": visit.case.site,
        "case": visit.case.name,
        "patient": visit.case.patient,
        "seed": visit.lane.seed,
        "round": visit.round,
    }


def write_tables(
    root: Path, visits: Sequence[Visit], records: Mapping[Slot, Record], classes: Mapping[int, str]
) -> None:
    cases, scores = [], []
    for visit in visits:
        record = records[visit.slot]
        row = case_row(visit, record, classes)
        cases.append(row if visit.round == visits[-1].round else row | {"mask": ""})
        if visit.case.label:
            scores += [_key(visit) | score for score in record.scores]
    write_table(pd.DataFrame(cases), root / "cases.csv")
    if scores:
        write_table(pd.DataFrame(scores), root / "scores.csv")
    else:
        (root / "scores.csv").unlink(missing_ok=True)

"""A run's folder, read back as DataFrames."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from medtta.errors import InputError
from medtta.evaluation.comparison import dice_table
from medtta.evaluation.display import Table
from medtta.evaluation.summary import summarise
from medtta.evaluation.tables import read_table
from medtta.report.review import review_list, review_table

READABLE_FORMAT = 1
_SCORE_COLUMNS = ["method", "site", "case", "patient", "seed", "round", "class", "dice"]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What a run found. Printing it gives the table of Dice per site and method."""

    folder: Path
    scores: pd.DataFrame
    """A row per method, site, case and class; empty where no case has a label."""
    cases: pd.DataFrame
    """A row per method, site and case."""
    record: dict[str, Any]
    """The contents of run.json."""

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row per method, site and class, with the paired statistics of Dice."""
        return summarise(self.scores)

    @cached_property
    def review(self) -> pd.DataFrame:
        """A row per method and case, the lowest quality first."""
        return review_list(self.cases)

    def __repr__(self) -> str:
        return str(self._table())

    def _table(self) -> Table:
        return review_table(self.cases) if self.scores.empty else dice_table(self.summary)


def load_results(folder: str | Path) -> Results:
    """Read the folder that `medtta run` wrote."""
    folder = Path(folder).expanduser()
    record = _read_record(folder / "run.json")
    scores = folder / "scores.csv"
    return Results(
        folder.absolute(),
        read_table(scores) if scores.exists() else pd.DataFrame(columns=_SCORE_COLUMNS),
        read_table(folder / "cases.csv"),
        record,
    )


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path.parent}: not a finished run, as its run.json is missing or damaged. "
            "Give the `out` folder of `medtta run`, or run the study again to finish it."
        ) from error
    if version != READABLE_FORMAT:
        raise InputError(
            f"{path}: has format {version}, which this version cannot read. Upgrade medtta."
        )
    return record

"""A results folder, read back: its tables as DataFrames, and its scans, masks and labels."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel

from medtta.atomic import write_text
from medtta.data.cohorts.case import Case
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask, structure_path
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError
from medtta.evaluation.comparison import dice_table, statistics_table
from medtta.evaluation.statistics import case_scores, method_order, summarise
from medtta.evaluation.tables import Table, export, read_table
from medtta.names import ALL
from medtta.report.review import review_list, review_table

READABLE_FORMAT = 1
_KEY_TYPES = {"method": str, "site": str, "case": str, "patient": str, "seed": int, "round": int}
_SCORE_TYPES = _KEY_TYPES | {"class": str, "dice": float, "detection": str}
_CASE_TYPES = _KEY_TYPES | {"status": str, "quality": float}


class Digests(BaseModel):
    """Of what decided a run's scores, by content. The keys of the last two are `site/case`."""

    methods: dict[str, dict[str, str]] = {}
    """For each method, all but the seed and the scans, each under its name in a message."""
    scans: dict[str, str] = {}
    labels: dict[str, str] = {}


class Provenance(BaseModel):
    """What run.json holds."""

    format: int = READABLE_FORMAT
    versions: dict[str, str]
    config: dict[str, Any]
    checkpoint_hash: str
    seeds: list[int]
    methods: list[str] = []
    settings: dict[str, dict[str, Any]] = {}
    notes: dict[str, list[str]]
    classes: dict[int, str]
    overlapping: bool
    order: dict[int, list[tuple[str, int]]] = {}
    """For each seed, every (site, round) in turn."""
    cases: Mapping[str, Sequence[Case]]
    digests: Digests | None = None
    """None up to 0.2.0."""

    def save(self, folder: Path) -> None:
        write_text(folder / "run.json", json.dumps(self.model_dump(mode="json"), indent=1))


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
    def provenance(self) -> Provenance:
        return Provenance.model_validate(self.record)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row per method, site and class, with the paired statistics of Dice."""
        return summarise(self.scores)

    @cached_property
    def review(self) -> pd.DataFrame:
        """A row per method and case, the lowest quality first."""
        return review_list(self.cases)

    @property
    def methods(self) -> list[str]:
        """The methods' labels, `source` first."""
        return method_order(self.cases["method"].unique())

    @property
    def classes(self) -> dict[int, str]:
        return self.provenance.classes

    def paired(self, method: str, structure: str = ALL) -> pd.DataFrame:
        """A row per scored case: the method's `dice`, the unadapted `baseline`, the `change`."""
        self.check_method(method)
        if self.scores.empty:
            return pd.DataFrame(columns=["site", "patient", "case", "dice", "baseline", "change"])
        cases = self._case_scores
        check_choice("class", structure, cases["class"].unique())
        chosen = cases[(cases["method"] == method) & (cases["class"] == structure)]
        return chosen.dropna(subset="change").reset_index(drop=True)

    def check_method(self, method: str) -> None:
        check_choice("method", method, self.methods)

    def table(self) -> Table:
        """Dice per site and method; without labels, each method's quality and decisions."""
        if self.scores.empty:
            return review_table(self.cases)
        return dice_table(self.summary, self.methods)

    def statistics(self, metric: str = "dice") -> pd.DataFrame:
        """Like `summary`, with the paired statistics of any metric in `scores`."""
        if self.scores.empty:
            raise InputError(f"{self.folder}: no case has a score. Add labels, and run again.")
        return summarise(self.scores, metric)

    def export(self, path: str | Path, metric: str = "dice") -> None:
        """Save `statistics(metric)` as .csv, .md or .tex."""
        statistics = self.statistics(metric)
        export(statistics, statistics_table(statistics), Path(path))

    @cached_property
    def _case_scores(self) -> pd.DataFrame:
        return case_scores(self.scores)

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def check_choice(kind: str, name: str, names: Collection[str]) -> None:
    if name not in names:
        raise InputError(f"This run has no {kind} {name!r}. Choose from: {', '.join(names)}.")


def load_results(folder: str | Path) -> Results:
    """Read the folder that `medtta run` wrote."""
    folder = Path(folder).expanduser()
    record = _read_record(folder / "run.json")
    scores = folder / "scores.csv"
    return Results(
        folder.absolute(),
        _read_rows(scores, _SCORE_TYPES)
        if scores.exists()
        else pd.DataFrame(columns=list(_SCORE_TYPES)),
        _read_rows(folder / "cases.csv", _CASE_TYPES),
        record,
    )


def _read_rows(path: Path, types: Mapping[str, type]) -> pd.DataFrame:
    table = read_table(path)
    try:
        return table.astype(types)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path}: its columns are not those that medtta wrote; a spreadsheet may have saved it "
            "anew. Run the study again, which rewrites the tables without adapting again."
        ) from error


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format"]) == READABLE_FORMAT:
            Provenance.model_validate(record)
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


def read_case(
    results: Results, site: str, name: str, methods: Iterable[str]
) -> tuple[Volume, dict[str, Mask], Mask | None]:
    """The scan, each method's mask, and the reference if the case was scored."""
    check_choice("site", site, results.provenance.cases)
    cases = {case.name: case for case in results.provenance.cases[site]}
    check_choice(f"case at {site} called", name, cases)
    rows = results.review.query("site == @site and case == @name").set_index("method")
    scan = cases[name].read_scan()
    masks = {}
    for method in methods:
        if rows.at[method, "status"] == "failed":
            raise InputError(f"{method} made no mask of {name}: {rows.at[method, 'error']}")
        path = results.folder / rows.at[method, "mask"]
        masks[method] = read_saved_mask(
            path, results.classes, results.provenance.overlapping, scan.grid
        )
    scored = cases[name].label and (rows["status"] != "unscored").all()
    return scan, masks, cases[name].read_label(scan.grid, results.classes) if scored else None


def read_saved_mask(
    path: Path, classes: Mapping[int, str], overlapping: bool, grid: Grid | None = None
) -> Mask:
    """What `Mask.save(path)` wrote: one file, or one for each overlapping class."""
    if not overlapping:
        return read_mask(path, grid, classes=classes, predicted=True)
    files = {value: structure_path(path, name) for value, name in classes.items()}
    grid = grid or read_mask(next(iter(files.values()))).grid
    structures = ((value, read_mask(file, grid).select(1)) for value, file in files.items())
    return Mask.of_structures(structures, grid)

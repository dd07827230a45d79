"""A results folder, read back: its tables as DataFrames, and its scans, masks and labels."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Volume
from medtta.engine.fingerprints import digest_scan
from medtta.engine.store import CASES, Provenance, read_provenance, read_saved_mask
from medtta.errors import InputError
from medtta.evaluation.comparison import dice_table, statistics_table
from medtta.evaluation.statistics import case_scores, method_order, summarise
from medtta.evaluation.tables import Table, export, read_table
from medtta.names import ALL
from medtta.report.review import review_list, review_table

_KEY_TYPES = {"method": str, "site": str, "case": str, "patient": str, "seed": int, "round": int}
_SCORE_TYPES = _KEY_TYPES | {"class": str, "dice": float, "detection": str}
_CASE_TYPES = _KEY_TYPES | {"status": str, "quality": float}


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
    """Read the folder that `medtta run`, `medtta segment` or `medtta serve` wrote."""
    folder = Path(folder).expanduser()
    record = read_provenance(folder)
    scores = folder / "scores.csv"
    return Results(
        folder.absolute(),
        _read_rows(scores, _SCORE_TYPES)
        if scores.exists()
        else pd.DataFrame(columns=list(_SCORE_TYPES)),
        _read_rows(folder / CASES, _CASE_TYPES),
        record,
    )


def _read_rows(path: Path, types: Mapping[str, type]) -> pd.DataFrame:
    table = read_table(path)
    try:
        return table.astype(types)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path}: its columns are not those that medtta wrote; a spreadsheet may have saved it "
            "anew. Run the same command again, which rewrites the tables."
        ) from error


def read_case(
    results: Results, site: str, name: str, methods: Iterable[str]
) -> tuple[Volume, dict[str, Mask], Mask | None]:
    """The scan, each method's mask, and the reference if the case was scored."""
    check_choice("site", site, results.cases["site"].unique())
    rows = results.review.query("site == @site")
    check_choice(f"case at {site} called", name, rows["case"].unique())
    rows = rows.query("case == @name").set_index("method")
    case = _recorded_case(results.provenance, site, name)
    scan, masks = case.read_scan(), {}
    for method in filter(rows.index.__contains__, methods):  # `segment` makes no unadapted mask
        if rows.at[method, "status"] == "failed":
            raise InputError(f"{method} made no mask of {name}: {rows.at[method, 'error']}")
        path = results.folder / rows.at[method, "mask"]
        masks[method] = read_saved_mask(
            path, results.classes, results.provenance.overlapping, scan.grid
        )
    scored = case.label and (rows["status"] != "unscored").all()
    return scan, masks, case.read_label(scan.grid, results.classes) if scored else None


def _recorded_case(provenance: Provenance, site: str, name: str) -> Case:
    """A mask is never drawn on another scan that has taken its scan's place."""
    case = next((case for case in provenance.cases.get(site, ()) if case.name == name), None)
    if case is None:
        raise InputError(f"The folder does not record where the scan of {name} is.")
    then = provenance.digests and provenance.digests.scans.get(f"{site}/{name}")
    if then and all(map(Path.exists, case.image_files)) and digest_scan(case) != then:
        raise InputError(f"{case.images[0]}: has changed since its mask was made.")
    return case

"""The scores of several runs as one table, in which every method has the same cases."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from medtta.errors import InputError
from medtta.evaluation.summary import CASE, last_round, with_class_means
from medtta.names import some_of
from medtta.report.results import Results, check_choice

_VISIT = ["seed", *CASE]
_SETUP = ("preprocess", "precision", "largest_component", "reset", "rounds", "site_order")


@dataclass
class _Entry:
    """One method's rows, from all the runs that ran it in the same way."""

    label: str
    run: str
    recipe: object
    rows: pd.DataFrame

    def takes(self, other: "_Entry") -> bool:
        both = self.rows.merge(other.rows, on=_VISIT).dropna(subset=["dice_x", "dice_y"])
        same = (self.label, self.recipe) == (other.label, other.recipe)
        return same and np.allclose(both["dice_x"], both["dice_y"])


def pooled(runs: Sequence[Results], structure: str, each_round: bool) -> pd.DataFrame:
    """A row per method, seed and case. `label` is the method's in its own run."""
    _check_comparable(runs)
    names = [run.folder.name for run in runs]
    entries: list[_Entry] = []
    for run, name in zip(runs, names, strict=True):
        title = name if names.count(name) == 1 else str(run.folder)
        for label, rows in _rows(run, structure, each_round).groupby("method", sort=False):
            new = _Entry(str(label), title, _recipe(run, rows["label"].iloc[0]), rows)
            if twin := next((entry for entry in entries if entry.takes(new)), None):
                both = pd.concat([twin.rows, rows]).sort_values("dice", key=pd.isna, kind="stable")
                twin.rows = both.drop_duplicates(_VISIT)
            else:
                entries.append(new)
    counts = Counter(entry.label for entry in entries)
    tables = [
        e.rows.assign(method=e.label + f" ({e.run})" * (counts[e.label] > 1)) for e in entries
    ]
    return pd.concat(tables, ignore_index=True)


def on_shared_cases(rows: pd.DataFrame, intersect: bool) -> tuple[pd.DataFrame, list[str]]:
    """The rows of the cases that every method has a score for, and a note on any others."""
    scored = rows.pivot(index=CASE, columns=["method", "seed"], values="dice").notna()
    scored = scored[scored.any(axis=1)]
    shared = scored.all(axis=1)
    lacking = ["/".join(case) for case in scored.index[~shared]]
    lackers = scored.columns[~scored.all()].unique("method")
    gap = f"{some_of(lacking)}, without a score from {some_of(list(lackers))}" if lacking else ""
    if not shared.any():
        raise InputError(
            f"No case was scored by every method: {gap}. Compare runs on the same sites, "
            "under the same site names, and with the same model for each site."
        )
    if lacking and not intersect:
        raise InputError(
            f"The methods were scored on different cases: {gap}. Finish those runs, or add "
            f"--intersect to compare the {shared.sum()} case(s) that all of them have."
        )
    kept = rows[pd.MultiIndex.from_frame(rows[CASE]).isin(scored.index[shared])]
    return kept, [f"{len(lacking)} case(s) are left out: {gap}."] if lacking else []


def _rows(run: Results, structure: str, each_round: bool) -> pd.DataFrame:
    """With a row of gaps for each case that failed, so that no method can drop out unseen."""
    rounds = [part for _, part in run.scores.groupby("round")] if each_round else []
    scores = pd.concat(
        with_class_means(part).assign(round=part["round"].max())
        for part in rounds or [last_round(run.scores)]
    )
    check_choice("class", structure, scores["class"].unique())
    cases = run.cases if each_round else last_round(run.cases)
    keys = ["method", "patient", "round", *_VISIT]
    rows = cases.reindex(columns=[*keys, "seconds"])
    rows = rows.merge(scores[scores["class"] == structure], how="left", on=keys)
    rows["label"] = rows["method"]
    varies = rows.groupby(["method", *_VISIT])["dice"].transform("nunique") > 1
    varies = varies.groupby(rows["method"]).transform("any")
    rows["method"] = rows["method"].mask(
        varies, rows["method"] + ", round " + rows["round"].map(str)
    )
    return rows.drop_duplicates(["method", *_VISIT])


def _recipe(run: Results, label: str) -> list[Any]:
    made = run.provenance
    return [made.checkpoint_hash, made.settings.get(label), *map(made.config.get, _SETUP)]


def _check_comparable(runs: Sequence[Results]) -> None:
    first = runs[0]
    for run in runs:
        if run.scores.empty:
            raise InputError(f"{run.folder}: no case has a score. Add labels, and run again.")
        if list(run.classes.values()) != list(first.classes.values()):
            raise InputError(
                f"{run.folder}: scores {', '.join(run.classes.values())}, but {first.folder} "
                f"scores {', '.join(first.classes.values())}. Give both the same `classes`."
            )
        # Hospitals reuse names, but a reference's size is a fair fingerprint.
        keys = [*CASE, "class"]
        for other in runs:
            both = _references(run).merge(_references(other), on=keys)
            differing = both[~np.isclose(both["size_x"], both["size_y"], equal_nan=True)]
            if len(differing):
                raise InputError(
                    f"{'/'.join(differing[CASE].iloc[0])} has one label in {run.folder} and "
                    f"another in {other.folder}. Score both runs against the same labels, or "
                    "give different sites different names."
                )


def _references(run: Results) -> pd.DataFrame:
    scores = run.scores.drop_duplicates([*CASE, "class"])
    return scores[[*CASE, "class"]].assign(size=scores.filter(regex="^reference_").max(axis=1))

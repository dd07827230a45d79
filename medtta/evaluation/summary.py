"""From a row per case and class to the comparison of each method with the unadapted model."""

from collections.abc import Iterable
from dataclasses import asdict
from math import nan

import pandas as pd

from medtta.errors import InputError
from medtta.evaluation.metrics import METRICS
from medtta.evaluation.statistics import PairedTest, holm, paired_test
from medtta.names import ALL, BASELINE

MARGIN = 0.02  # a case is helped or harmed when its Dice moves by more than this

CASE = ["site", "case"]
_ROW = ["method", "site", "patient", "case", "class"]
_NO_COMPARISON = {"helped": nan, "harmed": nan, "worst_loss": nan, **asdict(PairedTest())}


def method_order(methods: Iterable[str]) -> list[str]:
    """Each method once: the unadapted model first, then the others as they came."""
    return sorted(dict.fromkeys(methods), key=lambda method: method != BASELINE)


def last_round(table: pd.DataFrame) -> pd.DataFrame:
    """Where sites were repeated, each method's rows from its last pass over each site."""
    return table[table["round"] == table.groupby(["method", "site"])["round"].transform("max")]


def case_scores(scores: pd.DataFrame, metric: str = "dice") -> pd.DataFrame:
    """A row per method, case and class (with ALL), averaged over seeds and paired with `source`.

    `baseline` is the unadapted model's `metric` on that case, and `change` the method's minus it.
    """
    return _paired(with_class_means(last_round(scores)), metric)


def summarise(scores: pd.DataFrame, metric: str = "dice") -> pd.DataFrame:
    """A row per method, site and class: each metric's mean over cases, and statistics of one.

    The statistics take each patient's mean as one observation.
    """
    if scores.empty:
        return pd.DataFrame(columns=["method", "site", "class", "cases", "patients", "dice"])
    if metric not in _metrics(scores):
        raise InputError(f"No metric {metric!r} here. Use one of: {', '.join(_metrics(scores))}.")
    seeded = with_class_means(last_round(scores))
    summary = pd.concat(
        [_describe(seeded, metric, ["site"]), _describe(seeded, metric, []).assign(site=ALL)]
    )
    # One family of tests is every method at every site; the pooled tests are another.
    families = summary.groupby([summary["class"].to_numpy(), (summary["site"] == ALL).to_numpy()])
    summary.insert(summary.columns.get_loc("p") + 1, "p_holm", families["p"].transform(holm))
    return _in_order(summary, scores)


def _metrics(scores: pd.DataFrame) -> list[str]:
    return [metric for metric in METRICS if metric in scores]


def _averaging(scores: pd.DataFrame) -> dict[str, str]:
    return dict.fromkeys(_metrics(scores), "mean") | {"missed": "any", "spurious": "any"}


def with_class_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Add each case's mean over its classes. Regions stay out: they repeat those classes."""
    counted = scores.assign(
        missed=scores["detection"] == "missed", spurious=scores["detection"] == "spurious"
    )
    how = _averaging(scores)
    keys = ["method", "site", "patient", "case", "seed"]
    means = counted[~counted["region"]].groupby(keys, sort=False, as_index=False).agg(how)
    return pd.concat([means.assign(**{"class": ALL}), counted[[*keys, "class", *how]]])


def _paired(seeded: pd.DataFrame, metric: str) -> pd.DataFrame:
    cases = seeded.groupby(_ROW, sort=False, as_index=False).agg(_averaging(seeded))
    unadapted = cases.loc[cases["method"] == BASELINE, [*CASE, "class", metric]]
    cases = cases.merge(unadapted.rename(columns={metric: "baseline"}), how="left")
    return cases.assign(change=cases[metric] - cases["baseline"])


def _describe(seeded: pd.DataFrame, metric: str, scope: list[str]) -> pd.DataFrame:
    keys = ["method", *scope, "class"]
    cases = _paired(seeded, metric).assign(dice_change=_paired(seeded, "dice")["change"])
    seed_sd = seeded.groupby([*keys, "seed"])[metric].mean().groupby(keys).std()
    compared = BASELINE in set(cases["method"])
    return pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | _means(group, metric)
        | {"seed_sd": seed_sd[key]}
        | (_comparison(group, metric) if compared and key[0] != BASELINE else _NO_COMPARISON)
        for key, group in cases.groupby(keys, sort=False)
    )


def _per_patient(cases: pd.DataFrame, column: str) -> pd.Series:
    # Hospitals number their patients independently, so a name is only unique within its site.
    return cases.groupby(["site", "patient"])[column].mean()


def _means(cases: pd.DataFrame, metric: str) -> dict[str, object]:
    # A gap means that the cases differ in their units, and then they have no mean.
    patients = _per_patient(cases, metric)
    return {
        "cases": len(cases),
        "patients": len(patients),
        **cases[_metrics(cases)].mean(skipna=False),
        "missed": cases["missed"].sum(),
        "spurious": cases["spurious"].sum(),
        "metric": metric,
        "patient_mean": patients.mean(skipna=False),
        "patient_sd": patients.std(skipna=False),
        "patient_median": patients.median(skipna=False),
    }


def _comparison(cases: pd.DataFrame, metric: str) -> dict[str, object]:
    # Rounded, so that a change of exactly the margin does not fall either way by chance.
    dice_change = cases["dice_change"].round(12)
    differences = _per_patient(cases.dropna(subset="dice_change"), "change")
    test = (
        PairedTest(note="not measured in this unit")
        if differences.isna().any()
        else paired_test(differences.to_numpy(), metric)
    )
    return {
        "helped": (dice_change > MARGIN).sum(),
        "harmed": (dice_change < -MARGIN).sum(),
        "worst_loss": dice_change.clip(upper=0).abs().max(),
        **asdict(test),
    }


def _in_order(summary: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    order = {
        "method": method_order(scores["method"]),
        "site": [*scores["site"].unique(), ALL],
        "class": [*scores["class"].unique(), ALL],
    }
    ordered = summary.sort_values(list(order), key=lambda names: names.map(order[names.name].index))
    return ordered.astype({"helped": "Int64", "harmed": "Int64"}).reset_index(drop=True)

"""What `medtta commission` gains with 0, 1, 2 and 4 labels, and on scans that come later.

MEDTTA_DATA=... python benchmarks/commissioning.py [--only heart] [--print]

Each trial's scores are cached under --out, so several processes can share the work. The labels
that a trial is not given serve only to score the folder that it wrote.
"""

import argparse
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import fresh_networks
import lesions
import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout
from studies import PANEL, dice_and_harm, dice_of, print_table

from medtta.commissioning import command
from medtta.config.loading import load_config
from medtta.data.cohorts.sites import find_cases
from medtta.engine.pipeline import Pipeline, resolve_plan
from medtta.engine.session import Session

CURVES = ("abdomen_unet", "heart_unet", "prostate_monai")
LABELS = (0, 1, 2, 4)
PICTURES = ("breast", "polyp_smp")


@dataclass(frozen=True)
class Trial:
    group: str
    study: str
    labels: int = 0
    with_source: bool = True

    @property
    def name(self) -> str:
        return f"{self.group}-{self.study}-{self.labels}-{'with' if self.with_source else 'no'}"

    def matches(self, only: str) -> bool:
        if only != "headline":
            return only in self.name
        alone = (self.labels, self.with_source) == (0, False)
        return alone or self in [Trial("first", s, int(s in CURVES)) for s in (*CURVES, *PICTURES)]


def all_trials(panel: list[str]) -> list[Trial]:
    return [
        *(Trial("first", study, labels) for study in CURVES for labels in (0, 1)),
        *(Trial("first", study) for study in panel if study not in CURVES),
        *(Trial("unshifted", study) for study in panel if study != "cord"),
        *(Trial("fresh", study) for study in ("lesions", *fresh_networks.NETWORKS)),
        *(Trial(group, study, 1) for group in ("suggested", "later") for study in CURVES),
        *(Trial("first", study, labels, False) for labels in (0, 1) for study in CURVES),
        Trial("first", "prostate_nnunet", 0, False),
        *(Trial("first", s, n, kept) for n in (2, 4) for kept in (True, False) for s in CURVES),
    ]


def scores_of(trial: Trial, config: dict | Path, out: Path) -> pd.DataFrame:
    loaded = load_config(config, {} if trial.with_source else {"source": None})
    sites = {"validation": loaded.source.val} if trial.group == "unshifted" else loaded.sites
    rows = []
    for site, spec in sites.items():
        cases = find_cases(site, spec)
        given = cases[: len(cases) // 2] if trial.group == "later" else cases
        labelled = given[: trial.labels]
        if trial.group == "suggested":
            earlier = pd.read_csv(out / f"{Trial('first', trial.study).name}.csv")
            name = earlier.query("site == @site")["label_next"].iloc[0]
            labelled = [case for case in cases if case.name == name]
        folder = out / "work" / f"{trial.study}-{trial.with_source}"
        listed = [(case.images[0], case.label if case in labelled else "") for case in given]
        (manifest := folder / f"{site}.csv").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(listed, columns=["image", "label"]).to_csv(manifest, index=False)
        keys = loaded.model_dump(exclude_unset=True) | {"methods": ["auto"]}
        keys["sites"] = {site: spec.model_dump(include={"label_map"}) | {"path": manifest}}
        started = time.process_time()
        with patch.object(command, "Review", wraps=command.Review) as review:
            result = command.commission(keys, out=folder)[site]
        shared = {"site": site, "chosen": result.record.chosen, "label_next": result.label_next[0]}
        shared["seconds"] = time.process_time() - started
        shared["expected"] = 100 * np.mean([one.mean for one in result.record.expected_dice])
        unseen = cases[len(given) :] or [case for case in cases if case not in labelled]
        tried = review.call_args.args[0].masks
        rows += [shared | row for row in _scored(result.config, tried, cases, unseen)]
    return pd.DataFrame(rows)


def _scored(config, tried, cases, unseen):
    """`auto`'s stream is slow, so where it was chosen, the masks of its trial stand for it."""
    plan = resolve_plan(load_config(config))
    pipeline, method = Pipeline(plan.setup), plan.methods[-1]
    classes = tried["auto"].site.classes
    session = Session(pipeline, method, calibration=plan.setup.calibration)
    for case in unseen:
        masks = {
            label: trial.mask(own)
            for label, trial in tried.items()
            for own in trial.columns
            if own.name == case.name
        }
        reused = masks.get("auto") if method.name == "auto" else None
        masks["commissioned"] = mask = reused or session.segment(pipeline.read(case)).mask
        truth = case.read_label(mask.grid)
        row = {label: _dice(one, truth, classes.scored) for label, one in masks.items()}
        yield row | {"case": case.name, "position": cases.index(case)}


def _dice(mask, truth, values):
    return np.mean([dice_of(mask.select(value), truth.select(value)) for value in values])


def show(rows: pd.DataFrame) -> None:
    def cell(own, column="commissioned"):
        return dice_and_harm(own[column], own["source"]) if len(own) else "–"

    first = rows.query("group == 'first' and with_source")
    plain = rows.query("labels == 0 and with_source")
    tables = dict([*plain.groupby("group")], one_label=first.query("labels == 1"))
    tables["from_nothing"] = rows.query("labels == 0 and not with_source")
    for title, table in tables.items():
        if table.empty:
            continue
        lines, studies = [], table.groupby("study")
        for study, own in studies:
            tuned = own.groupby("site")["chosen"].first() == "fine-tuned"
            figures = f"{own['source'].mean():.1f}", cell(own, "auto"), cell(own)
            lines.append([f"{study} ({len(own)})", *figures, f"{tuned.sum()} of {len(tuned)}"])
        means = studies[["source", "auto", "commissioned"]].mean().mean()
        lines.append(["mean", *map("{:.1f}".format, means), ""])
        header = ["Study (cases)", "`source`", "`auto`", "Commissioned", "Sites fine-tuned"]
        print_table(header, lines, f"commissioning_{title}")

    curves = rows.query("group == 'first' and study in @CURVES and position >= @LABELS[-1]")
    lines = [
        [f"{study}, {'with' if kept else 'without'} source scans"]
        + [cell(own[own["labels"] == count]) for count in LABELS]
        for (study, kept), own in curves.groupby(["study", "with_source"])
    ]
    if (curves["labels"] == LABELS[-1]).any():
        print_table(["Labels at each site", *map(str, LABELS)], lines, "commissioning_curves")

    case = ["study", "site", "case"]
    for group, other in (("suggested", "first by name"), ("later", "seen unlabelled")):
        both = rows[rows["group"] == group].merge(
            first.query("labels == 1"), on=case, suffixes=(f" {group}", "")
        )
        lines = [
            [
                f"{study} ({len(own)})",
                cell(own, "auto"),
                cell(own),
                cell(own, f"commissioned {group}"),
            ]
            for study, own in both.groupby("study")
        ]
        if lines:
            print_table(["Study (cases)", "`auto`", other, group], lines, f"commissioning_{group}")

    sites = rows.query("chosen == 'fine-tuned' and labels < 3").groupby(["trial", "site"])
    error = sites["expected"].first() - sites["commissioned"].mean()
    print(f"Expected less true Dice: {error.quantile([0, 0.05, 0.5, 0.95, 1]).round(1).tolist()}")
    print(f"The slowest site took {rows['seconds'].max():.0f} s of one core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/commissioning"))
    parser.add_argument("--networks", type=Path, default=Path("runs/panel/networks"))
    parser.add_argument("--only", default="", help="headline, or part of a trial's name")
    parser.add_argument("--print", action="store_true", help="only print what is cached")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    out, networks = arguments.out.resolve(), arguments.networks.resolve()
    data = Path(os.environ["MEDTTA_DATA"])
    files = {file.stem: file for file in data.glob("studies/*.yaml")}

    def config_of(study):
        if study in fresh_networks.NETWORKS:
            return fresh_networks.prepare(study, data / "data", networks)
        return files.get(study) or lesions.prepare(networks / study)

    tables = []
    for trial in all_trials(list(PANEL)):
        file = out / f"{trial.name}.csv"
        lock = FileLock(out / f"{trial.study}-{trial.with_source}.lock", blocking=False)
        with suppress(Timeout), lock:
            if trial.matches(arguments.only) and not (file.exists() or arguments.print):
                scores_of(trial, config_of(trial.study), out).to_csv(file, index=False)
        if file.exists():
            tables.append(pd.read_csv(file).assign(trial=trial.name, **vars(trial)))
    show(pd.concat(tables, ignore_index=True))


if __name__ == "__main__":
    main()

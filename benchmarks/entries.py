"""A method's Dice and seconds on each case of a study, cached so that processes can share work."""

import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from filelock import FileLock
from panel import calibration_of
from panel_studies import own_sites
from studies import config_file, dice_and_harm, dice_of

from medtta.config.loading import load_config
from medtta.engine.pipeline import Method, Pipeline
from medtta.engine.prediction import predict
from medtta.errors import InputError
from medtta.training.calibration import PARTS


@dataclass(frozen=True)
class Entry:
    method: str
    settings: dict = field(default_factory=dict)
    with_source: bool = False
    rehearsals: int = 0
    """Passes over a site's scans before the one that is scored, for an offline method."""

    @property
    def name(self) -> str:
        words = [self.method, *(f"{key}={value}" for key, value in sorted(self.settings.items()))]
        words += ["with source"] * self.with_source + [f"{self.rehearsals}"] * bool(self.rehearsals)
        return ",".join(words)

    @property
    def resolved(self) -> Method:
        return Method(self.method, self.method, self.settings)


SOURCE = Entry("source")


@cache
def loaded(study: str):
    """Its pipeline, and each site's (case, prepared scan, label)."""
    config = load_config(config_file(study), {"precision": "fp32"})
    pipeline = Pipeline(config)
    return pipeline, {
        site: [(case, pipeline.prepare(volume), label) for case, volume, label in scans]
        for site, scans in own_sites(config)
    }


def scores(study: str, entry: Entry, out: Path, scans=None) -> pd.DataFrame:
    """A row for each case, or none if the method refuses the network.

    `scans` gives other sites in place of the study's own; `out` must then be theirs alone.
    """
    file = out / study / f"{entry.name}.csv"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            torch.set_num_threads(1)
            rows = _rows(study, entry, out, scans() if scans else loaded(study)[1])
            table = pd.DataFrame(rows, columns=["site", "case", "dice", "seconds"])
            table.to_csv(file, index=False)
    return pd.read_csv(file, dtype={"case": str}).set_index(["site", "case"])


def _rows(study, entry, out, sites):
    pipeline, calibration = loaded(study)[0], None
    if entry.with_source:
        with FileLock(out / study / "calibration.lock"):
            calibration = calibration_of(pipeline, out / study / "calibration", PARTS)
    try:
        adapter = pipeline.adapter(entry.resolved, calibration=calibration)
    except InputError as error:
        print(f"{study}: {error}")
        return
    for site, scans in sites.items():
        adapter.reset()
        started = time.process_time()
        for _, prepared, _ in scans * entry.rehearsals:
            predict(prepared, adapter)
        rehearsing = (time.process_time() - started) / len(scans)
        for case, prepared, label in scans:
            started = time.process_time()
            mask = predict(prepared, adapter).mask
            seconds = rehearsing + time.process_time() - started
            values = range(1, 1 + len(adapter.rating.chosen.output.labels))
            dice = [dice_of(mask.select(value), label == value) for value in values]
            yield site, case, np.mean(dice), seconds


def cell(own: pd.DataFrame, source: pd.DataFrame) -> str:
    if own.empty:
        return "refused"
    if own.equals(source):
        return f"{own['dice'].mean():.1f}"
    return dice_and_harm(own["dice"], source["dice"])

"""How often commissioning doubts a good label, and how often a spoilt one.

MEDTTA_DATA=... python benchmarks/label_doubts.py

Labels are compared with the unadapted network's masks, which is harder than with `auto`'s.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from studies import config_file, print_table

from medtta.commissioning.labels import LabelledScan
from medtta.config.loading import load_config
from medtta.data.cohorts.sites import find_cases
from medtta.engine.pipeline import Pipeline

CHOSEN_ON = "abdomen_unet", "breast", "cord", "heart_unet", "polyp_smp", "prostate_monai"
UNSEEN = "abdomen_strong", "heart_dynunet", "prostate"


def scans_of(file: Path):
    """Each scan's slices, its label and the network's mask, as the network sees them."""
    config = load_config(file)
    pipeline = Pipeline(config)
    for site, spec in config.sites.items():
        for case in find_cases(site, spec):
            prepared = pipeline.read(case).prepared
            label = pipeline.example(
                prepared, case.read_label(prepared.grid, pipeline.classes)
            ).targets
            mask = pipeline.baseline.decide_volume(prepared.slices)
            yield prepared.slices.numpy(), label[:, 0].numpy(), mask[:, 0].numpy()


def versions(label: np.ndarray, other: np.ndarray) -> dict[str, np.ndarray]:
    slices = np.linspace(0, len(other) - 1, len(label)).round().astype(int)
    found = {"Good": label, "Left for right": label[..., ::-1], "Upside down": label[:, ::-1]}
    found |= {"Slices reversed": label[::-1]} if len(label) > 1 else {}
    found |= {"Another scan's": other[slices]} if other.shape[1:] == label.shape[1:] else {}
    if label.max() > 1:
        found["1 and 2 swapped"] = np.where(np.isin(label, (1, 2)), 3 - label, label)
    return found


def doubted(scans: list) -> pd.DataFrame:
    rows = []
    for number, (image, label, mask) in enumerate(scans):
        other = scans[(number + len(scans) // 2) % len(scans)][1]
        row = {}
        for name, given in versions(label, other).items():
            blank = np.zeros(label.shape, bool)
            scan = LabelledScan(given, mask, blank, image.view, picture=len(image) == 1)
            row[name] = bool(scan.doubt(dict.fromkeys(range(256), "")))
        rows.append(row)
    return pd.DataFrame(rows)


def main() -> None:
    rows = []
    for name in (*CHOSEN_ON, *UNSEEN):
        table = doubted(list(scans_of(config_file(name))))
        rows.append({"Study (cases)": f"{name} ({len(table)})"} | dict(table.sum().astype(str)))
    table = pd.DataFrame(rows).fillna("–")
    print_table(list(table), table.to_numpy().tolist(), "label_doubts")


if __name__ == "__main__":
    main()

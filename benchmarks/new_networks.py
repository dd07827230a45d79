"""The defaults on networks that had no say in them, mostly trained at another site: Dice (harmed).

MEDTTA_DATA=... python benchmarks/new_networks.py
"""

import argparse
import os
from pathlib import Path
from typing import NamedTuple

from studies import ROOT, case_dice, cell, print_table

import medtta
from medtta.config.loading import load_config
from medtta.runs.training import train_model
from medtta.source.training import Recipe

METHODS = ["auto", "tsd", "note", "ttn", "cotta", "tent"]
RECIPE = Recipe(steps=1000, batch_size=16, lr=3e-3, flips=True)


class Study(NamedTuple):
    organ: str
    source: str
    sites: list[str]
    network: str
    args: dict


STUDIES = [
    Study(
        "prostate",
        "ucl",
        ["bidmc", "hk", "runmc_train"],
        "SegResNet",
        {"out_channels": 2, "init_filters": 16, "blocks_down": [1, 1, 2, 2]},
    ),
    Study(
        "prostate",
        "hk",
        ["bidmc", "runmc_train", "ucl"],
        "AttentionUnet",
        {"out_channels": 2, "channels": [8, 16, 32, 64, 128], "strides": [2, 2, 2, 2]},
    ),
    Study(
        "cord",
        "source_train",
        ["juntendo", "milan", "nwu", "philips"],
        "DynUNet",
        {
            "out_channels": 3,
            "filters": [16, 32, 64, 96],
            "kernel_size": [3, 3, 3, 3],
            "strides": [1, 2, 2, 2],
            "upsample_kernel_size": [2, 2, 2],
        },
    ),
    Study(
        "breast",
        "spain",
        ["poland_train"],
        "UNet",
        {
            "out_channels": 2,
            "channels": [16, 32, 64, 128, 192],
            "strides": [2, 2, 2, 2],
            "num_res_units": 2,
            "norm": "batch",
        },
    ),
]


def trained(study: Study, folder: Path) -> dict:
    """The study's config, with its network trained unless `folder` holds it already."""
    data = Path(os.environ["MEDTTA_DATA"], "data", study.organ)
    config = {
        "model": {
            "path": folder / "model.safetensors",
            "class": f"monai.networks.nets.{study.network}",
            "args": {"spatial_dims": 2, "in_channels": 1, **study.args},
        },
        "preprocess": {
            "orientation": "LPS",
            "layout": "zyx",
            "intensity": "zscore",
            "size": [128, 128],
        },
        "source": {"train": data / study.source},
        "sites": {site: data / site for site in study.sites},
        "report": {"pictures": False},
    }
    if not config["model"]["path"].exists():
        train_model(load_config(config), RECIPE)
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "new_networks")
    out = parser.parse_args().out
    rows = []
    for study in STUDIES:
        config = trained(study, out / study.network)
        dice = case_dice(medtta.run(config, methods=METHODS, out=out / study.network / "run"))
        worst = (dice["auto"] - dice["source"]).min()
        name = f"{study.network}, {study.organ} from {study.source} ({len(dice)})"
        rows.append([name, *(cell(dice, m) for m in ["source", *METHODS]), f"{worst:.1f}"])
    print_table(["", "source", *METHODS, "auto's worst change"], rows)


if __name__ == "__main__":
    main()

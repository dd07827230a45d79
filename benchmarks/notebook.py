"""The first notebook on real scans: abdomen_unet in memory, one label, and no source scans.

MEDTTA_DATA=/path/to/data python benchmarks/notebook.py

The notebook's own cells run, but for the one that it marks for real data. The label is that of the
first case by name, and the other cases are scored.
"""

import argparse
import json
import os
import shutil
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from monai.networks.nets import UNet
from safetensors.torch import load_file
from studies import ROOT, dice_and_harm, print_table

import medtta
from medtta.evaluation.folders import evaluate

NOTEBOOK = ROOT / "notebooks" / "1_segment_review_commission.ipynb"
FOLDERS = {"Unadapted": "unadapted", "`segment`": "masks", "`commission`": "better_masks"}


def main(data: Path) -> None:
    study = yaml.safe_load((data / "studies/abdomen_unet.yaml").read_text())
    network = UNet(**study["model"]["args"])
    network.load_state_dict(load_file(data / "models/abdomen_unet.safetensors"))
    settings = {key: study[key] for key in ("preprocess", "classes")}

    shutil.copytree(data / "data/abdomen/mri/images", "scans/images", copy_function=shutil.copyfile)
    first, *others = sorted((data / "data/abdomen/mri/labels").iterdir())
    for folder, labels in {"scans/labels": [first], "references": others}.items():
        Path(folder).mkdir()
        for label in labels:
            shutil.copyfile(label, Path(folder, label.name))

    medtta.load(network, method="source", **settings).segment("scans", out="unadapted")
    started, names = time.monotonic(), {"model": medtta.load(network, **settings), "scans": "scans"}
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    for cell in [cell for cell in cells if cell["cell_type"] == "code"][1:]:
        exec("".join(cell["source"]), names)
    minutes = (time.monotonic() - started) / 60

    scores = (evaluate(out, "references", classes=study["classes"]) for out in FOLDERS.values())
    plain, *dice = (100 * one.scores.groupby("case")["dice"].mean() for one in scores)
    adapted = [dice_and_harm(one, plain) for one in dice]
    row = [f"abdomen_unet ({len(plain)})", f"{plain.mean():.1f}", *adapted, f"{minutes:.0f}"]
    print_table(["Study (cases)", *FOLDERS, "Minutes"], [row], "notebook")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    data = Path(os.environ["MEDTTA_DATA"]).absolute()
    with TemporaryDirectory() as folder, chdir(folder):
        main(data)

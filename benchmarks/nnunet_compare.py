"""Compare `source` with nnU-Net's own predictor, and adapt the models of nnunet_train.py.

    MEDTTA_DATA=... python benchmarks/nnunet_compare.py FOLDER [METHOD]...

Every prostate target case is used. The methods default to auto and tsd.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

import medtta

SITES = ("bidmc", "hk", "ucl")


def agreement_with_nnunet(model: Path, data: Path, masks: Path) -> list[float]:
    """Each case's Dice between the two tools. Mirroring is off in both."""
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), ("all",))
    reader = predictor.plans_manager.image_reader_writer_class()
    scores = []
    for site in SITES:
        for scan in sorted((data / site / "images").glob("*.nii.gz")):
            theirs = predictor.predict_single_npy_array(*reader.read_images([str(scan)])) > 0
            ours = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(masks / site / scan.name)) > 0
            total = ours.sum() + theirs.sum()
            scores.append(2 * (ours & theirs).sum() / total if total else 1.0)
    return scores


def main(folder: Path, methods: list[str]) -> None:
    data = Path(os.environ["MEDTTA_DATA"], "data", "prostate")
    for model in sorted(folder.glob("results/*/nnUNetTrainer__*")):
        config = {
            "model": {"path": str(model), "orientation": "LPS"},
            "source": {"train": str(data / "runmc_train")},
            "sites": {site: str(data / site) for site in SITES},
            "precision": "fp32",
            "report": {"pictures": False},
        }
        with TemporaryDirectory() as out:
            results = medtta.run(config, methods=methods, out=out)
            scores = agreement_with_nnunet(model, data, Path(out, "masks", "source"))
            print(f"\n{model.name}\n{results}")
        print(f"Dice with nnU-Net's predictor: mean {np.mean(scores):.4f}, least {min(scores):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["auto", "tsd"])

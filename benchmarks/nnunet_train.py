"""Train two very small nnU-Nets, 2d and 3d_fullres, on the prostate source with nnunetv2.

    MEDTTA_DATA=... python benchmarks/nnunet_train.py FOLDER

nnU-Net plans, preprocesses, augments and trains as usual. Only the sizes in its plans and the
number of steps are cut, so that each takes about three minutes on one core.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

DATASET = "Dataset001_Prostate"
FEATURES = [8, 16, 32, 64]
STEPS_PER_EPOCH = 25
EPOCHS = {"2d": 24, "3d_fullres": 14}
SIZES = {
    "2d": {"spacing": [2.0, 2.0], "patch_size": [64, 64], "batch_size": 8},
    "3d_fullres": {"spacing": [1.5, 2.0, 2.0], "patch_size": [16, 48, 48], "batch_size": 2},
}


def link_raw_dataset(source: Path, raw: Path) -> dict:
    images = sorted((source / "images").glob("*.nii.gz"))
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for image in images:
        (raw / "imagesTr" / image.name.replace(".nii", "_0000.nii")).symlink_to(image)
        (raw / "labelsTr" / image.name).symlink_to(source / "labels" / image.name)
    dataset = {
        "channel_names": {"0": "T2"},
        "labels": {"background": 0, "gland": 1},
        "numTraining": len(images),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(dataset))
    return dataset


def shrink(plans: dict) -> None:
    stages = len(FEATURES)
    for name, sizes in SIZES.items():
        configuration = plans["configurations"][name]
        configuration.update(sizes)
        dimensions = len(sizes["patch_size"])
        configuration["architecture"]["arch_kwargs"].update(
            n_stages=stages,
            features_per_stage=FEATURES,
            kernel_sizes=[[3] * dimensions] * stages,
            strides=[[1] * dimensions] + [[2] * dimensions] * (stages - 1),
            n_conv_per_stage=[2] * stages,
            n_conv_per_stage_decoder=[1] * (stages - 1),
        )


def main(folder: Path) -> None:
    for part in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{part}"] = str(folder / part)
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    source = Path(os.environ["MEDTTA_DATA"], "data", "prostate", "runmc_train").resolve()
    dataset = link_raw_dataset(source, folder / "raw" / DATASET)
    planning.extract_fingerprint_dataset(1, num_processes=1, verbose=False)
    plans, name = planning.plan_experiment_dataset(1)
    shrink(plans)
    plans_file = folder / "preprocessed" / DATASET / f"{name}.json"
    plans_file.write_text(json.dumps(plans))
    planning.preprocess_dataset(1, configurations=list(SIZES), num_processes=[1])
    os.environ.update(nnUNet_n_proc_DA="0")  # Augment in this process, which the seeds reach.
    for configuration, epochs in EPOCHS.items():
        torch.manual_seed(0)
        np.random.seed(0)
        plans = json.loads(plans_file.read_text()) | {"continue_training": False}
        trainer = nnUNetTrainer(plans, configuration, "all", dataset, torch.device("cpu"))
        trainer.num_epochs, trainer.num_iterations_per_epoch = epochs, STEPS_PER_EPOCH
        trainer.num_val_iterations_per_epoch = 2
        trainer.logger.plot_progress_png = lambda folder: None  # It costs more than an epoch.
        trainer.run_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

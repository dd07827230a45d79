"""Scans of a bright blob, and a config whose model has not been trained yet."""

import nibabel
import numpy as np
import yaml
from scipy import ndimage

from medtta.config.loading import load_config

SHAPE = (24, 20, 8)
NETWORK = {
    "spatial_dims": 2,
    "in_channels": 1,
    "out_channels": 2,
    "channels": [8, 8],
    "strides": [2],
}
CONFIG = {
    "model": {
        "path": "model.safetensors",
        "class": "monai.networks.nets.UNet",
        "args": NETWORK | {"norm": "batch"},
    },
    "preprocess": {"orientation": "LPS", "layout": "zyx", "intensity": "zscore"},
    "source": {"train": "train", "val": "val"},
    "sites": {"away": "away"},
    "methods": ["tent"],
    "precision": "fp32",
}


def write_nifti(array, path, mm=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(array, np.diag([-mm, -mm, 2, 1])).to_filename(path)


def write_case(site, name, seed, mm=1.0, gain=1.0, value=1):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=SHAPE), 3)
    blob = field > np.quantile(field, 0.7)
    image = gain * (blob + rng.normal(0, 0.1, SHAPE))
    write_nifti(image.astype(np.float32), site / "images" / f"{name}.nii.gz", mm)
    write_nifti(blob.astype(np.uint8) * value, site / "labels" / f"{name}.nii.gz", mm)


def write_study(folder, overrides=None):
    for seed, site in enumerate(["train", "train", "val", "away", "away"]):
        write_case(folder / site, f"case{seed}", seed)
    (folder / "study.yaml").write_text(yaml.safe_dump(CONFIG))
    return load_config(folder / "study.yaml", overrides)

"""A scan's mask by medtta and by nnU-Net's own predictor."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import nibabel
import numpy as np
import torch
from nnunetv2.inference import predict_from_raw_data as inference
from scipy import ndimage

import medtta
from medtta.config.model import ModelSpec
from medtta.data.io.reading import read_scan
from medtta.models.loading import load_model

THICK_SLICES = (-1.0, -1.1, 4.0)
THIN_SLICES = (-1.0, -1.1, 1.5)


def in_float32():
    """nnU-Net's half-precision weights underflow in a window's corners, and tip voxels there."""
    return patch.multiple(
        inference,
        compute_gaussian=partial(inference.compute_gaussian, dtype=torch.float32),
        torch=SimpleNamespace(**vars(torch) | {"half": torch.float32}),
    )


def voxels(seed=0):
    """Smooth, with a border of zeros for nnU-Net to crop."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(27, 23, 9)), 1.5)
    return np.pad(100 + 200 * noise, [(2, 1), (0, 3), (1, 2)]).astype(np.float32)


def write_scan(path, steps=THICK_SLICES):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels(), np.diag([*steps, 1])).to_filename(path)
    return path


def our_mask(scan, method="source", **settings):
    model = load_model(ModelSpec(**settings))
    adapter = medtta.adapt(model.network, method, precision="fp32", **model.options)
    with in_float32():
        return medtta.segment(scan, adapter, model.preprocess)


def their_file(scan, folder, mirror=False, earlier=None):
    """`earlier` is the file that a cascade's previous stage wrote."""
    predictor = inference.nnUNetPredictor(
        use_mirroring=mirror, device=torch.device("cpu"), allow_tqdm=False
    )
    with patch.object(inference, "recursive_find_trainer_class_by_name", _stock_trainer):
        predictor.initialize_from_trained_model_folder(str(folder), None)
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([str(scan)])
    with in_float32():
        labels = predictor.predict_single_npy_array(
            image, properties, earlier and reader.read_seg(str(earlier))[0]
        )
    written = scan.with_name(f"{folder.name}_{scan.name}")
    reader.write_seg(labels, str(written), properties)
    return written


def their_mask(scan, folder, **options):
    return read_scan(their_file(scan, folder, **options)).array[0]


def assert_agree(ours, theirs):
    assert set(np.unique(theirs)) == {0, 1, 2}
    assert (ours.array == theirs).mean() > 0.9995


def _stock_trainer(_):
    """Without importing every other trainer in search of it."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    return nnUNetTrainer

import json
from functools import partial
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
from nnunet_folders import REGIONS, write_results
from nnunetv2.inference import predict_from_raw_data as inference
from PIL import Image
from scipy import ndimage

import medtta
from medtta.config.model import ModelSpec
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan
from medtta.errors import InputError
from medtta.models.loading import load_model, model_files

THICK_SLICES = (-1.0, -1.1, 4.0)
THIN_SLICES = (-1.0, -1.1, 1.5)


@pytest.fixture(autouse=True)
def blend_in_float32(monkeypatch):
    """nnU-Net's half-precision weights underflow in a window's corners, and tip voxels there."""
    gaussian = partial(inference.compute_gaussian, dtype=torch.float32)
    monkeypatch.setattr(inference, "compute_gaussian", gaussian)
    monkeypatch.setattr(
        inference, "torch", SimpleNamespace(**vars(torch) | {"half": torch.float32})
    )


def voxels():
    """Smooth, with a border of zeros for nnU-Net to crop."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(27, 23, 9)), 1.5)
    return np.pad(100 + 200 * noise, [(2, 1), (0, 3), (1, 2)]).astype(np.float32)


def write_scan(path, steps=THICK_SLICES):
    nibabel.Nifti1Image(voxels(), np.diag([*steps, 1])).to_filename(path)
    return path


def our_mask(scan, **settings):
    model = load_model(ModelSpec(**settings))
    adapter = medtta.adapt(model.network, "source", precision="fp32", **model.options)
    return medtta.segment(scan, adapter, model.preprocess)


def their_mask(scan, folder, mirror=False):
    predictor = inference.nnUNetPredictor(
        use_mirroring=mirror, device=torch.device("cpu"), allow_tqdm=False
    )
    predictor.initialize_from_trained_model_folder(str(folder), None)
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([str(scan)])
    written = scan.with_name(f"theirs_{scan.name}")
    reader.write_seg(
        predictor.predict_single_npy_array(image, properties), str(written), properties
    )
    return read_scan(written).array[0]


def assert_agree(ours, theirs):
    assert set(np.unique(theirs)) == {0, 1, 2}
    assert (ours.array == theirs).mean() > 0.9995


@pytest.mark.parametrize(
    ("steps", "plans"),
    [
        (THICK_SLICES, {}),
        (THICK_SLICES, {"labels": REGIONS, "folds": (0, 1)}),
        (THICK_SLICES, {"spacing": (2.9, 1.3, 1.3)}),
        (THIN_SLICES, {"spacing": (2.3, 1.3, 0.8), "transpose": (1, 2, 0)}),
        ((1.5, 1.5, 1.6), {"spacing": (1.5, 1.5, 1.5)}),
        ((1.0, 1.0, 2.0), {"spacing": (1.5, 1.5, 1.5)}),
        ((4.0, 1.0, 1.0), {"spacing": (1.5, 1.5, 3.1)}),
        (THIN_SLICES, {"reader": "NibabelIOWithReorient"}),
        (THIN_SLICES, {"reader": "SimpleITKIOWithReorient"}),
    ],
)
def test_source_gives_the_mask_of_nnunets_own_predictor(tmp_path, steps, plans):
    scan = write_scan(tmp_path / "scan.nii.gz", steps)
    folder = write_results(tmp_path / "model", **plans)
    assert_agree(our_mask(scan, path=folder), their_mask(scan, folder))


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO", "NibabelIOWithReorient"])
@pytest.mark.parametrize("pixdim", [(1.0, 1.0, 1.0), (1.2, 1.6, 2.0)])
def test_a_scan_whose_pixdim_and_sform_disagree_is_resampled_as_by_nnunet(tmp_path, reader, pixdim):
    image = nibabel.Nifti1Image(voxels(), np.diag([-0.8, 0.9, 3, 1]))
    image.header.set_zooms(pixdim)
    image.to_filename(scan := tmp_path / "scan.nii.gz")
    folder = write_results(tmp_path / "model", (1.5, 1.5, 1.5), reader=reader)
    planned = load_model(ModelSpec(path=folder)).preprocess
    theirs, *_ = planned.configuration.preprocessor_class(verbose=False).run_case(
        [str(scan)], None, planned.plans, planned.configuration, planned.dataset
    )
    ours = planned.prepare(read_scan(scan)).slices.transpose(0, 1)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_pictures_agree_too(tmp_path):
    Image.fromarray(voxels()[..., 4].astype(np.uint8)).save(scan := tmp_path / "scan.png")
    folder = write_results(tmp_path / "model", (1.0, 1.0), reader="NaturalImage2DIO")
    assert_agree(our_mask(scan, path=folder), their_mask(scan, folder))


def test_mirroring_follows_the_checkpoints_axes(tmp_path):
    scan, folder = write_scan(tmp_path / "scan.nii.gz"), write_results(tmp_path / "model")
    assert_agree(our_mask(scan, path=folder, mirror=True), their_mask(scan, folder, mirror=True))


def test_orientation_turns_a_scan_as_the_training_scans_were_stored(tmp_path, caplog):
    scan, folder = write_scan(tmp_path / "lps.nii.gz"), write_results(tmp_path / "model")
    nibabel.as_closest_canonical(nibabel.load(scan)).to_filename(tmp_path / "ras.nii.gz")
    turned = our_mask(tmp_path / "ras.nii.gz", path=folder, orientation="lps")
    assert "is stored as" not in caplog.text
    np.testing.assert_array_equal(turned.array[::-1, ::-1], our_mask(scan, path=folder).array)
    assert "is stored as LPS" in caplog.text


def test_regions_become_targets_and_name_only_their_own_labels(tmp_path):
    model = load_model(ModelSpec(path=write_results(tmp_path / "model", (1.1, 1.0), REGIONS)))
    volume = read_scan(write_scan(tmp_path / "scan.nii.gz"))
    labels = np.zeros(volume.grid.shape, np.uint8)
    labels[5:9, 4:6, 3], labels[5, 4, 3] = 1, 2
    targets = model.preprocess.prepare(volume).targets(Mask(labels, volume.grid), "sigmoid", 2)
    assert targets.sum((0, 2, 3)).tolist() == [8, 1]
    assert targets[2, 1, 4, 3] == 1
    assert model.classes == {1: "label_1", 2: "core"}


def test_folds_are_chosen_by_number_or_by_path(tmp_path):
    folder = write_results(tmp_path / "model", folds=(0, 1, "all"))

    def chosen(path=folder, **settings):
        return [file.parent.name for file in model_files(ModelSpec(path=path, **settings))[2:]]

    assert chosen() == ["fold_0", "fold_1"]
    assert chosen(folds="all") == ["fold_all"]
    assert chosen(folds=[1]) == chosen(folder / "fold_1") == ["fold_1"]
    assert chosen(folder / "fold_0" / "checkpoint_final.pth") == ["fold_0"]
    with pytest.raises(InputError, match=r"no fold_3.*It holds fold_0"):
        chosen(folds=3)
    with pytest.raises(InputError, match="such as model"):
        chosen(tmp_path)


def test_a_missing_trainer_is_named_and_the_plans_stand_in(tmp_path, caplog):
    model = load_model(ModelSpec(path=write_results(tmp_path / "model", trainer="OurTrainer")))
    assert type(model.network).__name__ == "PlainConvUNet"
    assert "OurTrainer, is not installed" in caplog.text


def test_a_trainer_that_builds_its_own_network_is_used(tmp_path):
    folder = write_results(tmp_path / "model", trainer="nnUNetTrainerBN")
    with pytest.raises(InputError, match=r"the file lacks .*running_mean"):
        load_model(ModelSpec(path=folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(previous_stage="3d_lowres"), "is a cascade"),
        (lambda plan: plan["architecture"].update(network_class_name="json.dumps"), "json.dumps"),
        (lambda plan: plan["architecture"].pop("arch_kwargs"), "not a usable nnU-Net"),
    ],
)
def test_unusable_plans_are_refused(tmp_path, change, message):
    file = write_results(tmp_path / "model") / "plans.json"
    plans = json.loads(file.read_text())
    change(plans["configurations"]["2d"])
    file.write_text(json.dumps(plans))
    with pytest.raises(InputError, match=message):
        load_model(ModelSpec(path=file.parent))


def test_a_reader_that_cannot_be_repeated_is_refused(tmp_path):
    with pytest.raises(InputError, match="through Tiff3DIO"):
        load_model(ModelSpec(path=write_results(tmp_path / "model", reader="Tiff3DIO")))


def test_a_scan_with_other_channels_is_refused(tmp_path):
    scan = write_scan(tmp_path / "scan.nii.gz")
    with pytest.raises(InputError, match=r"has 2 channel.*takes 1"):
        our_mask([scan, scan], path=write_results(tmp_path / "model"))

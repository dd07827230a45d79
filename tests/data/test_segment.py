from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scan_files import AFFINE, ORIENTATIONS, in_ras, nifti, noise, reoriented
from scipy import ndimage
from torch import nn

import medtta
from medtta.data.io.reading import read_scan
from medtta.engine.prediction import predict
from medtta.methods.source import Source
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.preprocess import Preprocess

RECIPE = {"orientation": "LPS", "layout": "zyx", "intensity": "zscore"}


def thresholds(*levels):
    """A network whose channel k is positive where the input exceeds levels[k]."""
    network = nn.Conv2d(1, len(levels), 1)
    with torch.no_grad():
        network.weight.fill_(1)
        network.bias.copy_(-torch.tensor(levels))
    return medtta.adapt(nn.Sequential(network), "source", output="sigmoid", precision="fp32")


def test_all_48_axis_orders_give_one_mask_in_world_coordinates(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 3, padding=1))
    adapter = medtta.adapt(network, "source", precision="fp32")
    recipe = RECIPE | {"spacing": [2, 0.7, 0.7], "pad": {"multiple": 8}}
    masks = []
    for code in ORIENTATIONS:
        reoriented(nib.Nifti1Image(noise(11, 9, 7), AFFINE), code).to_filename(
            tmp_path / "scan.nii"
        )
        medtta.segment(tmp_path / "scan.nii", adapter, recipe).save(tmp_path / "mask.nii")
        mask = nib.load(tmp_path / "mask.nii")
        masks.append(in_ras(mask.get_fdata(), mask.affine))
    assert len(np.unique(masks[0][0])) > 1
    for voxels, affine in masks:
        assert_array_equal(voxels, masks[0][0])
        assert_allclose(affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 10])
def test_sigmoid_channels_become_structures(tmp_path, count):
    levels = [20.5 * (k + 1) + 0.25 for k in range(count)]
    recipe = RECIPE | {"intensity": "none"}
    mask = medtta.segment(str(nifti(tmp_path / "scan.nii")), thresholds(*levels), recipe)
    assert mask.overlapping == (count > 1)
    for value, level in enumerate(levels, 1):
        assert_array_equal(mask.select(value), noise(6, 5, 4) > level)


def test_maps_lie_on_the_scans_grid(tmp_path):
    recipe = medtta.Preprocess(orientation="SLP", layout="yxz", intensity={"mean": 100, "std": 50})
    prepared = recipe.prepare(read_scan(nifti(tmp_path / "scan.nii")))
    result = predict(prepared, thresholds(0.0), probabilities=True, entropy=True)
    logits = (noise(6, 5, 4) - 100.0) / 50
    assert_allclose(result.probabilities[0], 1 / (1 + np.exp(-logits)), atol=1e-6)
    assert result.entropy.argmax() == np.abs(logits).argmin()


def test_a_wrong_channel_count_names_the_file_and_both_numbers(tmp_path):
    with pytest.raises(medtta.InputError, match=r"scan\.nii: (?=.*\b20\b)(?=.*\b1\b)"):
        medtta.segment(nifti(tmp_path / "scan.nii", noise(6, 5, 4, 20)), thresholds(0.0), RECIPE)


def test_a_bare_network_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(medtta.InputError, match=r"not a Identity.*medtta\.adapt"):
        medtta.segment(nifti(tmp_path / "scan.nii", noise(6, 5, 4)), torch.nn.Identity(), RECIPE)


@pytest.mark.parametrize("method", ["source", "tent", "auto"])
@pytest.mark.parametrize("recipe", [{}, {"pad": {"multiple": 8}}, {"size": [8, 8]}])
def test_asking_for_maps_changes_no_mask_of_a_large_scan(tmp_path, monkeypatch, method, recipe):
    monkeypatch.setattr("medtta.quality.candidate._MOST_KEPT", 0)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
    nib.Nifti1Image(ndimage.gaussian_filter(noise(11, 9, 7), 2), AFFINE).to_filename(
        tmp_path / "a.nii"
    )
    prepared = Preprocess.parse(RECIPE | recipe).prepare(read_scan(tmp_path / "a.nii"))
    prepared = replace(prepared, channel_labels=ChannelLabels((0, 7, 4)))

    def two_visits(**maps):
        adapter = medtta.adapt(network, method, guard=True, batch_size=2)
        masks = [predict(prepared, adapter, **maps).mask.array for _ in range(2)]
        return np.stack(masks), (adapter.outcome, adapter.quality())

    (alone, said), (with_maps, said_too) = two_visits(), two_visits(entropy=True)
    assert_array_equal(alone, with_maps)
    assert {4, 7} & set(alone.flat)
    assert said == said_too


def test_a_subclass_that_changes_its_stream_changes_the_mask(tmp_path):
    class Contrary(Source):
        def stream(self, volume):
            return ((indices, -logits) for indices, logits in super().stream(volume))

    nib.Nifti1Image(noise(11, 9, 7), AFFINE).to_filename(tmp_path / "a.nii")
    torch.manual_seed(0)
    network = nn.Conv2d(1, 2, 1)
    adapters = (medtta.adapt(network, kind) for kind in ("source", Contrary))
    plain, contrary = (medtta.segment(tmp_path / "a.nii", one, RECIPE).array for one in adapters)
    assert_array_equal(contrary, 1 - plain)

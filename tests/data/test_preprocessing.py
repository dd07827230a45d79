from itertools import permutations
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.transforms import CropForeground, Resize
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scan_files import AFFINE, ORIENTATIONS, nifti, noise, oblique_itk, picture, reoriented
from scipy.spatial.transform import Rotation
from torch.nn.functional import interpolate

from medtta import InputError, Preprocess
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan
from medtta.data.io.volume import Grid, Volume
from medtta.preprocessing.prepared import resized_batches

LAYOUTS = ["".join(axes) for axes in permutations("xyz")]
PLAIN = {"orientation": "LPS", "layout": "zyx", "intensity": "none"}


def volume_of(array, affine=AFFINE):
    return Volume(array, Grid(array.shape[1:], affine), Path("scan.nii"))


def prepared(volume, **settings):
    return Preprocess.parse(PLAIN | settings).prepare(volume)


def test_the_usual_recipe_equals_one_written_with_simpleitk(tmp_path):
    sitk.WriteImage(oblique_itk(noise(7, 9, 11)), tmp_path / "scan.nii.gz")
    voxels = sitk.GetArrayFromImage(sitk.DICOMOrient(oblique_itk(noise(7, 9, 11)), "LPS"))
    standard = torch.tensor((voxels - voxels.mean()) / voxels.std(), dtype=torch.float32)
    expected = interpolate(standard[:, None], (16, 8), mode="bilinear", align_corners=False)
    scan = read_scan(tmp_path / "scan.nii.gz")
    assert_allclose(prepared(scan, intensity="zscore", size=[16, 8]).slices, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(48))
def test_preprocessing_inverts_for_any_orientation_and_spacing(seed):
    """World coordinates are linear, so linear resampling must return them, away from the edges."""
    rng = np.random.default_rng(seed)
    turn = Rotation.random(rng=rng).as_matrix() * rng.choice([-1, 1], 3)
    steps, shape = rng.uniform(0.6, 2.0, 3), rng.integers(18, 26, 3)
    affine = nib.affines.from_matvec(turn * steps, rng.uniform(-50, 50, 3))
    world = nib.affines.apply_affine(affine, np.indices(shape).T).T
    settings = {
        "orientation": ORIENTATIONS[seed],
        "layout": str(rng.choice(LAYOUTS)),
        "pad": {"size": rng.integers(1, 40, 2).tolist(), "multiple": 4, "value": 1e4},
    }
    unresized = prepared(volume_of(world, affine), **settings)
    assert_array_equal(unresized.image(unresized.slices), world.astype(np.float32))
    resampling = [{"spacing": rng.uniform(0.6, 2.0, n).tolist()} for n in (2, 3)]
    resampling += [{"size": rng.integers(8, 30, n).tolist()} for n in (2, 3)]
    resized = prepared(volume_of(world, affine), **settings, **resampling[seed % 4])
    inner = (..., *[slice(3, -3)] * 3)
    assert_allclose(resized.image(resized.slices)[inner], world[inner], atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_orientation_and_layout_mean_what_nibabel_means(layout):
    voxels = noise(6, 5, 4)
    for code in ORIENTATIONS:
        turned = reoriented(nib.Nifti1Image(voxels, AFFINE), code).get_fdata()
        slices = prepared(volume_of(voxels[None]), orientation=code, layout=layout).slices
        assert_array_equal(slices[:, 0], turned.transpose(["xyz".index(axis) for axis in layout]))


def test_spacing_follows_the_layout():
    volume = volume_of(noise(1, 10, 20, 4))  # 8 × 22 × 10 mm
    assert prepared(volume, spacing=[2, 0.5]).slices.shape == (4, 1, 11, 16)
    assert prepared(volume, spacing=[1, 2, 0.5], layout="xzy").slices.shape == (8, 1, 5, 44)


@pytest.mark.parametrize("wanted", [1, 5, 13, 40])
def test_slices_in_any_order_restore_as_the_whole_volume_would(wanted, monkeypatch):
    monkeypatch.setattr("medtta.preprocessing.prepared._VALUES_AT_ONCE", 400)
    generator = torch.Generator().manual_seed(wanted)
    logits = torch.randn(13, 3, 5, 6, generator=generator)
    batches = ((n, logits[n]) for n in torch.randperm(13, generator=generator).split(3))
    indices, parts = zip(*resized_batches(batches, 13, (wanted, 7, 9)), strict=True)
    whole = interpolate(logits.transpose(0, 1)[None], (wanted, 7, 9), mode="trilinear")
    assert sorted(torch.cat(indices).tolist()) == list(range(wanted))
    assert_allclose(torch.cat(parts), whole[0].transpose(0, 1)[torch.cat(indices)], atol=1e-5)
    assert max(part.numel() for part in parts) <= 400


def test_a_crop_is_monais_and_what_it_cuts_off_comes_back_as_background():
    voxels = np.pad(1 + abs(noise(1, 5, 6, 4)), [(0, 0), (3, 0), (2, 5), (1, 3)])
    as_stored = {"orientation": "native", "layout": "xyz"}
    scan = prepared(volume_of(voxels), **as_stored, crop_foreground={"margin": 1})
    expected = CropForeground(margin=1, allow_smaller=True)(voxels).as_tensor()
    assert_allclose(scan.slices.transpose(0, 1), expected)
    assert_allclose(scan.image(scan.slices), voxels, atol=1e-6)
    targets = scan.targets(Mask((voxels[0] > 0).astype(np.uint8), scan.grid), "softmax", 2)
    assert_array_equal(targets, scan.slices > 0)
    with pytest.raises(InputError, match="leaves nothing"):
        prepared(volume_of(voxels), crop_foreground={"above": 1e6})


@pytest.mark.parametrize(
    ("kind", "shrink"),
    [
        (True, lambda plane: Image.fromarray(plane).resize((7, 9), Image.Resampling.BILINEAR)),
        ("area", lambda plane: Resize((9, 7))(plane[None])[0].as_tensor()),
    ],
)
def test_antialiasing_is_that_of_the_library_it_stands_for(kind, shrink):
    volume = volume_of(noise(1, 30, 26, 2))
    plane = prepared(volume).slices[0, 0].numpy()
    small = prepared(volume, size=[9, 7], antialias=kind).slices[0, 0]
    assert_allclose(small, np.asarray(shrink(plane)), rtol=1e-4, atol=1e-4)


def test_restoring_does_not_read_ahead():
    stream = iter([(n, torch.zeros(4, 2, 3, 3)) for n in torch.arange(40).split(4)])
    next(resized_batches(stream, 40, (100, 3, 3)))
    assert len(list(stream)) == 9


def test_targets_line_up_with_slices():
    labels = noise(6, 5, 4) % 3
    volume = volume_of(labels[None])
    ready = prepared(volume, orientation="SLA", pad={"multiple": 8})
    mask = Mask(labels, volume.grid)
    assert_array_equal(ready.targets(mask, "softmax", 3), ready.slices)
    assert_array_equal(ready.targets(mask, "sigmoid", 2)[:, 1:], ready.slices == 2)
    doubled = prepared(volume, layout="xyz", orientation="RAS", size=[12, 10, 8])
    assert_array_equal(doubled.targets(mask, "softmax", 3)[::2, 0, 1::2, ::2], labels)
    with pytest.raises(InputError, match="value 2"):
        ready.targets(mask, "softmax", 2)


@pytest.mark.parametrize(
    ("intensity", "expected"),
    [
        ("zscore", np.array([-3, -1, 1, 3]) / 5**0.5),
        ("zscore_nonzero", np.array([0, -1, 0, 1]) * 1.5**0.5),
        ("minmax", [0, 1 / 3, 2 / 3, 1]),
        ({"percentiles": [0, 50]}, [0, 2 / 3, 1, 1]),
        ({"range": [10, 50]}, [0, 0, 0.25, 0.5]),
        ({"window": {"level": 10, "width": 20}}, [0, 0.5, 1, 1]),
        ([{"clip": [0, 20]}, {"mean": 10, "std": 5}], [-2, 0, 2, 2]),
        (np.square, [0, 100, 400, 900]),
        ({"function": "numpy:negative"}, [0, -10, -20, -30]),
    ],
)
def test_intensities(intensity, expected):
    voxels = np.float32([0, 10, 20, 30]).reshape(1, 2, 2, 1)
    ready = prepared(volume_of(voxels), intensity=intensity)
    assert_allclose(ready.image(ready.slices).ravel(), expected, atol=1e-6)
    assert voxels.ravel().tolist() == [0, 10, 20, 30]


def test_each_channel_is_normalised_by_itself():
    volume = volume_of(noise(2, 6, 5, 4) * np.float32([1, 50]).reshape(2, 1, 1, 1))
    assert_allclose(
        prepared(volume, intensity="zscore").slices.std((0, 2, 3), correction=0), 1, 1e-5
    )
    with pytest.raises(InputError, match=r"scan\.nii: .*2 channel.* 3 values"):
        prepared(volume, intensity={"mean": [1, 2, 3], "std": 1})


def test_a_function_file_lies_beside_the_config(tmp_path):
    (tmp_path / "steps.py").write_text("def halve(array):\n    return array / 2\n")
    settings = PLAIN | {"intensity": [{"function": "steps.py:halve"}, "none"]}
    recipe = Preprocess.model_validate(settings, context={"folder": tmp_path})
    assert Preprocess.model_validate_json(recipe.model_dump_json()) == recipe
    assert recipe.prepare(volume_of(noise(1, 6, 5, 4))).slices.max() == noise(6, 5, 4).max() / 2


def test_a_picture_is_taken_as_it_is_and_converted_on_request(tmp_path):
    grey = read_scan(picture(tmp_path / "grey.png", noise(5, 6)))
    tripled = read_scan(picture(tmp_path / "rgb.png", np.dstack([noise(5, 6)] * 3)))
    assert_array_equal(prepared(grey, orientation="SAR", layout="xyz").slices[0, 0], noise(5, 6))
    assert_array_equal(prepared(tripled, colour="Gray").slices, prepared(grey).slices)
    assert_array_equal(prepared(grey, colour="rgb").slices, prepared(tripled).slices)


def test_orientation_is_never_guessed(tmp_path):
    for missing in ("orientation", "layout"):
        with pytest.raises(InputError, match="needs `orientation` and `layout`"):
            prepared(volume_of(noise(1, 6, 5, 4)), **{missing: None})
    header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 6 5 4\nencoding: raw\n\n"
    (tmp_path / "bare.nrrd").write_bytes(header.encode() + noise(6, 5, 4).T.tobytes())
    for path in (tmp_path / "bare.nrrd", nifti(tmp_path / "bare.nii", affine=None)):
        with pytest.raises(InputError, match="no orientation"):
            prepared(read_scan(path))
        assert_array_equal(
            prepared(read_scan(path), orientation="native").slices[:, 0], noise(6, 5, 4).T
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"orientaton": "LPS"}, "orientaton.*Did you mean `orientation`"),
        ({"orientation": "LRS"}, "one letter from each"),
        ({"intensity": "z-score"}, "not one of zscore"),
        ({"intensity": {"mean": 1}}, "mean with std"),
        ({"intensity": {"range": [300, 400]}}, "into a constant"),
        ({"intensity": {"function": "numpy:sum"}}, "returned shape"),
        ({"intensity": {"function": "gone.py:f"}}, r"gone\.py:f failed"),
        ({"size": [8, 8], "spacing": [1, 1]}, "size or spacing"),
        ({"spacing": [1e-5, 1e-5]}, "over the limit"),
        ({"layout": "xyz"}, "into lines"),
    ],
)
def test_unusable_settings_name_their_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        prepared(volume_of(noise(1, 6, 5, 1)), **settings)

"""A MONAI Compose gives the masks of MONAI's own inference, or is refused by name."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from dicom_files import write_series
from monai import transforms as T
from monai.inferers import SliceInferer
from PIL import Image
from scan_files import nifti, noise, picture
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.stats import rankdata, spearmanr
from tiny_study import load, outcome
from torch import nn
from torch.nn.functional import interpolate

import medtta
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan
from medtta.data.io.volume import Activity
from medtta.engine.prediction import predict
from medtta.errors import InputError
from medtta.preprocessing.pipeline import MonaiPipeline
from medtta.service.batch import segment_scans

KEYS = ["image", "label"]
LOAD = T.LoadImage(ensure_channel_first=True)


def network(dims):
    """Lopsided and normalised by instance, so that any turn or other window changes its masks."""
    torch.manual_seed(0)
    conv, norm = (nn.Conv2d, nn.InstanceNorm2d) if dims == 2 else (nn.Conv3d, nn.InstanceNorm3d)
    return nn.Sequential(conv(1, 6, 3, padding=1), norm(6), nn.Tanh(), conv(6, 3, 3, padding=1))


def source(module, **options):
    return medtta.adapt(module, "source", precision="fp32", device="cpu", **options)


@pytest.fixture
def scan(tmp_path):
    """Stored sagittally and a little oblique, with a lopsided margin of zeros."""
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(30, 26, 14)), 2)
    affine = np.eye(4)
    turn = Rotation.from_euler("z", 4, degrees=True).as_matrix()
    affine[:3, :3] = turn @ [[0, 0, -2.5], [-1.1, 0, 0], [0, 0.9, 0]]
    voxels = np.pad(300 + 900 * texture, [(2, 7), (5, 1), (0, 3)]).astype(np.float32)
    nib.save(nib.Nifti1Image(voxels, affine), file := tmp_path / "scan.nii.gz")
    return file


def usual(*more):
    return [
        T.LoadImaged(KEYS, allow_missing_keys=True),
        T.EnsureChannelFirstd("image"),
        T.Orientationd("image", "RAS"),
        T.CropForegroundd("image", "image", allow_smaller=True),
        T.Spacingd("image", (1.4, 1.3, 1.7)),
        T.NormalizeIntensityd("image"),
        T.DivisiblePadd("image", 8),
        *more,
    ]


def dice(ours, theirs):
    pairs = [(ours == value, theirs == value) for value in (1, 2)]
    assert all(b.sum() > 50 for _, b in pairs)
    return min(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs)


@torch.no_grad()
def monais_mask(file, compose, infer):
    data = compose({"image": file})
    data["pred"] = infer(data["image"][None])[0]
    return T.Invertd("pred", compose, "image", nearest_interp=False)(data)["pred"].argmax(0).numpy()


@pytest.mark.parametrize(
    ("more", "lazy"),
    [
        ([T.CenterSpatialCropd("image", 13)], False),
        ([T.Resized("image", (9, 40, 30), mode="trilinear")], False),
        ([T.Rotated("image", (0.3, 0, 0))], True),
    ],
)
def test_masks_are_invertds_after_several_resamplings(scan, more, lazy):
    module, compose = network(3), T.Compose([*usual()[:5], *more, usual()[5]], lazy=lazy)
    ours = medtta.segment(scan, source(module), compose).array
    assert dice(ours, monais_mask(scan, compose, module)) > 0.999


@pytest.mark.parametrize("dims", [2, 3])
def test_masks_are_those_of_monais_inference_and_invertd(scan, dims):
    module, compose = network(dims), T.Compose(usual())
    slicer = SliceInferer(roi_size=(-1, -1), spatial_dim=2)
    theirs = monais_mask(scan, compose, module if dims == 3 else lambda x: slicer(x, module))
    with_labels = T.Compose([T.LoadImaged(KEYS), T.Compose(usual()[1:]), T.ToTensord(KEYS)])
    for pipeline in (compose, with_labels):
        assert dice(medtta.segment(scan, source(module), pipeline).array, theirs) > 0.999


class OwnMirror(T.Flipd):
    pass


@pytest.mark.parametrize(
    "step",
    [
        T.Flipd("image", 1),
        T.Rotate90d("image"),
        T.Transposed("image", (0, 3, 1, 2)),
        T.Resized("image", (40, 50, 36), mode="trilinear"),
        T.ResizeWithPadOrCropd("image", (40, 30, 20)),
        T.Zoomd("image", 1.2),
        T.Rotated("image", (0.2, 0, 0)),
        OwnMirror("image"),
        T.Lambdad("image", lambda x: (x - x.mean()).clamp(-1, 1)),
        T.EnsureTyped("image", track_meta=False),
    ],
    ids=lambda step: type(step).__name__,
)
def test_labels_go_where_the_image_goes_and_come_back(scan, step):
    volume = read_scan(scan)
    prepared = MonaiPipeline(T.Compose(usual(step)), 2).prepare(volume)
    labels = np.zeros(volume.grid.shape, np.uint8)
    labels[8:18, 14:25, 3:9] = 1
    targets = prepared.targets(Mask(labels, volume.grid), "softmax", 2)
    back = prepared.image(targets)[0] > 0.5
    assert 2 * (back & (labels > 0)).sum() / (back.sum() + labels.sum()) > 0.9
    inside = labels > 0
    assert (
        np.corrcoef(prepared.image(prepared.slices)[0][inside], volume.array[0][inside])[0, 1] > 0.9
    )


def mirrored(image):
    return image.flip(1)


def clipped_and_turned(image):
    array = np.asarray(image).clip(*np.percentile(image, [2, 98]))
    return np.rot90((array - array.mean()) / array.std(), axes=(1, 3))


def cropped_to_the_body(image):
    [box] = ndimage.find_objects(np.asarray(image[0] != 0, np.uint8))
    return image[:, *box]


def resized(size, then=lambda x: x):
    return lambda x: then(interpolate(x[None], size, mode="trilinear")[0])


def kept_voxels(prepared, volume):
    """Those that were not cropped, after checking that the input comes back to its place."""
    kept = prepared.image(torch.ones_like(prepared.slices))[0] > 0.5
    back = prepared.image(prepared.slices)
    inside = kept & (volume.array[0] != 0)
    assert spearmanr(back[0][inside], volume.array[0][inside])[0] > 0.999
    return kept


UNTRACED = {
    "Transpose": [LOAD, T.Orientation("RAS"), T.Transpose((0, 3, 2, 1))],
    "on a cube": [LOAD, T.CenterSpatialCrop(16), T.Transpose((0, 1, 3, 2)), T.Flip(0)],
    "function": [LOAD, mirrored],
    "wrong inverse": [LOAD, T.Lambda(mirrored, inv_func=lambda x: x.flip(2))],
    "with intensities": [LOAD, T.ToNumpy(), clipped_and_turned, T.ToTensor()],
    "crop and pad": [LOAD, T.Lambda(lambda x: np.pad(x[:, 3:], [(0, 0), (0, 0), (2, 5), (0, 0)]))],
    "found crop": [LOAD, cropped_to_the_body],
    "late channel": [T.LoadImage(), T.Transpose((2, 0, 1)), T.Flip(0), T.Lambda(lambda x: x[None])],
    "squeezed": [LOAD, T.Transpose((3, 1, 2, 0)), T.SqueezeDim(-1), T.Lambda(lambda x: x[None])],
    "windows": [LOAD, lambda x: torch.cat([x, x.clamp(0, 300)]).transpose(1, 2)],
    "canonical": [T.LoadImage(as_closest_canonical=True, ensure_channel_first=True), T.Flip(2)],
    "and turned": [
        T.LoadImage(as_closest_canonical=True),
        T.EnsureChannelFirst(),
        T.Orientation("SLP"),
    ],
}


@pytest.mark.parametrize("name", UNTRACED)
def test_voxels_that_moved_without_a_trace_come_back(scan, name):
    volume, compose = read_scan(scan), T.Compose(UNTRACED[name])
    prepared = MonaiPipeline(compose, 3).prepare(volume)
    np.testing.assert_allclose(prepared.slices.transpose(0, 1), compose(scan), atol=1e-4)
    cropped = {"on a cube": 16**3, "crop and pad": 36 * 32 * 17, "found crop": 30 * 26 * 14}
    assert kept_voxels(prepared, volume).sum() == cropped.get(name, volume.array.size)


def test_a_flip_of_a_symmetric_scan_is_seen(tmp_path):
    voxels = noise(4, 5, 3)
    volume = read_scan(nifti(tmp_path / "a.nii", np.concatenate([voxels, voxels[::-1]])))
    prepared = MonaiPipeline(T.Compose([LOAD, mirrored]), 3).prepare(volume)
    first_slice = torch.zeros_like(prepared.slices).index_fill(0, torch.tensor(0), 1)
    assert prepared.image(first_slice)[0].sum((1, 2)).argmax() == 7


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ndimage.gaussian_filter(x, (0, 2, 2, 1)),
        lambda x: ndimage.median_filter(x, (1, 3, 3, 3)),
        lambda x: ndimage.gaussian_gradient_magnitude(x, 0.7),
        lambda x: x * ndimage.binary_erosion(x[0] != 0, iterations=3),
        lambda x: rankdata(x).reshape(x.shape),
    ],
)
def test_a_filter_moves_nothing(scan, function):
    prepared = MonaiPipeline(T.Compose([LOAD, T.ToNumpy(), function]), 3).prepare(read_scan(scan))
    np.testing.assert_allclose(prepared.image(prepared.slices)[0], prepared.slices[:, 0], atol=0.1)


def test_a_users_resizing_comes_back_by_its_own_inverse(scan):
    step = T.Lambda(resized((50, 40, 30), mirrored), resized((39, 32, 17), mirrored))
    volume = read_scan(scan)
    prepared = MonaiPipeline(T.Compose([LOAD, step]), 3).prepare(volume)
    assert np.corrcoef(prepared.image(prepared.slices).ravel(), volume.array.ravel())[0, 1] > 0.97


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([LOAD, T.Compose([T.RandFlip(0.1)])], "RandFlip is random"),
        ([LOAD, T.OneOf([T.Flip(0), T.Flip(1)])], "OneOf is random"),
        ([LOAD, T.Lambda(lambda x: x.roll(1, 2))], "Lambda cannot be undone: it moves"),
        ([LOAD, T.Lambda(lambda x: x[:, ::2])], r"cannot be undone.*becomes \(1, 20, 32, 17\)"),
        ([LOAD, T.Lambda(resized((40, 32, 17)))], "Lambda cannot be undone"),
        ([LOAD, T.Lambda(resized((50, 40, 30), mirrored), resized((39, 32, 17)))], "be undone"),
        ([LOAD, T.Lambda(lambda x: x.reshape(1, 17, 32, 39))], "Lambda cannot be undone"),
        ([LOAD, T.GridDistortion(2, [(1.9, 0.4, 1)] * 3)], "GridDistortion cannot be undone"),
        ([LOAD, T.Spacing((0.001,) * 3)], "Spacing would give over"),
        ([LOAD, T.ScaleIntensityRange(5000, 6000, 0, 1, True)], "into a constant"),
        ([T.LoadImage(), T.Flip(0)], "Put EnsureChannelFirst before it"),
        ([T.LoadImage(channel_dim=0)], "loads with channel_dim"),
        ([T.LoadImaged(["t1", "t2"])], "loads t1, t2, but the scan has 1"),
        ([*usual(), T.CropForegroundd(KEYS, "label")], "CropForegroundd needs 'label'"),
        ([*usual(), T.CopyItemsd("image", names="b"), T.Flipd("b")], "ends with image, b"),
    ],
)
def test_what_cannot_be_undone_is_refused_by_name(scan, steps, named):
    with pytest.raises(InputError, match=named):
        MonaiPipeline(T.Compose(steps), 3).prepare(read_scan(scan))


class Stacked(T.MapTransform):
    def __call__(self, data):
        return data | {"both": torch.cat([data[key] for key in self.keys])}


class Regions(T.MapTransform):
    def __call__(self, data):
        return data | {key: data[key] > 0 for key in self.keys}


def load_both(first, second, *labels):
    keys = [first, second]
    return [
        T.LoadImaged([*keys, *labels], ensure_channel_first=True),
        T.Orientationd(keys, "RAS"),
        T.ScaleIntensityd(second),
    ]


@pytest.mark.parametrize(
    ("keys", "steps", "taken"),
    [
        (
            ["t2", "adc", "label"],
            [T.ConcatItemsd(["t2", "adc"], "image"), Regions("label")],
            "image",
        ),
        (["t2", "adc", "lesion"], [T.ConcatItemsd(["t2", "adc"], "x"), T.Flipd("x", 0)], "x"),
        (["image", "mask"], [T.ConcatItemsd(["image", "mask"], "image")], "image"),
        (["image", "adc"], [Stacked(["image", "adc"]), T.Lambdad("both", mirrored)], "both"),
    ],
)
def test_each_key_takes_one_of_the_scans_channels(scan, tmp_path, keys, steps, taken):
    other = nifti(tmp_path / "b.nii", noise(39, 32, 17), nib.load(scan).affine)
    volume, compose = read_scan([scan, other]), T.Compose([*load_both(*keys), *steps])
    prepared = MonaiPipeline(compose, 3).prepare(volume)
    theirs = compose(dict(zip(keys, [scan, other, other], strict=False)))[taken]
    np.testing.assert_allclose(prepared.slices.transpose(0, 1), theirs, atol=1e-4)
    assert kept_voxels(prepared, volume).all()


@pytest.mark.parametrize(
    ("steps", "named"),
    [([T.ConcatItemsd(["adc", "t2"], "image")], "either order"), ([], "ends with t2, adc")],
)
def test_keys_that_leave_the_input_in_doubt_are_refused(scan, steps, named):
    with pytest.raises(InputError, match=named):
        MonaiPipeline(T.Compose([*load_both("t2", "adc"), *steps]), 3).prepare(
            read_scan([scan, scan])
        )


@pytest.mark.parametrize(
    ("loaded", "copy", "changed", "taken"),
    [("ct", "image", "image", "image"), ("ct", "b", "b", "b"), ("image", "raw", "image", "image")],
)
def test_the_network_takes_the_key_that_was_prepared(scan, loaded, copy, changed, taken):
    steps = [T.LoadImaged(loaded, ensure_channel_first=True), T.CopyItemsd(loaded, names=copy)]
    compose = T.Compose([*steps, T.ScaleIntensityd(changed), T.Lambdad(changed, mirrored)])
    prepared = MonaiPipeline(compose, 3).prepare(volume := read_scan(scan))
    np.testing.assert_allclose(prepared.slices.transpose(0, 1), compose({loaded: scan})[taken])
    kept_voxels(prepared, volume)


def test_one_file_of_several_channels_is_loaded_with_them_last(tmp_path):
    file = nifti(tmp_path / "a.nii", noise(9, 8, 7, 2))
    compose = T.Compose([T.LoadImage(), T.Transpose((3, 2, 0, 1))])
    prepared = MonaiPipeline(compose, 3).prepare(volume := read_scan(file))
    np.testing.assert_array_equal(prepared.slices.transpose(0, 1), compose(file))
    np.testing.assert_allclose(prepared.image(prepared.slices), volume.array, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "order"), [({"reverse_indexing": True}, (2, 1, 0)), ({"swap_ij": False}, (1, 0, 2))]
)
def test_a_readers_axis_order_holds_for_any_format(scan, options, order):
    load = T.LoadImage(ensure_channel_first=True, **options)
    prepared = MonaiPipeline(T.Compose([load]), 3).prepare(volume := read_scan(scan))
    np.testing.assert_array_equal(prepared.slices[:, 0], volume.array[0].transpose(order))
    np.testing.assert_allclose(prepared.image(prepared.slices), volume.array, atol=1e-2)


@pytest.mark.parametrize(("channels", "output"), [(1, "sigmoid"), (2, "sigmoid"), (2, "softmax")])
def test_outside_a_crop_is_background_however_sure_the_network(scan, channels, output):
    everywhere = nn.Conv3d(1, channels, 1)
    everywhere.weight.data[:], everywhere.bias.data[:] = 0, 9 * torch.arange(1, 1 + channels)
    prepared = MonaiPipeline(T.Compose([LOAD, T.CenterSpatialCrop(9)]), 3).prepare(read_scan(scan))
    result = predict(prepared, source(everywhere, output=output), probabilities=True)
    assert result.mask.select(1).sum() == 9**3
    assert result.probabilities[-1].sum() == pytest.approx(9**3, abs=0.5)


def test_pet_needs_its_units_only_where_they_change_the_input(scan):
    pet = replace(read_scan(scan), activities=(Activity(0, "BQML", 0.001),))
    MonaiPipeline(T.Compose([LOAD, T.NormalizeIntensity()]), 3).prepare(pet)
    with pytest.raises(InputError, match="pet: suv"):
        MonaiPipeline(T.Compose([LOAD, T.ScaleIntensityRange(0, 15, 0, 1)]), 3).prepare(pet)


def test_a_deep_picture_is_not_clipped_to_8_bits(tmp_path):
    compose = T.Compose([LOAD, T.ScaleIntensityRange(0, 255, 0, 1, clip=True)])
    plain, deep = (
        MonaiPipeline(compose, 2).prepare(read_scan(picture(tmp_path / "a.png", pixels))).slices
        for pixels in (noise(9, 8), noise(9, 8) * np.uint16(257))
    )
    torch.testing.assert_close(deep, plain)


def test_an_inverse_of_intensities_leaves_the_mask_alone(scan):
    masks = [
        medtta.segment(scan, source(network(3)), T.Compose([LOAD, T.Lambda(torch.sqrt, *inverse)]))
        for inverse in ([], [torch.square])
    ]
    np.testing.assert_array_equal(masks[0].array, masks[1].array)


@pytest.mark.parametrize(
    "options",
    [{}, {"reverse_indexing": False}, {"converter": lambda picture: picture.convert("L")}],
)
def test_a_picture_is_loaded_as_monai_loads_it(tmp_path, options):
    pixels = np.random.default_rng(0).integers(256, size=(20, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / "picture.png")
    steps = [T.LoadImage(**options), T.ScaleIntensity(), T.EnsureChannelFirst(), T.Flip(0)]
    volume, compose = read_scan(file), T.Compose([*steps, T.SpatialPad((40, 40))])
    prepared = MonaiPipeline(compose, 2).prepare(volume)
    torch.testing.assert_close(prepared.slices[0], compose(file).as_tensor())
    back = prepared.image(prepared.slices)
    assert np.corrcoef(back.mean(0).ravel(), volume.array.mean(0).ravel())[0, 1] > 0.85


@pytest.mark.parametrize("step", [T.Flip(1), lambda x: x.flip(0), lambda x: x[:1].flip(2)])
def test_a_colour_pictures_channels_are_not_taken_for_an_axis(tmp_path, step):
    file, compose = picture(tmp_path / "a.png", noise(20, 32, 3)), T.Compose([LOAD, step])
    prepared = MonaiPipeline(compose, 2).prepare(volume := read_scan(file))
    torch.testing.assert_close(prepared.slices[0], compose(file).as_tensor())
    back = prepared.image(prepared.slices)
    assert any(np.allclose(channel, volume.array[0], atol=0.01) for channel in back)


def test_dicom_and_channels_need_no_other_pipeline(tmp_path, scan):
    write_series(tmp_path / "series")
    volume = read_scan(tmp_path / "series")
    nib.save(nib.Nifti1Image(volume.array[0], volume.grid.affine), file := tmp_path / "same.nii")
    compose = T.Compose([LOAD, T.Orientation("SAR")], map_items=False)
    for ours, theirs in ((volume, file), (read_scan([scan, scan]), [scan, scan])):
        slices = MonaiPipeline(compose, 3).prepare(ours).slices
        torch.testing.assert_close(slices.transpose(0, 1), compose(theirs).as_tensor())


PIPELINE = """
from monai.transforms import *
transforms = Compose([
    LoadImaged(["image", "label"], ensure_channel_first=True), Orientationd("image", "RAS"),
    CenterSpatialCropd("image", (14, 14, -1)), Spacingd("image", (1.5, 1.5, 3)),
    NormalizeIntensityd("image"), SpatialPadd("image", (20, 20, -1)),
])
"""


def test_a_configs_pipeline_serves_a_study_and_a_commissioning(study, tmp_path):
    (code := study.folder / "pipeline.py").write_text(PIPELINE)
    piped = {"preprocess": {"monai": "pipeline.py:transforms"}, "source": {"train": "site_b"}}
    study.configure(**piped, methods=["auto", "ttn"], serve={"modality": "MR"})
    assert study.run().scores["dice"].min() > 0.8
    result = medtta.commission(study.config, out=tmp_path / "models", steps=4)["site_a"]
    assert "modality: [MR]" in result.config.read_text()
    code.write_text(PIPELINE.replace("RAS", "LPS"))
    with pytest.raises(InputError, match="`preprocess`"):
        study.run()
    code.unlink()
    [row] = segment_scans(result.config, [study.scan("site_a", "case_a")], tmp_path / "masks")
    assert (
        load(tmp_path / "masks" / row["mask"]) == load(study.label("site_a", "case_a"))
    ).mean() > 0.9


def test_a_run_resumes_with_a_compose_that_was_made_anew(study):
    def run():
        study.run({"preprocess": {"monai": T.Compose([LOAD, T.NormalizeIntensity()])}})
        return outcome(study.out)

    assert run() == run()

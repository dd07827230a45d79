"""A MONAI Compose gives the masks of MONAI's own inference, or is refused by name."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from dicom_files import write_series
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.inferers import SliceInferer, sliding_window_inference
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from tiny_study import load, outcome
from torch import nn

import medtta
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan
from medtta.data.preprocessing.pipelines.pipeline import Pipeline
from medtta.errors import InputError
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


@pytest.mark.parametrize("dims", [2, 3])
def test_masks_are_those_of_monais_inference_and_invertd(scan, dims):
    module, compose = network(dims), T.Compose(usual())
    slicer = SliceInferer(roi_size=(-1, -1), spatial_dim=2)
    theirs = monais_mask(scan, compose, module if dims == 3 else lambda x: slicer(x, module))
    with_labels = T.Compose([T.LoadImaged(KEYS), T.Compose(usual()[1:]), T.ToTensord(KEYS)])
    for pipeline in (compose, with_labels):
        assert dice(medtta.segment(scan, source(module), pipeline).array, theirs) > 0.999


@pytest.mark.parametrize(("overlap", "blend"), [(0.25, "constant"), (0.6, "gaussian")])
def test_windows_are_monais_where_an_overlap_is_given(overlap, blend):
    module, volume, size = network(3), torch.randn(1, 1, 21, 7, 30), (8, 10, 12)
    theirs = sliding_window_inference(volume, size, 2, module, overlap, blend)[0].transpose(0, 1)
    ours = torch.zeros_like(theirs)
    adapter = source(module, patch=size, overlap=overlap, blend=blend)
    for indices, logits in adapter.stream(volume[0].transpose(0, 1)):
        ours[indices] = logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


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
@pytest.mark.parametrize("dims", [2, 3])
def test_labels_go_where_the_image_goes_and_come_back(scan, step, dims):
    volume = read_scan(scan)
    prepared = Pipeline(T.Compose(usual(step)), dims).prepare(volume)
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


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([LOAD, T.Compose([T.RandFlip(0.1)])], "RandFlip is random"),
        ([LOAD, T.OneOf([T.Flip(0), T.Flip(1)])], "OneOf is random"),
        ([LOAD, mirrored], "mirrored cannot be undone: it moves voxels"),
        ([LOAD, T.Lambda(lambda x: x.roll(4, 2))], "Lambda cannot be undone: it moves"),
        ([LOAD, T.Lambda(mirrored, inv_func=lambda x: x.flip(2))], "Lambda cannot be undone"),
        ([*usual(), T.Lambdad("image", mirrored, mirrored)], "Lambdad cannot be undone"),
        ([LOAD, T.Lambda(lambda x: x[:, 2:])], "Lambda cannot be undone"),
        ([LOAD, T.Transpose((0, 2, 1, 3))], "Transpose cannot be undone"),
        ([LOAD, T.GridDistortion(2, [(1.9, 0.4, 1)] * 3)], "GridDistortion cannot be undone"),
        ([LOAD, T.Spacing((0.001,) * 3)], "Spacing would give over"),
        ([LOAD, T.ScaleIntensityRange(5000, 6000, 0, 1, True)], "into a constant"),
        ([T.LoadImage(), T.Flip(0)], "Put EnsureChannelFirst before it"),
        ([T.LoadImage(as_closest_canonical=True)], "as_closest_canonical"),
        ([T.LoadImaged(["t1", "t2"])], "loads t1, t2"),
        ([*usual(), T.CropForegroundd(KEYS, "label")], "CropForegroundd needs 'label'"),
    ],
)
def test_what_cannot_be_undone_is_refused_by_name(scan, steps, named):
    with pytest.raises(InputError, match=named):
        medtta.segment(scan, source(network(3)), T.Compose(steps))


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
    prepared = Pipeline(compose, 2).prepare(volume)
    torch.testing.assert_close(prepared.slices[0], compose(file).as_tensor())
    back = prepared.image(prepared.slices)
    assert np.corrcoef(back.mean(0).ravel(), volume.array.mean(0).ravel())[0, 1] > 0.85


def test_dicom_and_channels_need_no_other_pipeline(tmp_path, scan):
    write_series(tmp_path / "series")
    volume = read_scan(tmp_path / "series")
    nib.save(nib.Nifti1Image(volume.array[0], volume.grid.affine), file := tmp_path / "same.nii")
    compose = T.Compose([LOAD, T.Orientation("SAR")], map_items=False)
    for ours, theirs in ((volume, file), (read_scan([scan, scan]), [scan, scan])):
        slices = Pipeline(compose, 3).prepare(ours).slices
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


def write_bundle(folder, extra=(), invert=None):
    def step(name, key="image", **arguments):
        return {"_target_": name, "keys": key, **arguments}

    config = {
        "device": "$torch.device('cpu')",
        "imports": ["$import torch"],
        "spacing": [1.4, 1.3, 1.7],
        "network_def": {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3}
        | {"channels": [4, 8], "strides": [2]},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 8]},
        "preprocessing": {"_target_": "Compose"},
        "postprocessing": {"_target_": "Compose"},
    }
    config["preprocessing"]["transforms"] = [
        step("LoadImaged", ensure_channel_first=True),
        step("Orientationd", axcodes="RAS"),
        step("CropForegroundd", source_key="image"),
        step("Spacingd", pixdim="@spacing"),
        step("NormalizeIntensityd"),
        step("SpatialPadd", spatial_size=[32, 16, 16]),
        step("EnsureTyped", device="@device", dtype="$torch.float32"),
        *extra,
    ]
    config["postprocessing"]["transforms"] = [
        step("Activationsd", "pred", softmax=True),
        step("Invertd", "pred", transform="@preprocessing", orig_keys="image", **invert or {}),
        step("AsDiscreted", "pred", argmax=True),
    ]
    for name, content in (("inference", config), ("metadata", {})):
        (folder / "configs").mkdir(parents=True, exist_ok=True)
        (folder / "configs" / f"{name}.json").write_text(json.dumps(content))
    torch.manual_seed(0)
    module = (parser := ConfigParser(config)).get_parsed_content("network_def").eval()
    (folder / "models").mkdir()
    torch.save({k: 6 * v for k, v in module.state_dict().items()}, folder / "models" / "model.pt")
    module.load_state_dict(torch.load(folder / "models" / "model.pt"))
    return parser, module


@pytest.mark.parametrize("invert", [{"nearest_interp": False}, {}])
@torch.no_grad()
def test_a_bundle_gives_its_own_masks(scan, tmp_path, invert):
    parser, module = write_bundle(tmp_path / "bundle", invert=invert)
    data = parser.get_parsed_content("preprocessing")({"image": scan})
    data["pred"] = parser.get_parsed_content("inferer")(data["image"][None], module)[0]
    theirs = parser.get_parsed_content("postprocessing")(data)["pred"][0].numpy()
    config = {"model": {"path": tmp_path / "bundle"}, "precision": "fp32", "device": "cpu"}
    segment_scans(config, [scan], tmp_path / "masks", "source")
    assert dice(load(tmp_path / "masks" / scan.name), theirs) > 0.999


def test_a_bundles_code_runs_only_with_trust(scan, tmp_path):
    trace = tmp_path / "ran"
    func = f"$open({str(trace)!r}, 'w').close() or (lambda x: x + 1)"
    write_bundle(tmp_path / "bundle", [{"_target_": "Lambdad", "keys": "image", "func": func}])
    model = {"path": tmp_path / "bundle"}
    with pytest.raises(InputError, match=r"trust: true.*its Lambdad"):
        segment_scans({"model": model}, [scan], tmp_path / "masks", "source")
    assert not trace.exists()
    [row] = segment_scans({"model": model | {"trust": True}}, [scan], tmp_path / "masks", "source")
    assert (row["status"], trace.exists()) == ("ok", True)

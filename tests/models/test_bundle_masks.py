"""A bundle gives the masks of MONAI's own inference, voxel for voxel, or is refused."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image
from scipy import ndimage

import medtta
from medtta.config.model import ModelSpec
from medtta.data.io.reading import read_scan
from medtta.engine.prediction import predict
from medtta.errors import InputError
from medtta.models.loading import load_model
from medtta.service.batch import segment_scans


def step(kind, key="pred", **arguments):
    return {"_target_": kind, "keys": key, **arguments}


def lambda_of(body):
    return step("Lambdad", func=f"$lambda x: {body}")


LOAD = step("LoadImaged", "image", ensure_channel_first=True)
# Not NormalizeIntensityd, which some versions of Invertd undo on the prediction too.
NORMALISE = step("ScaleIntensityd", "image", minv=-3, maxv=2)
RESAMPLE = [
    LOAD,
    step("Orientationd", "image", axcodes="RAS"),
    step("CropForegroundd", "image", source_key="image"),
    step("Spacingd", "image", pixdim="@spacing"),
    NORMALISE,
    step("EnsureTyped", "image", device="@device", dtype="$torch.float32"),
]
RESIZE = [LOAD, step("Resized", "image", spatial_size=[17, 40, 9]), NORMALISE]
SOFTMAX, SIGMOID = step("Activationsd", softmax=True), step("Activationsd", sigmoid=True)
ARGMAX, HALF = step("AsDiscreted", argmax=True), step("AsDiscreted", threshold=0.5)
NEAREST = step("Invertd", transform="@preprocessing", orig_keys="image")
LINEAR = NEAREST | {"nearest_interp": False}
LARGEST = step("KeepLargestConnectedComponentd")
PAINT = lambda_of(
    "torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, torch.where(x[[1]] > 0, 2, 0)))"
)
WINDOW = {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 32]}


@pytest.fixture
def scan(tmp_path):
    """Stored sagittally, with a lopsided margin of zeros."""
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(24, 20, 12)), 1.5)
    affine = np.array([[0, 0, -2.5, 0], [-1.1, 0, 0, 0], [0, 0.9, 0, 0], [0, 0, 0, 1]])
    voxels = np.pad(300 + 700 * texture, [(2, 5), (4, 1), (0, 3)]).astype(np.float32)
    nib.save(nib.Nifti1Image(voxels, affine), file := tmp_path / "scan.nii.gz")
    return file


class Bundle:
    """A network of three outputs, which is normalised by instance so that its window matters."""

    def __init__(self, folder, after, before=RESAMPLE, inferer=WINDOW, dims=3, act=None):
        self.folder = folder / "bundle"
        network = {"spatial_dims": dims, "in_channels": 1, "out_channels": 3, "act": act}
        config = {
            "imports": ["$import torch", "$import monai"],
            "device": "$torch.device('cpu')",
            "spacing": [1.37, 1.29, 1.71],
            "network_def": {"_target_": "monai.networks.blocks.Convolution", **network},
            "inferer": inferer,
            "preprocessing": {"_target_": "Compose", "transforms": before},
            "postprocessing": {"_target_": "Compose", "transforms": after},
        }
        for name in ("configs", "models"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "configs/metadata.json").write_text("{}")
        (self.folder / "configs/inference.json").write_text(json.dumps(config))
        torch.manual_seed(0)
        self._part = ConfigParser(config).get_parsed_content
        self._network = self._part("network_def").eval()
        torch.save(self._network.state_dict(), self.folder / "models/model.pt")

    @torch.no_grad()
    def own_result(self, scan):
        data = self._part("preprocessing")({"image": scan})
        data["pred"] = self._part("inferer")(data["image"][None], self._network)[0]
        return self._part("postprocessing")(data)["pred"].numpy()

    def prediction(self, scan, **settings):
        spec = ModelSpec(path=self.folder, **settings)
        model = load_model(spec, own_preprocess=True)
        adapter = medtta.adapt(model.network, "source", device="cpu", **model.options)
        prepared = model.with_channel_labels(model.preprocess, spec).prepare(read_scan(scan))
        return predict(prepared, adapter, probabilities=True)


def assert_alike(ours, theirs):
    assert 0.01 < (theirs > 0).mean() < 0.9
    differing = np.count_nonzero(ours.reshape(theirs.shape) != theirs)
    assert differing <= 2  # ties, by rounding


LABEL_MAPS = {
    "linear": [SOFTMAX, LINEAR, ARGMAX],
    "nearest": [SOFTMAX, NEAREST, ARGMAX],
    "largest before": [ARGMAX, LARGEST | {"applied_labels": [1], "connectivity": 1}, NEAREST],
    "largest after": [LINEAR, ARGMAX, LARGEST | {"connectivity": 1, "num_components": 2}],
    "on both grids": [
        *(ARGMAX, step("RemoveSmallObjectsd", min_size=90, by_measure=True), NEAREST),
        step("FillHolesd", connectivity=1),
    ],
    "filter": [LINEAR, ARGMAX, step("LabelFilterd", applied_labels=[2])],
    "smoothed": [SOFTMAX, step("GaussianSmoothd", sigma=[0.5, 1, 2]), LINEAR, ARGMAX],
    "renumbered": [
        ARGMAX,
        step("MapLabelValued", orig_labels=[1, 2], target_labels=[7, 1]),
        NEAREST,
    ],
    "merged": [LINEAR, ARGMAX | {"threshold": 0.5}],
    "painted": [SIGMOID, LINEAR, HALF, PAINT, LARGEST | {"independent": False}],
    "named keys": [LINEAR, ARGMAX | {"keys": "$monai.utils.CommonKeys.PRED"}, LARGEST],
    "own argmax": [LINEAR, lambda_of("torch.argmax(x, dim=0, keepdim=True)")],
    "under another key": [
        *(
            SOFTMAX,
            LINEAR,
            step("CopyItemsd", names="maps"),
            step("GaussianSmoothd", "maps", sigma=2),
        ),
        step("AsDiscreted", ["label", "pred"], argmax=[False, True], allow_missing_keys=True),
    ],
}


@pytest.mark.parametrize("after", LABEL_MAPS.values(), ids=LABEL_MAPS)
def test_postprocessing_gives_monais_label_map(scan, tmp_path, after):
    bundle = Bundle(tmp_path, after)
    assert_alike(bundle.prediction(scan).mask.array, bundle.own_result(scan))


@pytest.mark.parametrize(
    ("after", "act", "first"),
    [
        ([SIGMOID, LINEAR, HALF | {"threshold": 0.7}], None, 0),
        ([LINEAR, HALF], None, 0),
        ([LINEAR, HALF | {"threshold": 0.6}], "sigmoid", 0),
        ([HALF | {"threshold": 0.7}, LARGEST, NEAREST], "sigmoid", 0),
        ([SOFTMAX, LINEAR, HALF | {"threshold": 0.6}], None, 1),
        ([LINEAR, ARGMAX | {"to_onehot": 3}, LARGEST | {"applied_labels": [1, 2]}], None, 1),
    ],
)
def test_postprocessing_gives_monais_channels(scan, tmp_path, after, act, first):
    bundle = Bundle(tmp_path, after, act=act)
    mask, theirs = bundle.prediction(scan).mask, bundle.own_result(scan)[first:]
    assert_alike(np.stack([mask.select(label + 1) for label in range(len(theirs))]), theirs)


@pytest.mark.parametrize("invert", [LINEAR, NEAREST])
def test_a_resized_scan_comes_back_as_by_invertd(scan, tmp_path, invert):
    bundle = Bundle(tmp_path, [SOFTMAX, invert, ARGMAX], RESIZE)
    assert_alike(bundle.prediction(scan).mask.array, bundle.own_result(scan))


@pytest.mark.parametrize(
    ("inferer", "dims"),
    [
        (WINDOW | {"mode": "gaussian", "padding_mode": "replicate", "sigma_scale": 0.4}, 3),
        (WINDOW | {"_target_": "SlidingWindowInfererAdapt", "cval": -2, "overlap": [0, 0.5, 0]}, 3),
        (WINDOW | {"roi_size": 12}, 3),
        (WINDOW | {"roi_size": [-1, 8, None]}, 3),
        ({"_target_": "SliceInferer", "roi_size": [8, 24], "spatial_dim": 1, "cval": 2}, 2),
        ({"_target_": "SliceInferer", "roi_size": [-1, -1]}, 2),
        ({"_target_": "SimpleInferer"}, 3),
    ],
)
def test_the_inferer_is_monais(scan, tmp_path, inferer, dims):
    after = [ARGMAX, step("Flipd", "label", allow_missing_keys=True), LARGEST, NEAREST]
    bundle = Bundle(tmp_path, after, inferer=inferer, dims=dims)
    assert_alike(bundle.prediction(scan).mask.array, bundle.own_result(scan))


def test_a_pictures_holes_are_filled_in_its_plane(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 32), dtype=np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / "picture.png")
    after = [ARGMAX | {"to_onehot": 3}, lambda_of("x[2:]"), step("FillHolesd", connectivity=1)]
    bundle = Bundle(tmp_path, after, [LOAD, NORMALISE], {"_target_": "SimpleInferer"}, dims=2)
    filled = bundle.prediction(file).mask.array
    assert_alike(filled, bundle.own_result(file))
    assert filled.sum() > bundle.prediction(file, postprocessing=False).mask.select(2).sum()


@pytest.mark.parametrize("after", [[ARGMAX], [ARGMAX, LARGEST]])
def test_the_mask_is_the_one_that_is_saved_with_or_without_invertd(scan, tmp_path, after):
    save = step("SaveImaged", output_dir=str(tmp_path), separate_folder=False, resample=True)
    save |= {"mode": "nearest", "print_log": False}
    before = [step for step in RESAMPLE if step["_target_"] != "CropForegroundd"]
    bundle = Bundle(tmp_path, [*after, save, lambda_of("x * 0")], before)
    bundle.own_result(scan)
    theirs = nib.load(tmp_path / "scan_trans.nii.gz").get_fdata()
    assert_alike(bundle.prediction(scan).mask.array, theirs)


def test_sequences_under_their_own_keys_are_the_scans_channels(scan, tmp_path):
    keys = ["t2", "adc"]
    before = [LOAD | {"keys": keys}, step("Flipd", keys), NORMALISE | {"keys": "adc"}]
    before += [step("ConcatItemsd", keys, name="image"), lambda_of("x[1:]") | {"keys": "image"}]
    flipped = Bundle(tmp_path / "a", [ARGMAX, NEAREST], [LOAD, step("Flipd", "image"), NORMALISE])
    joined = Bundle(tmp_path / "b", [ARGMAX], before)
    assert_alike(joined.prediction([scan, scan]).mask.array, flipped.own_result(scan))


@pytest.mark.parametrize("more", [[], [LARGEST]])
def test_outside_the_crop_is_background_where_monai_would_draw(scan, tmp_path, more):
    bundle = Bundle(tmp_path, [LINEAR, SIGMOID, HALF, *more])
    outside, result = np.ones((31, 25, 15), bool), bundle.prediction(scan)
    outside[2:26, 4:24, :12] = False
    assert bundle.own_result(scan)[:, outside].all()
    assert all(result.mask.select(label)[~outside].any() for label in (1, 2, 3))
    assert not result.mask.array[:, outside].any()
    assert result.probabilities[:, outside].max() < 1e-6


def test_the_configs_threshold_replaces_the_bundles(scan, tmp_path):
    stated = Bundle(tmp_path / "a", [LINEAR, SIGMOID, HALF, LARGEST], RESIZE)
    wanted = Bundle(tmp_path / "b", [LINEAR, SIGMOID, HALF | {"threshold": 0.8}, LARGEST], RESIZE)
    assert_alike(stated.prediction(scan, thresholds=0.8).mask.array, wanted.own_result(scan))


@pytest.mark.parametrize("preprocess", [None, {"orientation": "native", "layout": "yzx"}])
def test_a_command_saves_the_postprocessed_mask(scan, tmp_path, preprocess):
    before, inferer = [LOAD], WINDOW | {"padding_mode": "replicate"}
    before += [step("Transposed", "image", indices=[0, 2, 3, 1])]
    bundle = Bundle(tmp_path, [ARGMAX, NEAREST, LARGEST], before, inferer)
    config = {"model": {"path": bundle.folder}, "device": "cpu"}
    config["preprocess"] = preprocess and preprocess | {"intensity": "none"}
    [row] = segment_scans(config, [scan], tmp_path / "masks", "source")
    assert row["status"] == "ok"
    assert_alike(nib.load(tmp_path / "masks" / scan.name).get_fdata(), bundle.own_result(scan))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"after": [ARGMAX, step("Flipd", spatial_axis=0)]}, "its Flip moves the mask"),
        ({"after": [ARGMAX, lambda_of("x.flip(1, 2, 3)")]}, "one of its steps moves the mask"),
        ({"after": [ARGMAX, lambda_of("x[:, 1:]")]}, "changes the mask's shape"),
        ({"after": [ARGMAX, step("MaskIntensityd", mask_key="image")]}, "needs 'image'"),
        ({"after": [SIGMOID, HALF, lambda_of("x.sum(0, True)")]}, "none of the network's channels"),
        ({"after": [ARGMAX, lambda_of("x / 4")]}, "does not end in labels"),
        ({"after": [lambda_of("x") | {"overwrite": "b"}, step("SaveImaged", "b")]}, "saves 'b'"),
        ({"after": [], "inferer": {"_target_": "PatchInferer"}}, "its inferer, PatchInferer"),
    ],
)
def test_what_cannot_be_repeated_is_refused_with_the_cause(scan, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        Bundle(tmp_path, **changes).prediction(scan, trust=True)


@pytest.mark.parametrize("section", ["before", "after"])
def test_a_bundles_code_runs_only_with_trust(scan, tmp_path, section):
    trace = tmp_path / "ran"
    code = {
        "_target_": "Lambdad",
        "func": f"$open({str(trace)!r}, 'w').close() or (lambda x: x * 2)",
    }
    steps = {"before": [*RESAMPLE], "after": [ARGMAX, NEAREST]}
    steps[section].append(code | {"keys": "image" if section == "before" else "pred"})
    bundle = Bundle(tmp_path, **steps)
    with pytest.raises(InputError, match=r"trust: true.*its Lambdad"):
        bundle.prediction(scan)
    assert not trace.exists()
    assert_alike(bundle.prediction(scan, trust=True).mask.array, bundle.own_result(scan))

"""Runs of networks that find their structures exactly, so any Dice under 1 is a misreading."""

import json

import nibabel
import numpy as np
import pytest
import torch

import medtta
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan
from medtta.errors import InputError
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.prepared import Prepared

# Four tissues, one inside another. The scan has a channel for each.
TISSUE = np.zeros((14, 14, 2), np.uint8)
TISSUE[3:11, 3:11], TISSUE[4:9, 4:9], TISSUE[5:7, 5:7] = 1, 2, 3
NESTED = [[2, 3], [1, 2, 3], [3]]
EACH = [[0], [1], [2], [3]]
BRATS_NAMES = ["Tumor core", "Whole tumor", "Enhancing tumor"]
NAMES = ["background", "a", "b", "c"]
SIGMOID = {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}
THRESHOLD = {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.5}
ARGMAX = {"_target_": "AsDiscreted", "keys": ["label", "pred"], "argmax": [False, True]}
PAINT = {
    "_target_": "Lambdad",
    "func": "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, "
    "torch.where(x[[1]] > 0, 2, 0)))",
}


@pytest.fixture
def dice(tmp_path):
    def run(channels, labels=(0, 1, 2, 3), names=None, after=(), bias=-10, **model):
        """`channels` lists the tissues that each is on for, and `labels` each tissue's label."""
        for name in ("configs", "models", "site/images", "site/labels"):
            (tmp_path / name).mkdir(parents=True)
        weight = torch.tensor([[20.0 * (t in on) for t in range(4)] for on in channels])
        weights = {"weight": weight[..., None, None], "bias": torch.full([len(channels)], bias)}
        torch.save(weights, path := tmp_path / "models" / "model.pt")
        if names:
            names = names if isinstance(names, dict) else dict(enumerate(names))
            outputs = {"pred": {"num_channels": len(channels), "channel_def": names}}
            metadata = {"network_data_format": {"outputs": outputs}}
            (tmp_path / "configs/metadata.json").write_text(json.dumps(metadata))
            config = {"postprocessing": {"transforms": "@steps"}, "steps": after}
            (tmp_path / "configs/inference.json").write_text(json.dumps(config))
            path = tmp_path
        arrays = {"images": np.eye(4)[TISSUE], "labels": np.array(labels, np.uint8)[TISSUE]}
        for folder, array in arrays.items():
            nibabel.Nifti1Image(array, np.eye(4)).to_filename(tmp_path / f"site/{folder}/a.nii")
        args = {"in_channels": 4, "out_channels": len(channels), "kernel_size": 1}
        config = {
            "model": {"path": path, "class": "torch.nn.Conv2d", "args": args} | model,
            "preprocess": {"orientation": "RAS", "layout": "zyx", "intensity": "none"},
            "sites": {"s": tmp_path / "site"},
            "methods": ["source"],
            "report": {"pictures": False},
        }
        scores = medtta.run(config, out=tmp_path / "run").scores
        return {} if scores is None or scores.empty else scores.set_index("class").dice.to_dict()

    return run


@pytest.mark.parametrize(
    ("channels", "settings", "classes"),
    [
        pytest.param(
            NESTED,
            {"labels": (0, 2, 1, 4), "output_labels": [[1, 4], [1, 2, 4], 4]},
            ["class1", "class2", "class4"],
            id="stated regions",
        ),
        pytest.param(
            [[1], [2], [3], [0]],
            {"output": "sigmoid", "output_labels": [1, 2, 3, 0]},
            ["class1", "class2", "class3"],
            id="stated background",
        ),
        pytest.param(
            NESTED,
            {"labels": (0, 2, 1, 4), "names": BRATS_NAMES, "after": [SIGMOID, THRESHOLD, PAINT]},
            ["label_1", "label_2", "Enhancing tumor"],
            id="bundle that paints regions",
        ),
        pytest.param(
            EACH, {"names": NAMES, "after": [SIGMOID, THRESHOLD]}, "abc", id="named background"
        ),
        pytest.param(
            EACH, {"names": NAMES, "after": [SIGMOID, ARGMAX], "bias": 5}, "abc", id="argmax"
        ),
        pytest.param(
            EACH[1:],
            {"names": NAMES[1:], "after": [SIGMOID, THRESHOLD | {"threshold": 0.2}], "bias": -21},
            "abc",
            id="lower threshold",
        ),
        pytest.param(EACH[::-1], {"names": NAMES[::-1], "labels": (0, 3, 2, 1)}, "cba", id="last"),
        pytest.param(
            EACH,
            {"names": dict(zip((0, 1, 2, 7), NAMES, strict=True)), "labels": (0, 1, 2, 7)},
            "abc",
            id="values with a gap",
        ),
    ],
)
def test_channels_are_scored_as_their_labels(dice, caplog, channels, settings, classes):
    assert dice(channels, **settings) == dict.fromkeys(classes, 1)
    assert "output_labels" not in caplog.text


def test_nested_regions_are_saved_but_not_scored_until_their_labels_are_given(dice, tmp_path):
    assert dice(NESTED, output="sigmoid") == {}
    (row,) = medtta.load_results(tmp_path / "run").cases.itertuples()
    assert row.status == "unscored" and "nested regions" in row.error
    assert len(list((tmp_path / "run/masks/source/s").iterdir())) == 3


@pytest.mark.parametrize(
    ("labels", "message"),
    [([[1, 2], 3, 4], "must add one label"), ([1, 2], "has 3 output channel")],
)
def test_labels_that_do_not_fit_are_refused(dice, labels, message):
    with pytest.raises(InputError, match=message):
        dice(NESTED, output_labels=labels)


@pytest.mark.parametrize(
    ("kind", "regions"),
    [("sigmoid", NESTED), ("sigmoid", EACH[::-1]), ("softmax", [[2], [0], [3], [1]])],
)
def test_training_targets_follow_the_channels(tmp_path, kind, regions):
    nibabel.Nifti1Image(TISSUE, np.eye(4)).to_filename(tmp_path / "a.nii")
    volume = read_scan(tmp_path / "a.nii")
    plain = medtta.Preprocess(orientation="RAS", layout="zxy", intensity="none").prepare(volume)
    prepared = Prepared(
        plain.slices, plain.grid, plain.axes, channel_labels=ChannelLabels.of_regions(regions)
    )
    targets = prepared.targets(Mask(TISSUE, volume.grid), kind, len(regions))[0].numpy()
    expected = np.stack([np.isin(TISSUE[..., 0], region) for region in regions])
    np.testing.assert_array_equal(targets, expected if kind == "sigmoid" else [expected.argmax(0)])


def test_each_channel_has_its_own_threshold(dice):
    """Every channel's probability is 0.88 where it is on."""
    scores = dice(EACH[1:], bias=-18, output="sigmoid", thresholds=[0.8, 0.9, 0.5])
    assert list(scores.values()) == [1, 0, 1]

"""A calibration serves what it was measured through, however that is spelt, and nothing else."""

import shutil
from dataclasses import replace

import pytest
from tiny_study import TinyStudy

import medtta
from medtta import InputError
from medtta.adapter.calibration import Calibration
from medtta.config.loading import load_config
from medtta.engine.calibration import checked_calibration
from medtta.engine.pipeline import Pipeline
from medtta.runs.source import write_calibration

FILE = "model.calibration.safetensors"
SCALE = {"function": "code.py:scale"}
CODE = """
from monai import transforms
from torch import nn
from tiny_study import Threshold

def scale(voxels):
    return voxels * 2

def other(voxels):
    return voxels * 3

def leaky(channels):
    network = Threshold(channels)
    network[2] = nn.LeakyReLU(0.5)
    return network

steps = [transforms.Orientation("LPS"), transforms.ScaleIntensity(None, None, 1)]
pipeline = transforms.Compose(steps)
"""


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A study that has been moved since."""
    study = TinyStudy(tmp_path_factory.mktemp("calibrated") / "made").create(channels=3)
    (study.folder / "code.py").write_text(CODE)
    preprocess = {"orientation": "LPS", "layout": "zyx", "intensity": {"function": "code.py:scale"}}
    study.configure(preprocess=preprocess, classes={1: "disc", 2: "core"})
    write_calibration(load_config(study.config, {"source.train": "site_a"}))
    study.configure(calibration=FILE, methods=["histogram"])
    (study.folder / "code.py").write_text(f"# Edited, to no effect.{CODE}")
    return TinyStudy(study.folder.rename(study.folder.with_name("moved")))


def checked(study, overrides):
    return checked_calibration(study.folder / FILE, Pipeline(load_config(study.config, overrides)))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"preprocess.intensity": "zscore"}, "other preprocessing"),
        ({"preprocess.intensity": {"function": "code.py:other"}}, "other preprocessing"),
        ({"preprocess.intensity": [{"clip": [-0.5, 1.4]}, SCALE]}, "other preprocessing"),
        ({"preprocess.orientation": "RPS"}, "other preprocessing"),
        ({"preprocess.orientation": "LPI"}, "other preprocessing"),
        ({"preprocess.layout": "zxy"}, "other preprocessing"),
        ({"preprocess.spacing": [1, 1]}, "6×1×16×16.*against 6×1×16×32"),
        ({"preprocess.crop_foreground": {"above": -0.7}}, "other preprocessing"),
        ({"model.patch": [8, 8]}, "another `patch`"),
        ({"model.output": "sigmoid"}, "`output: softmax`, not sigmoid"),
        ({"model.output_labels": [0, 2, 1]}, "`output_labels`"),
        ({"model.class": "code.py:leaky"}, "another network"),
        ({"classes": {1: "Core", 2: "disc"}}, "Core was the label 2, not 1"),
    ],
)
def test_a_change_that_alters_what_was_measured_is_named(calibrated, overrides, cause):
    with pytest.raises(InputError, match=f"{FILE}: .*{cause}.*medtta calibrate"):
        checked(calibrated, overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"preprocess": {"monai": "code.py:pipeline", "layout": "zyx"}},
        {"preprocess.spacing": [1, 2], "preprocess.transpose_pictures": True},
        {"classes": {1: "plate"}, "precision": "bf16", "model.output": "auto"},
    ],
)
def test_a_change_that_does_not_is_accepted(calibrated, overrides):
    assert checked(calibrated, overrides).origin


@pytest.mark.parametrize("name", ["run", "segment", "check"])
def test_commands_stop_before_any_mask(calibrated, command, name, tmp_path):
    scans = [calibrated.scan("site_b", "case_a")] * (name == "segment")
    out = ["--out", tmp_path] * (name != "check")
    changed = calibrated.folder / "changed.yaml"
    changed.write_text(calibrated.config.read_text().replace(":scale", ":other"))
    status, *said = command(name, changed, *scans, *out)
    assert (status, list(tmp_path.rglob("*.nii.gz"))) == (2, [])
    assert "other preprocessing" in "".join(said)


def test_segment_checks_its_preprocess_against_the_adapters_calibration(calibrated):
    network = Pipeline(load_config(calibrated.config)).model.network
    adapter = medtta.adapt(network, "histogram", calibration=calibrated.folder / FILE)
    scan, turned = calibrated.scan("site_b", "case_a"), {"orientation": "LPS", "layout": "zyx"}
    medtta.segment(scan, adapter, turned | {"intensity": {"function": lambda voxels: voxels * 2}})
    with pytest.raises(InputError, match="calibration was made under other preprocessing"):
        medtta.segment(scan, adapter, turned | {"intensity": "zscore"})


def test_one_that_records_only_its_weights_still_serves(calibrated, tmp_path):
    study = TinyStudy(shutil.copytree(calibrated.folder, tmp_path / "old"))
    replace(Calibration.load(study.folder / FILE), origin={}).save(study.folder / FILE)
    assert checked(study, {}).parts

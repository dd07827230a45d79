import json

import numpy as np
import pytest
from blob_study import write_case
from PIL import Image
from typer.testing import CliRunner

from medtta.checks.starter import write_starter
from medtta.cli.main import app
from medtta.config.loading import load_config
from medtta.config.preprocess import PreprocessSpec
from medtta.errors import InputError

SPLEEN = [
    {"_target_": "LoadImaged", "keys": "image"},
    {"_target_": "Orientationd", "axcodes": "RAS"},
    {"_target_": "Spacingd", "pixdim": "@spacing"},
    {"_target_": "ScaleIntensityRanged", "a_min": -57, "a_max": 164}
    | {"b_min": 0, "b_max": 1, "clip": True},
]


@pytest.fixture(autouse=True)
def scans(tmp_path):
    for site in ("007", "St. Mary's #2"):
        write_case(tmp_path / "scans" / site, "case", 0)
    return tmp_path / "scans"


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def bundle(folder, transforms, **changes):
    config = {"preprocessing": {"transforms": transforms}, "spacing": [1.5, 1.5, 2]} | changes
    config["inferer"] = {"roi_size": [8, 8, 8]}
    files = {"configs/metadata.json": {}, "configs/inference.json": config, "models/model.pt": 0}
    return write_files(folder, files)


def test_what_a_checkpoint_does_not_state_is_never_guessed(tmp_path, scans):
    (model := tmp_path / "best.pt").touch()
    out = tmp_path / "configs" / "study.yaml"
    result = CliRunner().invoke(app, ["init", str(model), str(scans), "--out", str(out)])
    assert "class, orientation, layout, intensity" in result.output
    with pytest.raises(InputError, match=r"(?s)preprocess\.orientation.*layout.*intensity"):
        load_config(out)
    answers = {"orientation": "LPS", "layout": "zyx", "intensity": "zscore"}
    config = load_config(out, {f"preprocess.{key}": value for key, value in answers.items()})
    assert config.model.path == model
    assert {name: site.path for name, site in config.sites.items()} == {
        folder.name: folder for folder in scans.iterdir()
    }
    with pytest.raises(InputError, match="exists already"):
        write_starter(model, scans, out)


def test_pictures_need_no_orientation_and_a_bundle_transposes_them(tmp_path):
    (tmp_path / "best.pt").touch()
    (tmp_path / "echo").mkdir()
    Image.fromarray(np.eye(8, dtype=np.uint8)).save(tmp_path / "echo" / "a.png")
    unknown = write_starter(tmp_path / "best.pt", tmp_path / "echo", tmp_path / "study.yaml")
    assert unknown == ["class", "intensity"]
    model = bundle(
        tmp_path / "bundle", [SPLEEN[0], {"_target_": "Resized", "spatial_size": [6, 4]}]
    )
    assert write_starter(model, tmp_path / "echo", tmp_path / "bundle.yaml") == []
    assert load_config(tmp_path / "bundle.yaml").preprocess == PreprocessSpec(
        transpose_pictures=True, size=(6, 4), intensity="none"
    )


def test_an_nnunet_needs_nothing_filled_in(tmp_path, scans):
    files = dict.fromkeys(["plans.json", "dataset.json", "fold_0/checkpoint_final.pth"])
    model = write_files(tmp_path / "nnunet", files)
    assert write_starter(model, scans / "007", tmp_path / "study.yaml") == []
    config = load_config(tmp_path / "study.yaml")
    assert (config.preprocess, list(config.sites)) == (None, ["007"])


def test_a_bundles_preprocessing_is_carried_over(tmp_path, scans):
    assert write_starter(bundle(tmp_path / "bundle", SPLEEN), scans, tmp_path / "study.yaml") == []
    assert load_config(tmp_path / "study.yaml").preprocess == PreprocessSpec(
        orientation="RAS", layout="xyz", spacing=(1.5, 1.5, 2), intensity={"range": (-57, 164)}
    )


def test_a_spacing_that_is_an_expression_is_worked_out_or_else_asked_for(tmp_path, scans):
    scaling = {"_target_": "ScaleIntensityd", "minv": -1.0, "maxv": 1.0, "channel_wise": True}
    chosen = "$[1.5, 1.5, 1.5] if @shown#highres else [3.0] * 3"
    model = bundle(tmp_path / "a", [*SPLEEN[:3], scaling], spacing=chosen, shown={"highres": False})
    assert write_starter(model, scans, tmp_path / "a.yaml") == []
    steps = ["minmax", {"mean": 0.5, "std": 0.5}]
    assert load_config(tmp_path / "a.yaml").preprocess == PreprocessSpec(
        orientation="RAS", layout="xyz", spacing=(3, 3, 3), intensity=steps
    )
    model = bundle(tmp_path / "b", SPLEEN, spacing="$scripts.spacing()")
    assert write_starter(model, scans, tmp_path / "b.yaml") == ["spacing"]


def test_a_transform_that_cannot_be_carried_over_is_named(tmp_path, scans):
    model = bundle(tmp_path / "bundle", [*SPLEEN, {"_target_": "HistogramNormalized"}])
    assert write_starter(model, scans, tmp_path / "study.yaml") == ["intensity"]
    assert "HistogramNormalize" in (tmp_path / "study.yaml").read_text()

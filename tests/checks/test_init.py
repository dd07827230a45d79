import json

import numpy as np
import pytest
from blob_study import write_case
from PIL import Image
from typer.testing import CliRunner

from medtta.checks.starter import write_starter
from medtta.cli.main import app
from medtta.config.loading import load_config
from medtta.errors import InputError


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


def bundle(folder, transforms):
    config = {"preprocessing": {"transforms": transforms}}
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


def test_pictures_need_no_orientation(tmp_path):
    (tmp_path / "best.pt").touch()
    (tmp_path / "echo").mkdir()
    Image.fromarray(np.eye(8, dtype=np.uint8)).save(tmp_path / "echo" / "a.png")
    unknown = write_starter(tmp_path / "best.pt", tmp_path / "echo", tmp_path / "study.yaml")
    assert unknown == ["class", "intensity"]


def test_an_nnunet_needs_nothing_filled_in(tmp_path, scans):
    files = dict.fromkeys(["plans.json", "dataset.json", "fold_0/checkpoint_final.pth"])
    model = write_files(tmp_path / "nnunet", files)
    assert write_starter(model, scans / "007", tmp_path / "study.yaml") == []
    config = load_config(tmp_path / "study.yaml")
    assert (config.preprocess, list(config.sites)) == (None, ["007"])


def test_a_bundle_is_asked_only_for_the_preprocessing_that_it_lacks(tmp_path, scans):
    model = bundle(tmp_path / "a", [{"_target_": "LoadImaged", "keys": "image"}])
    assert write_starter(model, scans, tmp_path / "a.yaml") == []
    assert load_config(tmp_path / "a.yaml").preprocess is None
    unknown = write_starter(bundle(tmp_path / "b", []), scans, tmp_path / "b.yaml")
    assert unknown == ["orientation", "layout", "intensity"]

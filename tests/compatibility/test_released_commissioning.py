"""Commissioned folders of format 1, which list neither the scans learnt nor a trainer."""

import shutil
from pathlib import Path

import pytest
from models.nnunet_folders import write_results

import medtta
from medtta.config.loading import load_config
from medtta.engine.pipeline import Pipeline


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0.2.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_review_folder_tells_which_labels_cannot_score_the_model():
    shutil.copytree("later", "sites/one_label", dirs_exist_ok=True)

    def statuses(out):
        site = {"sites": {"again": Path("sites/one_label").absolute()}, "report.pictures": False}
        cases = medtta.run("models/one_label/config.yaml", out=out, overrides=site).cases
        return cases.set_index("case")["status"][["p0", "c"]].tolist()

    assert statuses("first") == ["unscored", "ok"]
    shutil.rmtree("models/one_label-review")
    assert statuses("second") == ["unscored", "unscored"]


def test_an_nnunet_whose_trainer_is_not_installed_still_loads():
    config = {"model": {"path": write_results(Path("north/model"), trainer="Ours")}, "out": "run"}
    with pytest.raises(medtta.InputError, match="not installed"):
        Pipeline(load_config(config))
    shutil.copy("models/no_label/commission.json", "north")
    assert Pipeline(load_config(config)).spec.model.trainer == "nnUNetTrainer"

"""A run reads its labels by the same rules as `medtta evaluate`."""

import numpy as np
import pytest
from tiny_study import SHAPE, TinyStudy, load, save

from medtta.adapter.calibration import Calibration
from medtta.config.loading import load_config
from medtta.errors import InputError
from medtta.runs.source import write_calibration

ONE_SITE = {"methods": ["source"], "save": [], "sites": {"site_b": {"path": "site_b"}}}


def test_an_ignore_value_counts_nowhere_if_it_is_named_and_is_refused_if_not(study):
    study.run(ONE_SITE)
    (mask,) = study.out.glob("masks/source/site_b/case_a*")
    label = load(mask)
    label[:6, :6] = 255
    save(label, study.label("site_b", "case_a"))
    ignoring = {"sites": {"site_b": {"path": "site_b", "ignore_labels": 255}}}
    scores = study.run(ONE_SITE | ignoring).scores
    assert scores.loc[0, ["case", "dice", "hd95_mm"]].tolist() == ["case_a", 1, 0]
    case = study.run(ONE_SITE).cases.iloc[0]
    assert case["status"] == "unscored" and "`ignore_labels`" in case["error"]


def test_a_site_whose_labels_are_all_empty_is_pointed_out(study, caplog):
    for case in ("case_a", "case_b"):
        save(np.zeros(SHAPE, np.uint8), study.label("site_b", case))
    assert study.run(ONE_SITE).scores["detection"].tolist() == ["spurious"] * 2
    assert "Site site_b: Nothing is drawn in any label" in caplog.text


def test_a_site_that_is_numbered_otherwise_is_scored_only_with_a_map(tmp_path):
    study = TinyStudy(tmp_path).create(channels=3)
    study.configure(classes={1: "disc", 2: "core"}, methods=["source"], save=[])
    for site, case in ("bb", "ba", "ac"):
        path = study.label(f"site_{site}", f"case_{case}")
        save(2 * load(path), path)
    results = study.run()
    assert results.cases["status"].tolist() == ["ok"] * 3 + ["unscored"] * 2
    assert "core lies where the predictions have 1" in results.cases["error"].iloc[-1]
    assert set(results.scores["site"]) == {"site_a"} and len(results.scores) == 6
    mapped = {"site_b": {"path": "site_b", "label_map": {2: 1}}}
    assert study.run({"sites": mapped}).scores["dice"].min() > 0.7
    study.configure(source={"train": "site_b"})
    with pytest.raises(InputError, match=r"source\.train.*lies where"):
        write_calibration(load_config(study.config))


def test_255_alone_is_no_structure_where_other_labels_have_it_beside_one(study):
    label = load(study.label("site_b", "case_a"))
    label[:2, :2] = 255
    save(label, study.label("site_b", "case_a"))
    save(label * (label == 255), study.label("site_b", "case_b"))
    assert study.run(ONE_SITE).cases["status"].tolist() == ["unscored"] * 2


def test_calibration_does_not_take_unlabelled_slices_for_background(study):
    def share():
        path = write_calibration(load_config(study.config), study.folder / "c.safetensors")
        return float(Calibration.load(path)["prior"]["shares"][0, 1])

    study.configure(source={"train": "site_b"})
    whole = share()
    for case in ("case_a", "case_b"):
        label = load(study.label("site_b", case))
        label[..., 1:] = 255
        save(label, study.label("site_b", case))
    assert share() == pytest.approx(whole, rel=0.25)

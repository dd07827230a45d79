"""A run reads its labels by the same rules as `medtta evaluate`."""

import numpy as np
from tiny_study import SHAPE, load, save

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

import nibabel as nib
import numpy as np
import pytest
from scan_files import nifti, noise

import medtta

pytest.importorskip("nnunetv2")

from nnunet_folders import LABELS, write_results


def test_a_run_leaves_out_the_voxels_that_the_model_calls_ignore(tmp_path, monkeypatch):
    monkeypatch.setattr("medtta.runs.study.write_report", lambda *_, **__: None)
    model = write_results(tmp_path / "model", labels={"labels": LABELS["labels"] | {"ignore": 3}})
    nifti(tmp_path / "site/images/a.nii", noise(20, 16, 4))
    config = {"model": {"path": model}, "sites": {"site": tmp_path / "site"}}
    config |= {"methods": ["source"], "out": tmp_path / "run", "device": "cpu"}
    label = np.asarray(nib.load(tmp_path / "run" / medtta.run(config).cases["mask"][0]).dataobj)
    label[..., ::2] = 3
    nifti(tmp_path / "site/labels/a.nii", label)
    scores = medtta.run(config).scores
    assert scores[["dice", "detection"]].to_numpy().tolist() == [[1, "present"]] * 2

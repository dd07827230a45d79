import shutil

import numpy as np
import pytest
from tiny_study import images, load, stamps

from medtta import InputError
from medtta.adapter.calibration import Calibration
from medtta.config.loading import load_config
from medtta.engine import calibration as calibrating
from medtta.runs.source import write_calibration
from medtta.training.calibration import PARTS

SOURCE = {"source.train": "site_b", "sites": {"site_a": "site_a"}}


@pytest.fixture
def measured(monkeypatch):
    """The parts that each call of `calibrate` was asked for."""
    calls = []
    calibrate = calibrating.calibrate

    def watched(network, cases, parts, **options):
        calls.append(parts)
        return calibrate(network, cases, parts, **options)

    monkeypatch.setattr(calibrating, "calibrate", watched)
    return calls


def test_a_run_measures_each_part_once_and_only_when_a_method_wants_it(study, measured):
    study.run(SOURCE, methods=["source"])
    assert measured == []
    study.run(SOURCE, methods=["histogram"])
    before = stamps(study.out)
    study.run(SOURCE, methods=["histogram", "cotta"])
    study.run(SOURCE, methods=["cotta", "histogram"])
    assert measured[0] == {"intensity"}
    assert len(measured) == 2
    assert "confidence" in measured[1] - measured[0] == measured[1]
    assert before.items() < stamps(study.out).items()


def test_a_part_that_unlabelled_scans_cannot_give_is_not_tried_again(study, measured):
    shutil.rmtree(study.folder / "site_b" / "labels")
    study.run(SOURCE, methods=["ttn"])
    study.run(SOURCE, methods=["ttn"])
    assert len(measured) == 1


def test_other_source_scans_outdate_only_the_methods_that_use_them(study):
    study.run(SOURCE, methods=["histogram"])
    study.add_case("site_b", "case_c", seed=9)
    with pytest.raises(InputError, match=r"the calibration: 3 result\(s\), such as histogram/"):
        study.run(SOURCE, methods=["histogram"])


def test_a_calibration_file_stands_in_for_the_source_scans(study):
    path = write_calibration(load_config(study.config, {"source.train": "site_b", "sites": None}))
    assert path == study.folder / "model.calibration.safetensors"
    assert Calibration.load(path).parts == set(PARTS) - {
        "shift",
        "anatomy",
    }  # these need three scans
    methods = ["histogram", "ttn"]
    study.run(SOURCE, methods=methods, out=study.folder / "from_scans")
    study.run({"calibration": path.name, "sites": SOURCE["sites"]}, methods=methods)
    assert images(study.out) == images(study.folder / "from_scans")


def test_the_corrected_scan_is_saved_on_the_scans_grid(study):
    study.run(SOURCE | {"save": "corrected"}, methods=["histogram"])
    scan = load(study.scan("site_a", "case_a"))
    corrected = load(study.out / "corrected/histogram/site_a/case_a.nii.gz")
    assert np.corrcoef(scan.ravel(), corrected.ravel())[0, 1] > 0.95
    assert not (study.out / "corrected" / "source").exists()


def test_calibrating_needs_source_scans_and_spares_the_model(study):
    with pytest.raises(InputError, match=r"no `source\.train`"):
        write_calibration(load_config(study.config))
    with pytest.raises(InputError, match="is the model itself"):
        write_calibration(load_config(study.config, SOURCE), study.folder / "model.pt")

"""Contours and SEGs against one another, on the grid of their series."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from dicom_files import square, write_rtstruct, write_series
from typer.testing import CliRunner

from medtta.cli.main import app
from medtta.data.io.dicom.rtstruct import write_rtstruct as export_rtstruct
from medtta.data.io.dicom.seg import write_seg
from medtta.data.io.mask import Mask
from medtta.data.io.reading import dicom_series, read_scan
from medtta.errors import InputError
from medtta.evaluation.folders import evaluate

pytest.importorskip("highdicom")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    """Deep enough that no other test's series is near."""
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")


def contours(path, frame="1.2.3.4", **squares):
    drawn = {name: [square(*sides, height) for height in (0, 2)] for name, sides in squares.items()}
    return write_rtstruct(Path(path), drawn | {"never drawn": []}, frame)


@pytest.mark.parametrize("series", [".", "ct", "rs/ct"])
def test_structures_are_matched_by_name_on_the_series_nearby(series):
    write_series(Path(series))
    auto = contours("rs/auto.dcm", Kidney_L=(0, 1), liver=(2, 4), aorta=(5, 5), ROI_7=(0, 0))
    manual = contours("rs/manual.dcm", Body=(0, 5), Liver=(2, 5), left_kidney=(0, 1))
    scored = evaluate(auto, manual)
    assert scored.scores.set_index("class")["dice"].to_dict() == {"left_kidney": 1, "Liver": 0.72}
    assert scored.scores["reference_volume_ml"].tolist() == [0.008, 0.032]
    assert "only one side has them: aorta, ROI_7, Body" in str(scored)
    assert evaluate(auto, manual, label_map={"liver": 1}).scores["dice"].tolist() == [0.72]


@pytest.mark.parametrize("layout", ["images/{}", "manual/{}"])
def test_folders_of_cases_count_a_structure_that_one_prediction_lacks(layout):
    for case, found in (("1", "liver"), ("2", "aorta")):
        write_series(Path(layout.format(case)), FrameOfReferenceUID=f"1.{case}")
        contours(f"auto/RS{case}x.dcm", f"1.{case}", **{found: (1, 3)})
        contours(f"manual/{case}/rs.dcm", f"1.{case}", liver=(1, 3))
    for classes in (None, {1: "liver"}):
        assert evaluate("auto", "manual", classes=classes).scores["dice"].tolist() == [1, 0]


def test_a_series_that_is_elsewhere_or_in_doubt_must_be_named(tmp_path_factory, caplog):
    pair = [str(contours(f"{name}.dcm", GTV=(1, 3))) for name in ("auto", "manual")]
    elsewhere = tmp_path_factory.mktemp("far") / "a/b/c/d/e"
    write_series(elsewhere)
    with pytest.raises(InputError):
        evaluate(*pair)
    assert "series is not beside it. Name the folder that holds it with --scans" in caplog.text
    write_series(Path("thin"), range(5)), write_series(Path("thick"))
    with pytest.raises(InputError):
        evaluate(*pair)
    assert "any of 2 series" in caplog.text
    done = CliRunner().invoke(app, ["evaluate", *pair, "--scans", str(elsewhere)])
    assert done.exit_code == 0 and "100.0" in done.output


@pytest.mark.parametrize("tilt", [0, 0.25, 0.5])
def test_on_uneven_slices_every_form_is_the_same_mask(tilt, caplog):
    heights = [0, 2, 4, 6, 11, 16, 21, 26]
    places = lambda n: {"ImagePositionPatient": [10, 20 + tilt * heights[n], heights[n]]}  # noqa: E731
    write_series(Path("scan"), heights, each=places)
    scan = read_scan("scan")
    mask = Mask(np.uint8((scan.array[0] > 48) & (scan.array[0] % 8 > 3)), scan.grid)
    forms = [Path(name) for name in ("seg.dcm", "rs.dcm", "mask.nii")]
    write_seg(mask, dicom_series("scan"), forms[0], {1: "organ"}, "medtta")
    export_rtstruct(mask, dicom_series("scan"), forms[1], {1: "organ"}, "medtta")
    mask.save(forms[2])
    volume = mask.array.sum() * np.prod(scan.grid.spacing) / 1000
    for guess in forms:
        for truth in forms:
            (row,) = evaluate(guess, truth).scores.itertuples()
            assert (row.dice, row.reference_volume_ml) == (1, pytest.approx(volume))
    shutil.rmtree("scan")
    for truth in forms[:2]:
        caplog.clear()
        with pytest.raises(InputError):
            evaluate("mask.nii", truth)
        assert "--scans" in caplog.text

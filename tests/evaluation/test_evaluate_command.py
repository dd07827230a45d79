import subprocess
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from medtta.cli.main import app
from medtta.errors import InputError
from medtta.evaluation import folders
from medtta.evaluation.tables import read_table

AFFINE = np.diag([0.5, 0.5, 3, 1])


def labels(shift=0):
    """Two boxes of 4 × 4 × 2 voxels, side by side. `shift` moves the first along x."""
    array = np.zeros((12, 10, 4), np.uint8)
    array[2 + shift : 6 + shift, :4, 1:3] = 1
    array[2:6, 4:8, 1:3] = 2
    return array


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(array).save(path)
    else:
        nibabel.save(nibabel.Nifti1Image(array, affine), path)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*options, status=0):
        arguments = ["evaluate", "pred", "gt", "--out", "scores.csv", *options]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status
        return read_table("scores.csv").set_index(["case", "class"]), result.output

    return call


@pytest.fixture
def one_pair(tmp_path):
    save(tmp_path / "pred/a.nii.gz", labels(shift=1))
    save(tmp_path / "gt/a.nii.gz", labels())


def test_scores_are_in_millimetres_and_the_output_names_its_rules(evaluate, one_pair):
    scores, output = evaluate()
    assert scores["dice"].to_dict() == {("a", "class1"): 0.75, ("a", "class2"): 1}
    assert scores["hd95_mm"].tolist() == [0.5, 0]
    assert "87.5" in output and "directed 95th percentiles" in output and "Empty masks" in output
    assert max(map(len, output.splitlines())) < 110


def test_spacing_can_be_declared_unreal(evaluate, one_pair):
    scores, output = evaluate("--voxels", "--tolerance", "0")
    assert scores["hd95_voxels"].tolist() == [1, 0]
    assert scores["surface_dice"].tolist() == [0.75, 1]
    assert "hd95_mm" not in scores and "(voxels)" in output and "of 0 voxels" in output


def test_classes_take_names_and_regions_join_them(evaluate, one_pair, tmp_path):
    options = ["--class", "1=white", "--class", "2=grey", "--region", "cord=1,2", "--out", "t.md"]
    scores, _ = evaluate(*options)
    assert scores.loc["a", "dice"].to_dict() == {"white": 0.75, "grey": 1, "cord": 0.875}
    assert "|cord|87.5|" in (tmp_path / "t.md").read_text().replace(" ", "")


def test_files_pair_as_people_name_them_and_the_rest_are_listed(evaluate, tmp_path, caplog):
    names = {"A1_0000.nii.gz": "a1_seg.nii", "b.nii": "b_mask.nii.gz", "007.nii": "007_gt.nii"}
    for predicted, label in (names | {"stray.nii": "lonely.nii"}).items():
        save(tmp_path / "pred" / predicted, labels())
        save(tmp_path / "gt" / label, labels().astype(np.float32) * np.float32(0.99999))
    scores, _ = evaluate()
    assert len(scores) == 6 and (scores["dice"] == 1).all() and "007" in scores.index
    assert "no label pairs with them: stray" in caplog.text
    assert "no prediction pairs with them: lonely" in caplog.text


def test_pictures_of_0_and_255_are_measured_in_voxels(evaluate, tmp_path):
    save(tmp_path / "pred/a.png", (labels(shift=1)[..., 1] == 1).astype(np.uint8))
    save(tmp_path / "gt/a.png", (labels()[..., 1] == 1).astype(np.uint8) * 255)
    scores, _ = evaluate()
    assert scores[["dice", "hd95_voxels"]].to_numpy().tolist() == [[0.75, 1]]


def test_every_case_is_scored_for_every_class(evaluate, tmp_path):
    pairs = {"absent": (0, 0), "missed": (0, 1), "present": (1, 1), "spurious": (1, 0)}
    for name, (predicted, true) in pairs.items():
        save(tmp_path / f"pred/{name}.nii", labels() * predicted)
        save(tmp_path / f"gt/{name}.nii", labels() * true)
    scores = evaluate()[0].xs("class2", level="class")
    assert scores["detection"].to_dict() == {name: name for name in pairs}
    assert scores["dice"].tolist() == [1, 0, 1, 0]


def test_another_axis_order_is_the_same_mask(evaluate, one_pair, tmp_path):
    image = nibabel.Nifti1Image(labels(), AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(image, tmp_path / "pred/a.nii.gz")
    assert evaluate()[0]["dice"].tolist() == [1, 1]


def test_another_grid_is_resampled_only_on_request(evaluate, one_pair, tmp_path, caplog):
    finer = np.diag([0.25, 0.5, 3, 1])
    finer[0, 3] = -0.125
    save(tmp_path / "pred/fine.nii", labels().repeat(2, axis=0), finer)
    save(tmp_path / "gt/fine.nii", labels())
    assert "fine" not in evaluate(status=1)[0].index
    assert "add --resample" in caplog.text
    assert evaluate("--resample")[0].loc["fine", "dice"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("folder", "prediction", "label"),
    [
        ("dicom_seg_liver", "ref/liver_seg.nrrd", "seg/liver.dcm"),
        ("dicom_seg_liver", "seg/liver.dcm", "ref/liver_seg.nrrd"),
        ("dicom_seg_liver", "seg/partial_overlaps.dcm", "seg/partial_overlaps.dcm"),
        ("dicom_rtstruct_sts008", "ref/MR_T1_mask.nii.gz", "rtstruct/RS.dcm"),
        ("nrrd_slicer", "Segmentation.seg.nrrd", "Segmentation.seg.nrrd"),
    ],
)
def test_real_segmentations_match_their_conversions(shared_data, folder, prediction, label):
    folder = shared_data / "formats" / folder
    scores = folders.evaluate(folder / prediction, folder / label).scores
    assert set(scores["detection"]) == {"present"} and set(scores["dice"]) == {1}


@pytest.mark.parametrize("folder", ["", "masks/auto/north/"])
def test_a_mask_is_not_scored_against_a_label_that_its_model_learnt(tmp_path, folder, caplog):
    learnt = {"a": "yes", "a_2": "", "b": "unknown"}
    for case in learnt:
        save(tmp_path / f"out/{folder}{case}.nii", labels())
        save(tmp_path / f"gt/{case}.nii", labels())
    rows = [f"{folder}{case}.nii,{answer}" for case, answer in learnt.items()]
    for header, failed in (("mask,label_learnt", ["a"]), ("file,remark", [])):
        (tmp_path / "out/cases.csv").write_text("\n".join([header, *rows]))
        assert folders.evaluate(tmp_path / "out" / folder, tmp_path / "gt").failed == failed
    assert "fine-tuned on this scan's label" in caplog.text


def test_a_bad_file_fails_alone(evaluate, one_pair, tmp_path, caplog):
    save(tmp_path / "pred/scan.nii", np.arange(480, dtype=np.int16).reshape(12, 10, 4))
    save(tmp_path / "pred/cut.nii", labels())
    (tmp_path / "pred/cut.nii").write_bytes((tmp_path / "pred/cut.nii").read_bytes()[:400])
    for name in ("scan", "cut"):
        save(tmp_path / f"gt/{name}.nii", labels())
    assert evaluate(status=1)[0].index.unique("case").tolist() == ["a"]
    assert "like a scan and not a mask" in caplog.text and "cut.nii" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--class", "gland"], "VALUE=NAME"),
        (["--class", "1=a", "--class", "2=a"], "each name once"),
        (["--region", "cord"], "NAME=LABELS"),
        (["--region", "cord=1,7"], r"the classes are \[1, 2\]"),
        (["--region", "class1=1,2"], "name of a class"),
        (["--tolerance", "nan"], "0 or more"),
        (["--out", "t.xlsx"], "unknown kind of table"),
    ],
)
def test_bad_options_are_explained(evaluate, one_pair, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(*options)


def test_nothing_paired_is_unusable_input(evaluate, tmp_path):
    save(tmp_path / "pred/a.nii", labels())
    save(tmp_path / "gt/b.nii", labels())
    with pytest.raises(InputError, match="no mask here pairs"):
        evaluate()


def test_torch_is_never_imported_and_no_file_depends_on_the_locale(one_pair, tmp_path):
    command = [sys.executable, "-X", "importtime", "-X", "warn_default_encoding", "-m", "medtta"]
    command += ["evaluate", "pred", "gt", "--out", "t.csv", "--out", "t.md", "--out", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "nibabel" in imported and "torch" not in imported
    assert not [
        line for line in done.stderr.splitlines() if "medtta/" in line and "Encoding" in line
    ]

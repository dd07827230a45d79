"""The search for patients' names in a folder that is to be shared."""

import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
import safetensors.torch
import torch

from medtta.commissioning.patient_names import PatientNames
from medtta.data.cohorts.case import Case
from medtta.errors import InputError

NAMES = ["Smith_John_19500102", "Müller_Eva", "Okafor", "White", "case7", "00481516", "Иванов"]
NAMES += ["sub-07_T2w"]
CODE = '''"""U-Net, after Smith et al. 2015. A 1x1 image net, trained on BraTS."""
from PIL import Image
from torch.optim import Adam
KEYS, EXAMPLE = ["image", "image_1", "T2", "liver", "1", "Adam"], "spleen_10.nii.gz"
FILES = ["*.nii.gz", "image.nii.gz", "mask.nii.gz", "t1.nii.gz", "t2.nii.gz", "1.png"]
case7, std = 256, 0.19500102  # case 7: a white background
size = x.max().long()
'''


def names_of(names):
    return PatientNames(Case("north", name, name, (Path(f"{name}.nii.gz"),)) for name in names)


@pytest.mark.parametrize(
    "content",
    [
        b"# left out: smith-john, who moved",
        b"'John Smith'",
        b"SmithJohn",
        b"BORN = 19500102",
        b"ids = {'00481516': 1}",
        b"ask OKAFOR",
        b"['White']",
        b"['Smith']",
        b"['sub-07']",
        b"images/case7_0000.nii.gz",
        b"Muller_Eva",
        json.dumps(["a\nMüller_Eva"]).encode(),
        "Müller_Eva".encode("cp1252"),
        "Smith_John".encode("utf-16"),
        "Smith_John".encode("utf-32"),
        "# coding: cp1251\nx = 'Иванов'".encode("cp1251"),
        b"TRAINING = ['south/Doe_Jane.nii.gz']",
        b"['pat_01.nrrd', 'pat_02.nrrd', 'pat_03.nrrd']",
    ],
)
def test_a_name_is_found_however_it_is_spelt(tmp_path, content):
    (tmp_path / "split.py").write_bytes(content)
    with pytest.raises(InputError, match=r"^split\.py: names a patient"):
        names_of(NAMES).check(tmp_path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("okafor.py", Path.touch),
        ("a.pt", lambda file: torch.save({"cases": ["Okafor"]}, file)),
        ("b.pt", lambda file: torch.save(np.array(["Okafor", "Someone else"]), file)),
        ("a.safetensors", lambda file: safetensors.torch.save_file({}, file, {"by": "Okafor"})),
    ],
)
def test_file_names_and_checkpoints_are_searched(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(InputError, match=name):
        names_of(NAMES).check(tmp_path)


def test_a_folder_names_its_patient_and_a_shared_file_name_does_not(tmp_path):
    files = [Path("Okafor/mprage.nii"), Path("Lindqvist/mprage.nii")]
    names = PatientNames(Case("north", str(n), str(n), (file,)) for n, file in enumerate(files))
    (tmp_path / "dataset.json").write_text('{"0": "mprage"}')
    names.check(tmp_path)
    (tmp_path / "split.py").write_text("# without Lindqvist")
    with pytest.raises(InputError, match=r"split\.py"):
        names.check(tmp_path)


def test_the_patient_in_a_dicom_header_counts(tmp_path):
    header = pydicom.Dataset()
    header.update({"SOPClassUID": "1.2", "SOPInstanceUID": "1.3", "PatientName": "Okafor^Ada"})
    header.save_as(file := tmp_path / "1.dcm", implicit_vr=True, enforce_file_format=True)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/notes.py").write_text("# Ada Okafor has an implant")
    with pytest.raises(InputError, match=r"notes\.py"):
        PatientNames([Case("north", "1", "1", (file,))]).check(tmp_path / "model")


@pytest.mark.parametrize(
    "names",
    [
        NAMES,
        ["1", "256", "a", "image", "Image", "net", "image_1", "T2", "liver", "north", "Adam_Smith"],
        ["BraTS_001", "BraTS_002", "Max_Long"],
    ],
)
def test_words_that_are_there_by_chance_name_nobody(tmp_path, names):
    (tmp_path / "net.py").write_text(CODE)
    weights = {"weight": torch.frombuffer(bytearray(b" Okafor "), dtype=torch.float32)}
    torch.save(weights, tmp_path / "model.pt")
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    names_of(names).check(tmp_path)

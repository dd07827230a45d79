from unittest.mock import patch

import numpy as np
import pytest
import torch
from dicom_heaps import saved, slices_of, uid, voxels
from numpy.testing import assert_allclose, assert_array_equal
from scan_files import nifti

import medtta
from medtta import InputError
from medtta.config.loading import load_config
from medtta.config.sites import SiteSpec
from medtta.data.cohorts.sites import find_cases
from medtta.data.io.volume import why_uncovered
from medtta.service.batch import find_scans

T2, ADC = voxels(4, 1), voxels(4, 2)


def series(folder, description, array, heights=None, study="1.2.3", **header):
    header |= {"SeriesInstanceUID": uid.generate_uid(), "StudyInstanceUID": study}
    saved(folder, slices_of(array, heights, SeriesDescription=description, **header))


def cases_in(path, *wanted):
    return {case.name: case for case in find_cases("site", SiteSpec(path=path, series=wanted))}


def channels(case):
    return case.read_scan().array.transpose(0, 3, 2, 1)


@pytest.fixture
def export(tmp_path):
    """One patient has both series, one lacks the ADC, and one has two T2s."""
    series(tmp_path / "p1" / "z", "t2_tse_tra", T2, SeriesNumber=9)
    series(tmp_path / "p1" / "a", "ep2d ADC", ADC)
    series(tmp_path / "p1" / "b", "t2 localizer", ADC)
    series(tmp_path / "p2", "t2_tse_tra", T2, study="1.2")
    for number, name in enumerate(("t2_tse_tra", "t2_tse_sag", "ADC"), 4):
        series(
            tmp_path / "p3", name, (T2, T2[::-1], ADC)[number - 4], None, "1.3", SeriesNumber=number
        )
    return tmp_path


def test_channels_come_in_the_order_asked_for_or_their_case_fails(export):
    cases = cases_in(export, "t2", "adc")
    assert list(cases) == ["p1", "p2", "p3"]
    assert_array_equal(channels(cases["p1"]), [T2, ADC])
    with pytest.raises(InputError, match="no series for the channel `adc`"):
        cases["p2"].read_scan()
    with pytest.raises(
        InputError, match=r"series (4, 5|5, 4) of the study all fit the channel `t2`"
    ):
        cases["p3"].read_scan()
    assert_array_equal(channels(cases_in(export, "adc", "T2 TSE tra")["p3"]), [ADC, T2])
    with pytest.raises(InputError, match="one series fits several"):
        cases_in(export, "tse", "tra")["p2"].read_scan()


def test_a_manifests_rows_and_segments_arguments_take_channels_too(export):
    (export / "cohort.csv").write_text("image\np1\np2\n")
    cases = cases_in(export / "cohort.csv", "t2", "adc")
    assert_array_equal(channels(cases["p1"]), [T2, ADC])
    assert "`adc`" in cases["p2"].problem
    other = nifti(export / "other.nii")
    folders = [export / "p1" / "a", export / "p1" / "z"]
    for paths in ([export / "p1"], folders, sorted((export / "p1").glob("*/*"))):
        case, plain = find_scans([*paths, other], lambda file: False, ["t2", "adc"])
        assert_array_equal(channels(case), [T2, ADC])
        assert plain.images == (other,)


def test_bids_suffixes_and_listed_folders_never_give_a_scan_too_few_channels(tmp_path):
    for name in ("sub-1_T1w", "sub-1_T2w", "sub-2_T1w"):
        nifti(tmp_path / name[:5] / "anat" / f"{name}.nii")
    (tmp_path / "participants.tsv").write_text("participant_id\nsub-1\nsub-2\n")
    listed = SiteSpec(images=[tmp_path / f"*/anat/*_{end}.nii" for end in ("T2w", "T1w")])
    for spec in (SiteSpec(path=tmp_path, series=["t2w", "t1w"]), listed):
        whole, lacking = find_cases("site", spec)
        assert [file.name for file in whole.images] == ["sub-1_T2w.nii", "sub-1_T1w.nii"]
        with pytest.raises(InputError, match=r"one file for each|lacks a channel"):
            lacking.read_scan()


def test_a_coarser_series_is_interpolated_onto_the_first(tmp_path):
    z, y, x = np.indices((2, 4, 5))
    series(tmp_path, "t2", T2)
    series(tmp_path, "adc", np.int16(2 * x + 20 * y + 400 * z), (0, 4), PixelSpacing=[2, 2])
    (case,) = cases_in(tmp_path, "t2", "adc").values()
    z, y, x = np.indices((2, 6, 8))
    assert_allclose(channels(case)[1, :2], x + 10 * y + 300 * z, atol=1e-3)
    grid, marks = case.read_scan().grid, np.zeros((8, 6, 4), bool)
    marks[..., 1] = True
    assert not why_uncovered(marks, grid)
    marks[..., 3] = True
    assert "50% of its mask" in why_uncovered(marks, grid)


@pytest.mark.parametrize(
    ("heights", "space", "cause"),
    [((1, 4, 7, 10), "1.9", "another DICOM frame"), ((9, 12, 15, 18), "1.2.3.4", "only 25%")],
)
def test_series_that_may_not_show_the_same_place_are_refused(tmp_path, heights, space, cause):
    series(tmp_path, "t2", T2)
    series(tmp_path, "adc", ADC, heights, FrameOfReferenceUID=space)
    with pytest.raises(InputError, match=cause):
        find_cases("site", SiteSpec(path=tmp_path, series=["t2", "adc"]))[0].read_scan()


@pytest.mark.parametrize(("name", "patients"), [("Anonymous^", "aac"), ("Anon^17", "aaa")])
def test_studies_of_nobody_are_not_one_patient(tmp_path, name, patients):
    for folder, study in {"a": "1.2", "b": "1.2", "c": "1.3"}.items():
        series(tmp_path / folder, "t2", T2[:2], study=study, PatientID="ANON", PatientName=name)
    assert [case.patient for case in cases_in(tmp_path).values()] == list(patients)


def test_scans_whose_names_clash_each_get_a_longer_one(tmp_path):
    names = ("a/t1.nii", "b/T1.nii", "c/t2.nii", "c/t2.nii.gz", "c/a_t1.nii")
    first, second, *_ = (nifti(tmp_path / name) for name in names)
    cases = find_scans([first, second, tmp_path / "c"], lambda file: False)
    assert [case.name for case in cases] == ["a_t1-2", "b_T1", "a_t1", "t2_nii", "t2_nii_gz"]


def test_a_commissioned_folder_remembers_its_sites_channels(export, tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("models"), torch.nn.Conv2d(2, 1, 1)
    network.weight.data[:], network.bias.data[:] = 8, -4
    torch.save(network.state_dict(), folder / "weights.pt")
    arguments = {"in_channels": 2, "out_channels": 1, "kernel_size": 1}
    config = {
        "model": {"path": folder / "weights.pt", "class": "torch.nn.Conv2d", "args": arguments},
        "preprocess": {"orientation": "LPS", "layout": "zyx", "intensity": "zscore"},
        "sites": {"north": {"path": export / "p1", "series": ["t2", "adc"]}},
    }
    with patch("medtta.adapter.base.Adapter.unsuitable", return_value=""):  # the scans are noise
        result = medtta.commission(config, out=folder / "out")["north"]
    assert load_config(result.config).serve.series == ["t2", "adc"]

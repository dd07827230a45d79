import logging
import shutil
import warnings

import numpy as np
import pytest
from dicom_files import IDENTIFIERS, dataset, pydicom, save, square, write_rtstruct, write_series
from numpy.testing import assert_allclose, assert_array_equal
from scan_files import noise, picture

from medtta import InputError
from medtta.config.sites import SiteSpec
from medtta.data.cohorts.sites import survey
from medtta.data.io.dicom.seg import write_seg
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.reading import dicom_series, read_scan

highdicom = pytest.importorskip("highdicom")


def cases_in(folder, **keys):
    return {case.name: case for case in survey("site", SiteSpec(path=folder, **keys)).cases}


def test_slices_go_by_position_and_each_has_its_own_rescale(tmp_path):
    stored = write_series(tmp_path, each=lambda n: {"RescaleSlope": n + 1, "RescaleIntercept": -9})
    scan = read_scan(tmp_path)
    assert_array_equal(scan.array[0].T, stored * np.array([1, 2, 3])[:, None, None] - 9)
    assert_allclose(scan.grid.affine[:3], [[-1, 0, 0, -10], [0, -0.5, 0, -20], [0, 0, 2, 0]])


def test_monochrome1_is_inverted(tmp_path):
    stored = write_series(tmp_path, PhotometricInterpretation="MONOCHROME1")
    assert_array_equal(read_scan(tmp_path).array[0].T, 4095 - stored)


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        ({"heights": [*range(30), 31]}, r"incomplete: slices are missing.* \(gaps of 1, 2 mm\)"),
        ({"heights": (0, 0, 2, 2)}, "same position.*echoes or time points"),
        ({"each": lambda n: {"EchoNumbers": n % 2}}, "echoes"),
        ({"each": lambda n: {"ImagePositionPatient": [n % 2, 0, n]}}, "sideways"),
        ({"each": lambda n: {"PixelSpacing": [1 + n, 1]}}, "differ in size or pixel spacing"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        ({"heights": [0], "NumberOfFrames": 2, "Rows": 3}, "frames have no positions"),
        ({"heights": [0], "Rows": 65535, "Columns": 65535}, "limit of"),
    ],
)
def test_a_series_that_is_no_even_volume_is_refused(tmp_path, series, cause):
    write_series(tmp_path, **series)
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path)


def test_rounded_positions_are_accepted(tmp_path):
    write_series(tmp_path, np.round(np.arange(9) * 0.625, 1).tolist())
    assert read_scan(tmp_path).grid.spacing == pytest.approx((1, 0.5, 0.625))


@pytest.mark.parametrize("kept", [140, 400, -10])
def test_a_truncated_last_slice_fails_its_series_alone(tmp_path, kept):
    write_series(tmp_path / "a")
    write_series(tmp_path / "b")
    last = tmp_path / "a" / "IM1"
    last.write_bytes(last.read_bytes()[:kept])
    cases = cases_in(tmp_path)
    assert cases["b"].read_scan().grid.shape == (8, 6, 3)
    with pytest.raises(InputError, match=r"IM1: .*truncated"):
        cases["a"].read_scan()


def test_an_export_with_nested_folders_and_stray_files(tmp_path):
    write_series(tmp_path / "p1" / "study", SeriesNumber=3, SeriesDescription="T2 TSE ax")
    write_series(tmp_path / "p1" / "study", prefix="X", SeriesNumber=4, SeriesDescription="ADC")
    write_series(tmp_path / "p2", SeriesDescription="t2_tse", PatientID="other")
    write_series(tmp_path / "p3", SeriesDescription="ADC", PatientID="third")
    save(tmp_path / "p2" / "report", pydicom.uid.BasicTextSRStorage, Modality="SR")
    (tmp_path / "p2" / "README").write_text("Exported by a viewer")
    (tmp_path / "p2" / "._IM1.dcm").write_bytes(b"resource fork")
    picture(tmp_path / "p2" / "thumbnail.jpg")
    cases = cases_in(tmp_path)
    assert {name: case.patient for name, case in cases.items()} == {
        "p1_study_series3": "p1_study_series3",
        "p1_study_series4": "p1_study_series3",
        "p2": "p2",
        "p3": "p3",
    }
    assert all(case.read_scan().grid.shape == (8, 6, 3) for case in cases.values())
    assert list(cases_in(tmp_path, series=4)) == ["p1_study_series4"]
    chosen = survey("site", SiteSpec(path=tmp_path, series="t2"))
    assert [case.name for case in chosen.cases] == ["p1_study_series3", "p2"]
    assert "p3 (series 1, MR, 3 files)" in chosen.problems[-1]
    with pytest.raises(InputError, match=r"holds 2 images.*series 3.*series 4"):
        read_scan(tmp_path / "p1")


def test_a_manifest_never_takes_another_series_for_the_chosen_one(tmp_path):
    write_series(tmp_path / "p1", SeriesDescription="T2")
    write_series(tmp_path / "p1", (0, 2), prefix="X", SeriesDescription="ADC")
    write_series(tmp_path / "p2", SeriesDescription="T2")
    (tmp_path / "cohort.csv").write_text("image\np1\np2\n")
    cases = cases_in(tmp_path / "cohort.csv", series="adc")
    assert {name: len(case.image_files) for name, case in cases.items()} == {"p1": 2}


def test_a_series_may_span_folders_but_copies_stay_apart(tmp_path):
    write_series(tmp_path / "split" / "p" / "1", (0, 2), SeriesInstanceUID="1.5")
    write_series(tmp_path / "split" / "p" / "2", (4, 6), SeriesInstanceUID="1.5")
    assert cases_in(tmp_path / "split")["p"].read_scan().grid.shape == (8, 6, 4)
    write_series(tmp_path / "copies" / "a")
    shutil.copytree(tmp_path / "copies" / "a", tmp_path / "copies" / "b")
    assert list(cases_in(tmp_path / "copies")) == ["a", "b"]


def test_contours_pair_by_frame_of_reference_and_keep_their_holes(tmp_path):
    write_series(tmp_path / "p1")
    write_series(tmp_path / "p2", FrameOfReferenceUID="1.9")
    structures = {"Body": [square(0, 5, 0)], "GTV": [square(1, 3, 2), square(2, 2, 2)]}
    path = write_rtstruct(tmp_path / "RS.dcm", structures)
    cases = cases_in(tmp_path)
    assert (cases["p1"].label, cases["p2"].label) == (path, None)
    expected = np.zeros((8, 6, 3))
    expected[1:4, 1:4, 1] = [[1, 1, 1], [1, 0, 1], [1, 1, 1]]
    grid = cases["p1"].read_scan().grid
    assert_array_equal(cases["p1"].read_label(grid, {1: "gtv"}).array, expected)
    assert_array_equal(read_mask(path, grid, label_map={"GTV": 2}).array, 2 * expected)
    with pytest.raises(InputError, match="Body, GTV"):
        read_mask(path, grid, classes={1: "tumour"})
    with pytest.raises(InputError, match="frame of reference"):
        read_mask(path, cases["p2"].read_scan().grid)


@pytest.mark.parametrize(("height", "cause"), [(1, "not lie on the slices"), (40, "outside")])
def test_contours_of_another_series_are_refused(tmp_path, height, cause):
    write_series(tmp_path / "scan")
    path = write_rtstruct(tmp_path / "RS.dcm", {"GTV": [square(1, 3, height)]})
    with pytest.raises(InputError, match=cause):
        read_mask(path, read_scan(tmp_path / "scan").grid)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_seg_reads_back_through_highdicom(tmp_path, overlap):
    write_series(tmp_path / "scan", (0, 2, 4, 6, 8))
    grid = read_scan(tmp_path / "scan").grid
    labels = noise(8, 6, 5) % 3 * np.uint8([0, 2, 0, 2, 0])
    structures = {2: labels >= 2 if overlap else labels == 2, 4: labels == 4}
    mask = Mask.of_structures(structures.items(), grid) if overlap else Mask(labels, grid)
    classes = {2: "liver", 4: "tumour"}
    write_seg(mask, dicom_series(tmp_path / "scan"), tmp_path / "seg.dcm", classes, "medtta auto")
    sources = [pydicom.dcmread(tmp_path / "scan" / f"IM{5 - n}") for n in range(5)]
    seg = highdicom.seg.segread(tmp_path / "seg.dcm")
    pixels = seg.get_pixels_by_source_instance(
        [source.SOPInstanceUID for source in sources], assert_missing_frames_are_empty=True
    )
    assert_array_equal(pixels.T, list(structures.values()))
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == sources[0].SeriesInstanceUID
    case = cases_in(tmp_path)["scan"]
    assert_array_equal(case.read_label(grid, classes).array, pixels.T)


def test_an_empty_mask_and_a_radiograph_make_segs_too(tmp_path):
    flat = {"ImagePositionPatient": None, "ImageOrientationPatient": None, "PixelSpacing": None}
    write_series(tmp_path / "flat", [0], FrameOfReferenceUID=None, **flat)
    write_series(tmp_path / "stack")
    for name, labels in {"flat": noise(8, 6, 1) % 2, "stack": np.zeros((8, 6, 3), int)}.items():
        grid = read_scan(tmp_path / name).grid
        write_seg(
            Mask(labels, grid),
            dicom_series(tmp_path / name),
            tmp_path / "seg.dcm",
            {1: "lung"},
            "medtta",
        )
        assert_array_equal(read_mask(tmp_path / "seg.dcm", grid).array, labels)


def test_enhanced_frames_have_their_own_positions_and_rescale(tmp_path):
    stored = noise(3, 6, 8).astype(np.uint16)
    groups = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, height])],
            PixelValueTransformationSequence=[dataset(RescaleSlope=height, RescaleIntercept=0)],
        )
        for height in (3, 1, 2)
    ]
    frames = {"NumberOfFrames": 3, "PerFrameFunctionalGroupsSequence": groups}
    write_series(tmp_path, [0], PixelData=stored.tobytes(), **frames)
    assert_array_equal(read_scan(tmp_path).array[0].T, [stored[1], 2 * stored[2], 3 * stored[0]])


def test_no_identifier_reaches_a_name_a_mask_a_log_or_an_error(tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    write_series(tmp_path / "in" / "good", SeriesDescription="Secretname's scan")
    write_series(tmp_path / "in" / "gaps", (0, 1, 5), SeriesDescription="Secretname's scan")
    capfd.readouterr()
    caplog.clear()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        cases = cases_in(tmp_path / "in")
        scan = cases["good"].read_scan()
        mask = Mask(noise(8, 6, 3) % 2, scan.grid)
        mask.save(tmp_path / "mask.nii")
        write_seg(
            mask,
            dicom_series(cases["good"].images[0]),
            tmp_path / "seg.dcm",
            {1: "gland"},
            "medtta",
        )
        with pytest.raises(InputError) as uneven:
            cases["gaps"].read_scan()
        with pytest.raises(InputError) as unmatched:
            cases_in(tmp_path / "in", series="T2")
    shown = [cases, scan, mask, uneven.value, unmatched.value, caplog.text, *capfd.readouterr()]
    shown += [(tmp_path / "mask.nii").read_bytes(), *(warning.message for warning in warned)]
    assert "secret" not in repr(shown).lower()
    assert pydicom.dcmread(tmp_path / "seg.dcm").PatientID == IDENTIFIERS["PatientID"]


def test_a_seg_repeats_an_anonymised_series_identifiers_in_any_alphabet(tmp_path):
    header = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^X", "PatientSex": "?"}
    write_series(tmp_path / "scan", FrameOfReferenceUID=None, SliceThickness=None, **header)
    mask = Mask(noise(8, 6, 3) % 2, read_scan(tmp_path / "scan").grid)
    write_seg(mask, dicom_series(tmp_path / "scan"), tmp_path / "seg.dcm", {1: "肝臓"}, "medtta")
    assert pydicom.dcmread(tmp_path / "seg.dcm").PatientName == "Müller^X"
    back = read_mask(tmp_path / "seg.dcm", mask.grid)
    assert back.names == {1: "肝臓"}
    assert_array_equal(back.array, mask.array)


def test_contours_are_found_in_their_series_own_folder(tmp_path):
    write_series(tmp_path)
    path = write_rtstruct(tmp_path / "RS", {"GTV": [square(1, 3, 2)]})
    (case,) = cases_in(tmp_path, labels=tmp_path).values()
    assert case.label == path
    assert read_mask(tmp_path, read_scan(tmp_path).grid).array.sum() == 9

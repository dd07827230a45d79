"""Files from scanners and viewers, against conversions by other tools."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from scan_files import in_ras

from medtta import InputError
from medtta.config.sites import SiteSpec
from medtta.data.cohorts.cord import prepare_cord
from medtta.data.cohorts.sites import find_cases, sites_in
from medtta.data.io.dicom.seg import write_seg
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.reading import dicom_series, read_scan

VENDORS = ["ge_mr", "philips_mr", "siemens_mr", "philips_enhanced", "jpeg", "jpeg2000"]


@pytest.fixture
def formats(shared_data):
    return shared_data / "formats"


def assert_equals_file(array, grid, reference):
    image = nib.load(reference)
    expected, expected_affine = in_ras(image.get_fdata().reshape(image.shape[:3]), image.affine)
    voxels, affine = in_ras(array, grid.affine)
    assert_allclose(voxels, expected, rtol=1e-6)
    assert_allclose(affine, expected_affine, atol=1e-3)


def itk_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)).T


@pytest.mark.parametrize("vendor", VENDORS)
def test_dicom_equals_its_conversion_and_takes_a_seg(formats, vendor, tmp_path):
    folder = formats / f"dicom_{vendor}"
    scan = read_scan(folder / "dicom")
    assert_equals_file(scan.array[0], scan.grid, folder / "ref/001_ground_truth.nii.gz")
    mask = Mask(np.uint8(scan.array[0] > scan.array.mean()), scan.grid)
    write_seg(mask, dicom_series(folder / "dicom"), tmp_path / "seg.dcm", {1: "head"}, "medtta")
    assert_array_equal(read_mask(tmp_path / "seg.dcm", scan.grid).array, mask.array)


def test_two_orientations_in_one_series_are_refused(formats):
    with pytest.raises(InputError, match="2 orientations"):
        read_scan(formats / "dicom_mixed_orientation/dicom")


def test_each_pixel_of_a_tilted_uneven_ct_keeps_its_place_in_the_patient(formats):
    folder = formats / "dicom_ct_gantry_tilt/dicom"
    scan = read_scan(folder)
    axes = scan.grid.affine[:3, :3] / scan.grid.steps
    assert_allclose(axes.T @ axes, np.eye(3), atol=1e-5)
    for image in map(sitk.ReadImage, folder.iterdir()):
        corner = np.multiply([*image.GetOrigin(), 1], [-1, -1, 1, 1])
        x, y, z = np.linalg.solve(scan.grid.affine, corner)[:3].round().astype(int)
        stored = sitk.GetArrayFromImage(image)[0].T
        assert_array_equal(scan.array[0, x : x + 512, y : y + 512, z], stored)


def test_a_monochrome1_radiograph_equals_itks_inversion(formats):
    path = formats / "dicom_xray_monochrome1/dicom/RG3_J2KI.dcm"
    scan = read_scan(path)
    assert scan.pictures
    assert scan.grid.spacing is None
    assert_allclose(scan.array[0], itk_voxels(path), atol=1)


def test_segs_equal_their_references_with_overlaps(formats):
    folder = formats / "dicom_seg_liver"
    grid = read_scan(folder / "dicom").grid
    liver = read_mask(folder / "seg/liver.dcm", grid)
    assert_array_equal(liver.array, itk_voxels(folder / "ref/liver_seg.nrrd"))
    overlaps = read_mask(folder / "seg/partial_overlaps.dcm", grid)
    for value, file in {1: 1, 2: 2, 3: 3, 4: 1, 5: 1}.items():
        expected = itk_voxels(folder / f"ref/partial_overlaps-{file}.nrrd") == value
        assert_array_equal(overlaps.select(value), expected)
    assert overlaps.array.sum(axis=0).max() > 1


def test_contours_without_slice_uids_equal_their_reference(formats):
    folder = formats / "dicom_rtstruct_sts008"
    (case,) = find_cases("site", SiteSpec(images=folder / "dicom", labels=folder / "rtstruct"))
    scan = case.read_scan()
    assert_equals_file(scan.array[0], scan.grid, folder / "ref/MR_T1_image.nii.gz")
    assert_equals_file(
        case.read_label(scan.grid).array, scan.grid, folder / "ref/MR_T1_mask.nii.gz"
    )


def test_eight_axis_orders_are_equal(formats):
    paths = list((formats / "nifti_orientations").glob("*.nii.gz"))
    assert len(paths) == 8
    for scan in map(read_scan, paths):
        assert_equals_file(scan.array[0], scan.grid, paths[0])


def test_nifti_equals_nibabels_scaled_values(formats):
    paths = [*formats.glob("nifti_nibabel/*.nii*"), *formats.glob("nifti_singleton_scaled/*.nii*")]
    assert len(paths) == 9
    for path in paths:
        image, scan = nib.load(path), read_scan(path)
        expected = image.get_fdata().reshape(*image.shape[:3], -1).astype(np.float32)
        assert_array_equal(np.moveaxis(scan.array, 0, -1), expected)
        assert_array_equal(scan.grid.affine, image.affine)


def test_metaimage_equals_simpleitks_reading(formats):
    paths = list(formats.glob("metaimage/*.mh?"))
    assert len(paths) == 5
    for path in paths:
        assert_array_equal(read_scan(path).array.squeeze(), itk_voxels(path))


def test_a_lung_mask_on_another_grid_is_resampled_only_on_request(formats):
    scan, label = (formats / f"metaimage/3DCT_lung_baseline_{end}.mha" for end in ("small", "mask"))
    grid = read_scan(scan).grid
    with pytest.raises(InputError, match=r"115×157×129.*57×78×64"):
        read_mask(label, grid)
    images = sitk.ReadImage(label), sitk.ReadImage(scan)
    expected = sitk.Resample(*images, interpolator=sitk.sitkNearestNeighbor)
    resampled = read_mask(label, grid, resample=True)
    assert_array_equal(resampled.array.T, sitk.GetArrayFromImage(expected))


def test_slicer_segments_have_names_and_may_overlap(formats):
    folder = formats / "nrrd_slicer"
    grid = read_scan(folder / "CTChest4.nrrd").grid
    plain = read_mask(folder / "Segmentation.seg.nrrd", grid)
    assert_array_equal(plain.array, itk_voxels(folder / "Segmentation.seg.nrrd"))
    assert (plain.names[1], len(plain.names)) == ("ribs", 7)
    layered = read_mask(folder / "SegmentationOverlapping.seg.nrrd", grid)
    layers = itk_voxels(folder / "SegmentationOverlapping.seg.nrrd")
    assert_array_equal(layered.select(1), layers[0] == 1)
    assert_array_equal(layered.select(8), layers[1] == 1)
    assert (layered.select(8) & layered.select(range(1, 8))).any()


def test_the_cord_data_is_read_as_published(formats):
    sites = sites_in(formats / "bids_cord")
    assert set(sites) == {"CEITEC", "Juntendo", "Milan", "NWU", "Philips", "UCL"}
    first, second = find_cases("Philips", sites["Philips"])
    assert (first.patient, second.patient, second.label) == ("sub-9604", "sub-9604", None)
    label = first.read_label(first.read_scan().grid, {1: "seg-manual", 2: "gmseg-manual"})
    assert label.select(1).any(axis=(0, 1)).sum() == 14
    assert (label.select(1) & label.select(2)).any()


def test_the_cord_study(formats, tmp_path):
    config = yaml.safe_load(prepare_cord(formats / "bids_cord", tmp_path).read_text())
    specs = {"source": config["source"]["train"], **config["sites"]}
    cases = {
        name: find_cases(name, SiteSpec.model_validate(spec, context={"folder": tmp_path}))
        for name, spec in specs.items()
    }
    counts = {name: len(site) for name, site in cases.items()}
    assert counts == {"source": 3, "juntendo": 1, "milan": 2, "nwu": 1, "philips": 1}
    assert {case.patient for case in cases["milan"]} == {"sub-9709"}
    scan = cases["philips"][0].read_scan()
    label = cases["philips"][0].read_label(scan.grid)
    assert (scan.grid.shape, label.values()) == ((106, 106, 14), [1, 2])
    original = formats / "bids_cord/derivatives/labels/sub-9604/anat"
    cord = read_mask(
        original / "sub-9604_run-1_T2starw_seg-manual.nii.gz", scan.grid, resample=True
    )
    assert_array_equal(label.array > 0, cord.array)
    with pytest.raises(InputError, match="already exists"):
        prepare_cord(formats / "bids_cord", tmp_path)

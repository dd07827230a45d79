"""A scan reaches an nnU-Net as the reader in its plans would give it."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from nnunet_folders import edit_json, write_results
from nnunet_masks import THIN_SLICES, assert_agree, our_mask, their_mask, voxels, write_scan
from PIL import Image
from scipy.spatial.transform import Rotation

from medtta.config.model import ModelSpec
from medtta.data.io.reading import read_scan
from medtta.data.io.volume import Activity
from medtta.errors import InputError
from medtta.models.loading import load_model

READERS = ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]
LAS = np.diag([-0.8, 0.9, 3, 1])


def planned(folder, **settings):
    return load_model(ModelSpec(path=folder, **settings)).preprocess


def assert_same_input(ours, scan):
    theirs, *_ = ours.configuration.preprocessor_class(verbose=False).run_case(
        [str(scan)], None, ours.plans, ours.configuration, ours.dataset
    )
    prepared = ours.prepare(read_scan(scan))
    np.testing.assert_allclose(
        prepared.slices.transpose(0, 1), theirs, atol=1e-3, err_msg=scan.name
    )


def turned(*degrees):
    return nibabel.affines.from_matvec(
        Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ LAS[:3, :3]
    )


def odd_headers():
    def image(sform=LAS, code=2, qform=None, pixdim=None):
        made = nibabel.Nifti1Image(voxels(), None)
        made.set_sform(sform, code)
        made.set_qform(sform if qform is None else qform, int(qform is not None))
        made.header.set_zooms(pixdim or made.header.get_zooms())
        return made

    yield "blank pixdim", image(pixdim=(1, 1, 1))
    yield "other pixdim", image(pixdim=(1.2, 1.6, 2))
    yield "sagittal", image(turned(90, 0, 90))
    for code in (1, 2):
        yield f"mirrored qform {code}", image(code=code, qform=np.diag([0.8, -0.9, 3, 1]))
        yield f"larger qform {code}", image(code=code, qform=np.diag([-1.2, 1.6, 2, 1]))
    for number, angles in enumerate(np.random.default_rng(0).uniform(30, 60, (6, 3))):
        yield f"oblique {number}", image(turned(*angles))


@pytest.mark.parametrize("reader", READERS)
def test_odd_nifti_headers_are_read_as_by_nnunet(tmp_path, reader):
    folder = write_results(tmp_path / "model", (1.5, 1.5, 1.5), reader=reader)
    ours = planned(folder, orientation=None if "Reorient" in reader else "native")
    for name, image in odd_headers():
        image.to_filename(scan := tmp_path / f"{name}.nii")
        assert_same_input(ours, scan)


@pytest.mark.parametrize(
    ("reader", "unit", "stored", "plans"),
    [
        ("SimpleITKIO", "micron", 1000, 1),
        ("SimpleITKIO", "meter", 0.001, 1),
        ("NibabelIO", "micron", 1, 1),
        ("NibabelIOWithReorient", "meter", 0.001, 0.001),
    ],
)
def test_units_count_only_where_nnunets_reader_heeds_them(tmp_path, reader, unit, stored, plans):
    image = nibabel.Nifti1Image(voxels(), LAS * [stored, stored, stored, 1])
    image.header.set_xyzt_units(unit)
    image.to_filename(scan := tmp_path / "scan.nii")
    folder = write_results(tmp_path / "model", [1.45 * plans] * 3, reader=reader)
    assert_same_input(planned(folder), scan)


def test_other_units_than_the_plans_are_converted_if_stated_and_else_refused(tmp_path):
    ours = planned(write_results(tmp_path / "model", reader="NibabelIO"))
    wanted = ours.prepare(read_scan(write_scan(tmp_path / "mm.nii", THIN_SLICES))).slices
    image = nibabel.load(write_scan(tmp_path / "bare.nii", np.divide(THIN_SLICES, 1000)))
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "metres.nii")
    torch.testing.assert_close(ours.prepare(read_scan(tmp_path / "metres.nii")).slices, wanted)
    with pytest.raises(InputError, match=r"almost nothing. Check the header's units"):
        ours.prepare(read_scan(tmp_path / "bare.nii"))


@pytest.mark.parametrize("reader", READERS[1::2])
def test_a_reorienting_reader_decides_whatever_the_config_says(tmp_path, reader):
    nibabel.Nifti1Image(voxels(), turned(90, 0, 90)).to_filename(scan := tmp_path / "scan.nii.gz")
    folder = write_results(tmp_path / "model", (1.5, 1.5, 1.5), reader=reader, transpose=(2, 0, 1))
    assert_agree(our_mask(scan, path=folder, orientation="LPS"), their_mask(scan, folder))


def test_flat_and_nrrd_files_are_read_as_by_itk(tmp_path):
    ours = planned(write_results(tmp_path / "model"), orientation="native")
    for name, array in {
        "a.nii": voxels()[..., 4],
        "b.mha": voxels()[..., 4],
        "c.nrrd": voxels(),
    }.items():
        image = sitk.GetImageFromArray(array.T)
        image.SetSpacing((0.5, 2.0, 1.5)[: array.ndim])
        sitk.WriteImage(image, tmp_path / name)
        assert_same_input(ours, tmp_path / name)


def test_pictures_keep_their_alpha_and_are_not_turned_by_their_tag(tmp_path):
    pixels = voxels()[..., 2:6].astype(np.uint8)
    grey, rgba = (
        write_results(tmp_path / str(n), (1.0, 1.0), reader="NaturalImage2DIO", channels=n)
        for n in (1, 4)
    )
    Image.fromarray(pixels).save(scan := tmp_path / "rgba.png")
    assert_agree(our_mask(scan, path=rgba), their_mask(scan, rgba))
    tifffile.imwrite(scan := tmp_path / "inverted.tif", pixels[..., 0], photometric="miniswhite")
    assert_same_input(ours := planned(grey), scan)
    for tag in range(1, 9):
        exif = Image.Exif()
        exif[274] = tag
        Image.fromarray(pixels[..., 0]).save(scan := tmp_path / f"{tag}.png", exif=exif)
        assert_same_input(ours, scan)
        volume = read_scan(scan)
        back = (prepared := ours.prepare(volume)).image(prepared.slices)
        inside = volume.array > 0
        assert np.corrcoef(back[inside], volume.array[inside])[0, 1] > 0.999


def test_a_picture_needs_a_pixel_size_if_the_training_scans_had_one(tmp_path):
    folder, picture = write_results(tmp_path / "model"), Image.fromarray(voxels()[..., 4])
    usual = {"original_median_spacing_after_transp": [999, 0.5, 0.5]}
    edit_json(folder / "plans.json", lambda plans: plans.update(usual))
    picture.save(scan := tmp_path / "scan.tif", dpi=(30, 40))
    assert_same_input(planned(folder), scan)
    picture.convert("L").save(scan := tmp_path / "scan.png")
    with pytest.raises(InputError, match="has no pixel size"):
        our_mask(scan, path=folder)


def test_a_tiff_stack_takes_its_spacing_from_the_file_beside_it(tmp_path):
    folder = write_results(tmp_path / "model", (2, 1.3, 1.3), reader="Tiff3DIO")
    tifffile.imwrite(scan := tmp_path / "cell_0000.tif", voxels().T)
    assert_same_input(planned(folder), scan)
    usual = {"original_median_spacing_after_transp": [2, 1, 1]}
    edit_json(folder / "plans.json", lambda plans: plans.update(usual))
    with pytest.raises(InputError, match=r"Give it in cell.json"):
        our_mask(scan, path=folder)
    (tmp_path / "cell.json").write_text(json.dumps({"spacing": [4, 1.1, 1]}))
    assert_agree(our_mask(scan, path=folder), their_mask(scan, folder))


def test_scans_that_are_stored_differently_need_the_training_orientation(tmp_path):
    folder = write_results(tmp_path / "model")
    lps, ras = write_scan(tmp_path / "lps.nii.gz"), tmp_path / "ras.nii.gz"
    nibabel.as_closest_canonical(nibabel.load(lps)).to_filename(ras)
    (ours := planned(folder)).prepare(read_scan(lps))
    with pytest.raises(InputError, match=r"as RAS and an earlier scan as LPS.*`orientation`"):
        ours.prepare(read_scan(ras))
    write_scan(folder / "fold_0/validation/case.nii.gz")
    with pytest.raises(InputError, match=r"stored as RAS.*trained on LPS.*`orientation: LPS`"):
        our_mask(ras, path=folder)
    turned = our_mask(ras, path=folder, orientation="lps")
    np.testing.assert_array_equal(turned.array[::-1, ::-1], our_mask(lps, path=folder).array)


def test_dicom_needs_the_training_orientation(tmp_path):
    folder = write_results(tmp_path / "model")
    nifti = read_scan(write_scan(tmp_path / "scan.nii"))
    dicom = replace(nifti, grid=replace(nifti.grid, nifti_geometry=None))
    with pytest.raises(InputError, match=r"is DICOM.*set `orientation`"):
        planned(folder).prepare(dicom)
    ours = planned(folder, orientation="LAS")
    torch.testing.assert_close(ours.prepare(dicom).slices, ours.prepare(nifti).slices)


@pytest.mark.parametrize(
    ("scheme", "mean", "factor", "scale"),
    [
        ("CT", 4, 0.01, 0.01),
        ("CT", 9000, 0.01, 1),
        ("ZScore", 4, None, 1),
        ("CT", 4, None, "cannot convert"),
        ("CT", 200, 0.01, "set `pet: suv`"),
    ],
)
def test_pet_comes_in_the_units_of_the_plans(tmp_path, scheme, mean, factor, scale):
    folder = write_results(tmp_path / "model", normalization_schemes=[f"{scheme}Normalization"])
    values = {"mean": mean, "std": mean, "percentile_00_5": 0, "percentile_99_5": 5 * mean}
    key = "foreground_intensity_properties_per_channel"
    edit_json(folder / "plans.json", lambda plans: plans[key].update({"0": values}))
    ours, volume = planned(folder), read_scan(write_scan(tmp_path / "scan.nii"))
    pet = replace(volume, activities=(Activity(0, "Bq/ml", factor),))
    if isinstance(scale, str):
        with pytest.raises(InputError, match=scale):
            ours.prepare(pet)
        stored = planned(folder, pet="stored").prepare(pet)
        torch.testing.assert_close(stored.slices, ours.prepare(volume).slices)
    else:
        wanted = ours.prepare(replace(volume, array=volume.array * np.float32(scale)))
        torch.testing.assert_close(ours.prepare(pet).slices, wanted.slices)


def test_an_unknown_reader_and_other_channels_are_refused(tmp_path):
    with pytest.raises(InputError, match="through OurIO"):
        planned(write_results(tmp_path / "own", reader="OurIO"))
    scan = write_scan(tmp_path / "scan.nii.gz")
    with pytest.raises(InputError, match=r"has 2 channel.*takes 1"):
        our_mask([scan, scan], path=write_results(tmp_path / "model"))

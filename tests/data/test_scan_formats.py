import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scan_files import AFFINE, nifti, noise, oblique_itk, picture, reoriented

from medtta import InputError
from medtta.data.io.files import files_of
from medtta.data.io.mask import Mask, write_image
from medtta.data.io.reading import read_scan
from medtta.data.io.volume import Grid


def save_mask_of(scan_path, folder):
    scan = read_scan(scan_path)
    labels = (scan.array[0] % 3).astype(np.int64)
    return Mask(labels, scan.grid).save(folder / f"mask{scan.mask_suffix}")[0]


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_a_mask_lies_on_its_scan_for_another_reader(tmp_path, suffix):
    scan = oblique_itk(noise(4, 5, 6))
    sitk.WriteImage(scan, tmp_path / f"scan{suffix}")
    mask = sitk.ReadImage(save_mask_of(tmp_path / f"scan{suffix}", tmp_path / "out"))
    assert_array_equal(sitk.GetArrayFromImage(mask), noise(4, 5, 6) % 3)
    assert mask.GetPixelID() == sitk.sitkUInt8
    for geometry in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert_allclose(getattr(mask, geometry)(), getattr(scan, geometry)(), atol=1e-5)


def test_a_nifti_mask_keeps_both_transforms_and_no_text(tmp_path):
    sheared = AFFINE.copy()
    sheared[0, 2] = 0.004
    image = nib.Nifti1Image(noise(6, 5, 4), sheared)
    image.set_qform(np.diag([-0.8, 1.1, 2.5, 1]), "scanner")
    image.set_sform(sheared, "aligned")
    for text in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[text] = b"Secretname"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Secretname"))
    image.to_filename(tmp_path / "scan.nii")
    path = save_mask_of(tmp_path / "scan.nii", tmp_path)
    mask = nib.load(path)
    assert_array_equal(mask.get_sform(), image.get_sform())
    assert_array_equal(mask.get_qform(), image.get_qform())
    assert (mask.header["qform_code"], mask.header["sform_code"]) == (1, 2)
    assert b"Secret" not in path.read_bytes()


def test_an_nrrd_mask_keeps_no_text(tmp_path):
    image = oblique_itk(noise(4, 5, 6))
    image.SetMetaData("PatientName", "Secretname")
    sitk.WriteImage(image, tmp_path / "scan.nrrd")
    assert b"Secret" in (tmp_path / "scan.nrrd").read_bytes()
    assert b"Secret" not in save_mask_of(tmp_path / "scan.nrrd", tmp_path).read_bytes()


def test_nifti_in_metres_is_measured_in_millimetres(tmp_path):
    image = nib.Nifti1Image(noise(6, 5, 4), np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "scan.nii")
    for path in (tmp_path / "scan.nii", save_mask_of(tmp_path / "scan.nii", tmp_path)):
        assert read_scan(path).grid.spacing == pytest.approx((1, 2, 3))


def test_a_2d_nifti_gets_a_2d_mask(tmp_path):
    assert nib.load(save_mask_of(nifti(tmp_path / "a.nii", noise(6, 5)), tmp_path)).shape == (6, 5)


def test_upper_case_suffixes(tmp_path):
    sitk.WriteImage(oblique_itk(noise(4, 5, 6)), tmp_path / "a.nrrd")
    sitk.WriteImage(oblique_itk(noise(4, 5, 6)), tmp_path / "a.mha")
    sitk.WriteImage(oblique_itk(noise(4, 5, 6)), tmp_path / "a.nii.gz")
    for path in list(tmp_path.iterdir()):
        shouted = path.rename(tmp_path / path.name.upper())
        assert_array_equal(read_scan(shouted).array[0].T, noise(4, 5, 6))


def test_channels_from_one_file_or_from_several_in_any_axis_order(tmp_path):
    voxels = noise(6, 5, 4, 2)
    turned = reoriented(nib.Nifti1Image(voxels[..., 1], AFFINE), "SLP")
    turned.to_filename(tmp_path / "second.nii")
    several = read_scan([nifti(tmp_path / "first.nii", voxels[..., 0]), tmp_path / "second.nii"])
    assert_array_equal(several.array, np.moveaxis(voxels, -1, 0))
    assert_array_equal(read_scan(nifti(tmp_path / "both.nii", voxels)).array, several.array)
    write_image(several.array, several.grid, tmp_path / "both.nrrd")
    assert_array_equal(read_scan(tmp_path / "both.nrrd").array, several.array)


def test_channels_on_different_grids_are_refused(tmp_path):
    files = [nifti(tmp_path / "a.nii"), nifti(tmp_path / "b.nii", affine=np.eye(4))]
    with pytest.raises(InputError, match=r"b\.nii .* another grid than .*a\.nii"):
        read_scan(files)


def test_a_jpeg_is_read_as_displayed_and_gets_a_png_mask(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned a quarter clockwise
    path = picture(tmp_path / "photo.JPG", noise(8, 16), exif=exif)
    mask = save_mask_of(path, tmp_path)
    assert mask.suffix == ".png"
    assert_array_equal(Image.open(mask), np.rot90(np.asarray(Image.open(path)), -1) % 3)


def test_numbered_pictures_stack_in_numeric_order(tmp_path):
    voxels = noise(12, 5, 6)
    for number, pixels in enumerate(voxels, 1):
        picture(tmp_path / f"t2_slice{number}.png", pixels)
    assert_array_equal(read_scan(tmp_path).array[0].T, voxels)
    (tmp_path / "t2_slice7.png").unlink()
    with pytest.raises(InputError, match=r"slice8\.png follows t2_slice6\.png"):
        read_scan(tmp_path)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".png", ".jpg", ".tif"]
)
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_file_is_refused(tmp_path, suffix, compress, share):
    path = tmp_path / f"scan{suffix}"
    shape = (64, 64) if suffix in (".png", ".jpg", ".tif") else (16, 16, 16)
    sitk.WriteImage(sitk.GetImageFromArray(noise(*shape)), path, compress)
    voxels = files_of(path)[-1]
    voxels.write_bytes(voxels.read_bytes()[: int(share * voxels.stat().st_size)])
    with pytest.raises(InputError, match=f"scan{suffix}: .*truncated"):
        read_scan(path)


def test_a_flipped_bit_in_a_compressed_nifti_is_refused(tmp_path):
    packed = bytearray(gzip.compress(nifti(tmp_path / "a.nii", noise(40, 40, 40)).read_bytes(), 0))
    packed[-100] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(packed)
    with pytest.raises(InputError, match="damaged"):
        read_scan(tmp_path / "a.nii.gz")


@pytest.mark.parametrize(
    ("voxels", "cause"),
    [
        (np.where(noise(6, 5, 4) > 9, 1.0, np.nan), "NaN"),
        (np.full((6, 5, 4), 7, np.int16), r"constant \(every voxel is 7\)"),
        (noise(6, 5, 4).astype(np.complex64), "complex"),
    ],
)
def test_unusable_voxels_are_refused(tmp_path, voxels, cause):
    with pytest.raises(InputError, match=f"bad.nii: .*{cause}"):
        read_scan(nifti(tmp_path / "bad.nii", voxels))


def test_absurd_sizes_are_refused_from_the_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 30000 30000 30000\n"
        "endian: little\nencoding: raw\n\nxx"
    )
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_SHORT\n"
        "ElementDataFile = LOCAL\nxx"
    )
    bitmap = bytearray(picture(tmp_path / "a.bmp").read_bytes())
    bitmap[18:26] = (30000).to_bytes(4, "little") * 2
    (tmp_path / "a.bmp").write_bytes(bitmap)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}: .*limit of"):
            read_scan(path)


def test_missing_and_foreign_files_are_named(tmp_path):
    (tmp_path / "scan.npy").write_bytes(b"0" * 200)
    with pytest.raises(InputError, match=r"scan\.npy: not a format"):
        read_scan(tmp_path / "scan.npy")
    with pytest.raises(InputError, match=r"gone\.nii: no such file"):
        read_scan(tmp_path / "gone.nii")


def test_a_lossy_or_flat_format_cannot_take_a_mask(tmp_path):
    mask = Mask(noise(6, 5, 4), Grid((6, 5, 4), AFFINE))
    for name in ("mask.jpg", "mask.png"):
        with pytest.raises(InputError, match=name):
            mask.save(tmp_path / name)
    assert not list(tmp_path.iterdir())

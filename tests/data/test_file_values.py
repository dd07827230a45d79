"""What a file's values and sizes mean, where the plain reading of them is wrong."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from dicom_files import dataset, pydicom, write_series
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from scan_files import nifti, noise, picture

from medtta import InputError, Preprocess
from medtta.config.sites import SiteSpec
from medtta.data.cohorts.sites import find_cases
from medtta.data.io.labels import read_mask
from medtta.data.io.listing import list_images
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan

AS_STORED = {"orientation": "native", "layout": "zyx", "intensity": "none"}


def pages_of(path):
    return read_scan(path).array.T.squeeze()


def prepared(scan, **settings):
    return Preprocess(**AS_STORED | settings).prepare(read_scan(scan)).slices.numpy()


def pillow_stack(path, pages, **options):
    first, *rest = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def test_thumbnails_and_pyramid_levels_are_not_slices(tmp_path):
    pages = noise(3, 32, 48)
    small = pages[:, ::2, ::2]
    with tifffile.TiffWriter(tmp_path / "marked.tif") as file:
        for page in pages:
            file.write(page, metadata=None)
            file.write(page[:30], subfiletype=1, metadata=None)
    with tifffile.TiffWriter(tmp_path / "pyramid.ome.tif") as file:
        file.write(pages, subifds=1, photometric="minisblack", metadata={"axes": "ZYX"})
        file.write(small, subfiletype=1, photometric="minisblack")
        file.write(noise(8, 8, 3), photometric="rgb")
    for index, page in enumerate([*pages, small[0]]):
        tifffile.imwrite(
            tmp_path / "appended.tif", page, append=True, compression=index % 2 * 7 + 1
        )
    pillow_stack(tmp_path / "unmarked.tif", [noise(8, 8, 3), *pages, small[0]])
    for path in tmp_path.iterdir():
        assert_array_equal(pages_of(path), pages, path.name)


@pytest.mark.parametrize(
    ("writes", "cause"),
    [
        ([{"data": noise(2, 5, 6, 7), "metadata": {"axes": "TZYX"}}], "time points"),
        ([{"data": noise(2, 5, 6, 7)}], "which pages are channels"),
        ([{"data": noise(5, 6, 7)}] * 2, "holds 2 images"),
        ([{"data": noise(rows, 9), "metadata": None} for rows in (9, 8)], "differ in size"),
        ([{"data": noise(6, 7, 3), "photometric": "cielab"}], "colour space, CIELAB"),
    ],
)
def test_a_tiff_that_is_not_one_volume_is_refused(tmp_path, writes, cause):
    with tifffile.TiffWriter(tmp_path / "scan.tif") as file:
        for arguments in writes:
            file.write(**arguments)
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path / "scan.tif")


@pytest.mark.parametrize("kind", ["pillow", "plain", "imagej", "ome", "run_on"])
def test_a_tiff_stack_cut_anywhere_is_refused_or_whole(tmp_path, kind):
    path, pages = tmp_path / "scan.tif", noise(3, 2, 8, 9)
    if kind == "pillow":
        pillow_stack(path, pages[:, 0])
    elif kind == "plain":
        tifffile.imwrite(path, pages[:, 0], photometric="minisblack", metadata=None)
    else:
        options = {"imagej": True, "truncate": True} if kind == "run_on" else {kind: True}
        tifffile.imwrite(path, pages, metadata={"axes": "ZCYX"}, **options)
    whole, expected = path.read_bytes(), pages_of(path)
    for length in range(8, len(whole), 23):
        path.write_bytes(whole[:length])
        try:
            assert_array_equal(pages_of(path), expected, f"cut at {length} of {len(whole)}")
        except InputError as error:
            assert "truncated" in str(error)


def test_metadata_that_does_not_fit_the_pages(tmp_path):
    path, pages = tmp_path / "scan.tif", noise(6, 8, 9)
    stack = "ImageJ=1.54f\nimages=4\nslices=4\n"
    for kept in (pages[:1], pages):  # split off from a stack, and added to one
        assert_array_equal(pages_of(pillow_stack(path, kept, description=stack)), kept.squeeze())
    for text in (
        "ImageJ=1.54f\nimages=4\nchannels=2\nslices=2\n",
        '<OME><Pixels SizeC="2"/></OME>',
    ):
        with pytest.raises(InputError, match="lists 2 channels"):
            read_scan(pillow_stack(path, pages, description=text))


def test_an_ome_tiff_without_all_its_planes_is_refused(tmp_path):
    path = tmp_path / "scan.tif"
    tifffile.imwrite(path, noise(5, 6, 7), ome=True, metadata={"axes": "ZYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="5"', 'SizeZ="6"'))
    with pytest.raises(InputError, match="lacks some of the planes"):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_as_their_tag_says(tmp_path, suffix, orientation):
    stored = Image.open(picture(tmp_path / f"plain{suffix}"))
    exif = Image.Exif()
    exif[274] = orientation
    path = picture(tmp_path / f"turned{suffix}", exif=exif)
    shown = Image.fromarray(np.asarray(stored))
    shown.info["exif"] = exif.tobytes()
    assert_array_equal(pages_of(path), ImageOps.exif_transpose(shown))


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (noise(16, 16), {"photometric": "miniswhite"}),
        (noise(16, 16, 4), {"photometric": "separated"}),
        (noise(16, 16, 3), {"photometric": "rgb", "compression": "jpeg"}),
        (noise(16, 16, 4) | np.uint8([0, 0, 0, 255]), {"photometric": "rgb", "extrasamples": [0]}),
    ],
)
def test_a_tiffs_colour_space_shows_as_in_pillow(tmp_path, pixels, options):
    tifffile.imwrite(tmp_path / "scan.tif", pixels, **options)
    shown = Image.open(tmp_path / "scan.tif").convert("RGB" if pixels.ndim > 2 else "L")
    assert_allclose(pages_of(tmp_path / "scan.tif").astype(int), shown, atol=1)


def test_binary_labels_keep_their_foreground(tmp_path):
    inside = noise(9, 11) > 150
    tifffile.imwrite(tmp_path / "boolean.tif", inside)
    tifffile.imwrite(tmp_path / "imagej.tif", inside * np.uint8(255), photometric="miniswhite")
    for suffix in (".png", ".gif", ".pbm", ".bmp", ".tif"):
        picture(tmp_path / f"bits{suffix}", inside)
    for suffix in (".png", ".tif"):
        picture(
            tmp_path / f"layer{suffix}",
            np.where(inside[..., None], 255, np.uint8([255, 255, 255, 0])),
        )
    for name, colour in {"white": b"\xff\xff\xff", "red": b"\xff\0\0"}.items():
        reordered = Image.fromarray(np.uint8(~inside))
        reordered.putpalette(colour + bytes(3))
        reordered.save(tmp_path / f"{name}.gif")
    for path in tmp_path.iterdir():
        assert_array_equal(read_mask(path).array.T[0], inside, path.name)


def test_a_two_bit_grey_png_holds_class_numbers(tmp_path):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 4, 1, 2, 0, 0, 0, 0),
        b"IDAT": zlib.compress(bytes([0, 0b00_01_10_11])),
        b"IEND": b"",
    }
    framed = (
        len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)
        for name, data in chunks.items()
    )
    (tmp_path / "label.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert read_mask(tmp_path / "label.png").array.ravel().tolist() == [0, 1, 2, 3]
    assert pages_of(tmp_path / "label.png").tolist() == [0, 85, 170, 255]


@pytest.mark.parametrize("suffix", [".gif", ".png"])
def test_an_animation_is_not_taken_for_its_first_frame(tmp_path, suffix):
    with pytest.raises(InputError, match="animation of 3 frames"):
        read_scan(pillow_stack(tmp_path / f"scan{suffix}", noise(3, 5, 6)))


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_deep_picture_is_whole_or_refused_and_never_clipped_unnoticed(tmp_path, kind, caplog):
    pixels = np.tile(np.arange(64)[:, None] * [60, 40, 20], (32, 1, 1)).astype(np.uint16)
    lossy = imagecodecs.jpeg8_encode(pixels, 100, bitspersample=12, subsampling="444")
    stream = lossy if kind == "jpeg" else imagecodecs.png_encode(pixels)
    path = tmp_path / f"scan.{kind}"
    path.write_bytes(stream)
    assert_allclose(pages_of(path).astype(int), pixels, atol=4)
    assert prepared(path, intensity={"range": [0, 4095]}).max() < 1
    with pytest.raises(InputError, match="how many bits are in use"):
        prepared(path, intensity={"range": [0, 255]})
    path.write_bytes(stream[:-40])
    with pytest.raises(InputError, match="truncated"):
        read_scan(path)


def test_12_bit_jpeg_in_dicom_equals_simpleitks_reading(tmp_path):
    path = Path(pydicom.__file__).parent / "data/test_files/JPGExtended.dcm"
    assert_allclose(
        read_scan(path).array[0].T, sitk.GetArrayFromImage(sitk.ReadImage(path)), atol=1
    )
    file = pydicom.dcmread(path)
    (stream,) = pydicom.encaps.generate_frames(file.PixelData, number_of_frames=1)
    file.PixelData = pydicom.encaps.encapsulate([stream[:3000]])
    file.save_as(tmp_path / "cut.dcm")
    with pytest.raises(InputError, match=r"JPEG Extended.*truncated"):
        read_scan(tmp_path / "cut.dcm")


def two_sizes(path, sform, pixdim, qform_code):
    image = nib.Nifti1Image(noise(6, 5, 4) % 2, None)
    image.header.set_qform(np.diag([*pixdim, 1]) * [-1, -1, 1, 1], qform_code)
    image.header.set_sform(np.diag([*sform, 1]) * [-1, -1, 1, 1], "aligned")
    image.to_filename(path)
    return path


@pytest.mark.parametrize("qform_code", [0, 1])
@pytest.mark.parametrize(
    ("sform", "pixdim", "spacing"),
    [
        ((1, 1, 1), (1.5, 1.5, 10), (1.5, 1.5, 10)),
        ((1.5, 1.5, 5), (1.5, 1.5, 10), (1.5, 1.5, 10)),
        ((0.5, 0.5, 3), (1, 1, 1), (0.5, 0.5, 3)),
    ],
)
def test_an_sform_that_disagrees_with_pixdim(tmp_path, caplog, sform, pixdim, spacing, qform_code):
    path = two_sizes(tmp_path / "scan.nii", sform, pixdim, qform_code)
    scan = read_scan(path)
    assert (scan.grid.spacing, scan.grid.orientation) == (spacing, "LPS")
    assert "sform" in caplog.text
    (saved,) = Mask(scan.array[0], scan.grid).save(tmp_path / "mask.nii")
    assert read_mask(saved).grid.spacing == spacing
    assert_array_equal(nib.load(saved).affine, nib.load(path).affine)
    sform_only = nifti(tmp_path / "label.nii", scan.array[0], nib.load(path).affine)
    assert_array_equal(read_mask(sform_only, scan.grid).array, scan.array[0])


def test_two_transforms_that_differ_in_size_and_direction_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"sform and qform.*RPS and LPS"):
        read_scan(two_sizes(tmp_path / "scan.nii", (-1.5, 1.5, 5), (1.5, 1.5, 10), 1))


def test_rounding_and_a_tilted_gantry_are_no_disagreement(tmp_path, caplog):
    read_scan(two_sizes(tmp_path / "rounded.nii", (0.78125, 1, 2), (0.7812, 1, 2), 1))
    image = nib.Nifti1Image(noise(6, 5, 4), None)
    image.header.set_zooms((1, 1, 4))
    image.header.set_sform([[1, 0, 0, 0], [0, 1, 3, 0], [0, 0, 4, 0], [0, 0, 0, 1]], "scanner")
    image.to_filename(tmp_path / "tilted.nii")
    assert read_scan(tmp_path / "tilted.nii").grid.spacing == (1, 1, 5)
    assert "pixdim" not in caplog.text


def write_pet(folder, tracer=None, **header):
    """70 kg and 280 MBq, scanned one half-life after an injection before midnight."""
    given = {
        "RadionuclideTotalDose": 280e6,
        "RadionuclideHalfLife": 6600,
        "RadiopharmaceuticalStartTime": "233000",
    }
    usual = {
        "Modality": "PT",
        "Units": "BQML",
        "DecayCorrection": "START",
        "PatientWeight": 70,
        "SeriesDate": "20200102",
        "SeriesTime": "012000",
        "AcquisitionTime": "012000.5",
        "RadiopharmaceuticalInformationSequence": [dataset(**given | (tracer or {}))],
    }
    return write_series(folder, **usual | header)


ZIRCONIUM = {"RadionuclideHalfLife": 282240, "RadiopharmaceuticalStartDateTime": "20191229185600"}


@pytest.mark.parametrize(
    ("header", "factor"),
    [
        ({}, 1 / 2000),
        ({"tracer": ZIRCONIUM}, 1 / 2000),
        ({"DecayCorrection": "ADMIN"}, 1 / 4000),
        ({"Units": "GML"}, 1),
        ({"Units": "CM2ML", "PatientSize": 1.7}, 70_000 / 18_097.08),
    ],
)
def test_pet_is_converted_to_suv_on_request(tmp_path, caplog, header, factor):
    stored = write_pet(tmp_path / "pet", **header)
    write_series(tmp_path / "mr")
    both = [tmp_path / "mr", tmp_path / "pet"]
    assert_allclose(prepared(both, pet="suv"), np.stack([stored, stored * factor], 1), rtol=1e-6)
    assert_array_equal(prepared(both, pet="stored")[:, 1], stored)
    assert not caplog.text
    standardised = prepared(both, intensity="zscore", pet="suv")
    assert_allclose(prepared(both, intensity="zscore"), standardised, atol=1e-5)


@pytest.mark.parametrize("header", [{}, {"Units": "CNTS"}, {"Units": "GML", "SUVType": "LBM"}])
def test_pet_in_other_units_stops_where_units_matter(tmp_path, header):
    write_pet(tmp_path, **header)
    cropped = {"intensity": "zscore", "crop_foreground": {"above": 2}}
    for settings in ({}, {"intensity": {"clip": [0, 150]}}, cropped):
        with pytest.raises(InputError, match=r"`pet: suv`.*`pet: stored`"):
            prepared(tmp_path, **settings)


def test_philips_counts_are_converted_by_their_own_factor(tmp_path):
    stored = write_pet(tmp_path, Units="CNTS")
    for path in tmp_path.iterdir():
        file = pydicom.dcmread(path)
        file.private_block(0x7053, "Philips PET Private Group", create=True).add_new(0, "DS", 0.25)
        file.save_as(path)
    assert_allclose(prepared(tmp_path, pet="suv")[:, 0], stored / 4)


def test_values_far_beyond_a_window_are_in_other_units(tmp_path):
    suv = np.pad(noise(6, 5, 4) / 20, 3)
    window = {"intensity": {"range": [0, 5]}}
    assert prepared(nifti(tmp_path / "suv.nii", suv), **window).max() == 1
    with pytest.raises(InputError, match="other units"):
        prepared(nifti(tmp_path / "bqml.nii", suv * 2000), **window)


@pytest.mark.parametrize(
    "intensity",
    [{"range": [0, 255]}, {"clip": [0, 255]}, {"mean": 120, "std": 58}, {"range": [0, 65535]}],
)
@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 3)])
def test_a_picture_gives_the_same_input_in_any_depth(tmp_path, shape, intensity):
    pixels = noise(*shape)
    expected = prepared(picture(tmp_path / "eight.png", pixels), intensity=intensity)
    assert np.ptp(expected) > 0.9
    for deep in (pixels * np.uint16(257), pixels * np.uint16(256), pixels * np.uint16(257) + 60):
        (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(deep))
        assert_allclose(prepared(tmp_path / "deep.png", intensity=intensity), expected, atol=1e-3)


@pytest.mark.parametrize("widening", [1, 256, 257])
def test_a_16_bit_palette_shows_the_colours_of_an_rgb_export(tmp_path, widening):
    colours = noise(3, 48)
    tables = {}
    for hue, entries in zip(("Red", "Green", "Blue"), colours, strict=True):
        tables[f"{hue}PaletteColorLookupTableDescriptor"] = [48, 0, 16]
        tables[f"{hue}PaletteColorLookupTableData"] = (entries.astype("<u2") * widening).tobytes()
    (indices,) = write_series(tmp_path, [0], PhotometricInterpretation="PALETTE COLOR", **tables)
    assert_array_equal(pages_of(tmp_path), colours.T[indices])


@pytest.mark.parametrize(
    "header",
    [
        {"Units": "CNTS"},
        {"Units": "GML", "SUVType": "LBM"},
        {"Units": "CM2ML", "PatientSize": 170},
        {"PatientWeight": None},
        {"DecayCorrection": "NONE"},
        {"SeriesTime": "020000"},
        {"tracer": {"RadionuclideTotalDose": 280}},
        {"tracer": {"RadiopharmaceuticalStartTime": "013000"}},
        {"tracer": {"RadionuclideHalfLife": 282240}},
    ],
)
def test_suv_is_never_guessed(tmp_path, header):
    write_pet(tmp_path, **header)
    with pytest.raises(InputError, match="cannot convert this PET"):
        prepared(tmp_path, pet="suv")


@pytest.mark.parametrize("name", ["a.npy", "a.hdr", "a.ppm.gz", "a.unheard"])
def test_an_unsupported_file_is_reported_as_that(tmp_path, name):
    (tmp_path / name).write_bytes(b"0" * 200)
    (tmp_path / "README.txt").write_text("Our scans")
    for location in (tmp_path, tmp_path / name, tmp_path / "a.*"):
        with pytest.raises(InputError, match=f"{name} is not supported"):
            find_cases("site", SiteSpec(path=location))
    with pytest.raises(InputError, match=f"{name} is not supported"):
        read_scan(tmp_path)


def test_a_dicom_report_is_not_called_damaged():
    with pytest.raises(InputError, match="DICOM without an image"):
        read_scan(Path(pydicom.__file__).parent / "data/test_files/test-SR.dcm")


def test_unsupported_scans_among_others_are_named_but_companions_are_not(tmp_path, caplog):
    nifti(tmp_path / "a.nii.gz")
    for name in ("a.npz", "viewer.exe", "b.mgz"):
        (tmp_path / name).write_bytes(b"0" * 200)
    assert [entry.name for entry in list_images(tmp_path)] == ["a"]
    assert f"the format of {tmp_path / 'b.mgz'} is not supported" in caplog.text

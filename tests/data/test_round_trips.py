"""Random scans and labels, written by each format's own library, come back as they went in."""

from functools import partial
from itertools import product

import imagecodecs
import netpbmfile
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from dicom_files import pydicom, write_series
from numpy.lib.recfunctions import unstructured_to_structured
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation

from medtta.data.io.labels import read_mask
from medtta.data.io.reading import read_scan

SEEDS = range(3)
NUMBERS = ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"]
TO_LPS = np.diag([-1.0, -1, 1, 1])


def random_voxels(rng, dtype, channels, *, flat=False, bits=None):
    """(slices, rows, columns, channels) over the type's whole range."""
    shape = (1 if flat else rng.integers(2, 6), *rng.integers(5, 20, 2), channels)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 1000, shape).astype(dtype)
    low, high = (0, 2**bits - 1) if bits else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def random_labels(rng, voxels, dtype="u1"):
    return rng.choice([0, 1, 2, 7], (*voxels.shape[:3], 1)).astype(dtype)


def random_affine(rng, *, mirrored=True):
    affine = np.eye(4)
    steps = rng.uniform(0.3, 5, 3) * (rng.choice([-1, 1], 3) if mirrored else 1)
    affine[:3, :3] = Rotation.from_rotvec(rng.normal(size=3)).as_matrix() * steps
    affine[:3, 3] = rng.uniform(-200, 200, 3)
    return affine


def assert_read_back(scan_path, voxels, label_path, labels, affine=None):
    """The mask that medtta then saves must come back too."""
    scan = read_scan(scan_path)
    assert_array_equal(scan.array.T, voxels)
    if affine is None:
        assert (scan.pictures, scan.grid.spacing) == (True, None)
    else:
        assert_allclose(scan.grid.affine, affine, atol=1e-3)
    mask = read_mask(label_path, scan.grid)
    assert_array_equal(mask.array.T, labels[..., 0])
    (saved,) = mask.save(label_path.parent / f"saved{scan.mask_suffix}")
    assert_array_equal(read_mask(saved, scan.grid).array, mask.array)


def write_nifti(path, voxels, affine, kind=nib.Nifti1Image, order="<"):
    array = voxels.transpose(2, 1, 0, 3)
    array = array if array.shape[3] > 1 else array[..., 0]
    kind(array, affine, kind.header_class(endianness=order), dtype=array.dtype).to_filename(path)


def write_itk(path, voxels, affine, compress=False):
    several = voxels.shape[3] > 1
    image = sitk.GetImageFromArray(voxels if several else voxels[..., 0], isVector=several)
    lps, steps = TO_LPS @ affine, np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(steps.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / steps).ravel().tolist())
    sitk.WriteImage(image, path, compress)


VOLUME_WRITERS = {
    "nibabel.nii": write_nifti,
    "big_endian.nii.gz": partial(write_nifti, order=">"),
    "second.nii": partial(write_nifti, kind=nib.Nifti2Image),
    "itk.nii.gz": write_itk,
    "itk.nrrd": partial(write_itk, compress=True),
    "itk.nhdr": write_itk,
    "itk.mha": partial(write_itk, compress=True),
    "itk.mhd": write_itk,
}


@pytest.mark.parametrize("name", VOLUME_WRITERS)
def test_volumes(tmp_path, name):
    for seed, (dtype, most) in enumerate(product(NUMBERS, (1, 4))):
        rng = np.random.default_rng(seed)
        channels = rng.integers(min(most, 2), most + 1)
        voxels, affine = random_voxels(rng, dtype, channels), random_affine(rng)
        labels = random_labels(rng, voxels, dtype)
        VOLUME_WRITERS[name](tmp_path / name, voxels, affine)
        VOLUME_WRITERS[name](tmp_path / f"label_{name}", labels, affine)
        assert_read_back(tmp_path / name, voxels, tmp_path / f"label_{name}", labels, affine)


@pytest.mark.parametrize("bands", ["RGB", "RGBA"])
def test_colour_volumes(tmp_path, bands):
    voxels = random_voxels(np.random.default_rng(0), "u1", len(bands))
    fields = unstructured_to_structured(voxels.transpose(2, 1, 0, 3), names=list(bands))
    nib.Nifti1Image(fields, np.eye(4)).to_filename(tmp_path / "scan.nii")
    write_itk(tmp_path / "scan.nrrd", voxels, np.eye(4))
    vector = (tmp_path / "scan.nrrd").read_bytes()
    colour = vector.replace(b"kinds: vector", f"kinds: {bands}-color".encode())
    (tmp_path / "scan.nrrd").write_bytes(colour)
    for scan in map(read_scan, tmp_path.iterdir()):
        assert_array_equal(scan.array.T, voxels[..., :3])
        assert scan.colour


def write_pillow(path, pixels):
    Image.fromarray(pixels).save(path)


def write_png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(pixels))


def write_netpbm(path, pixels, plain=False):
    magic = {(2, False): "P5", (3, False): "P6", (2, True): "P2", (3, True): "P3"}
    highest = int(pixels.max())
    netpbmfile.imwrite(path, pixels, magicnumber=magic[pixels.ndim, plain], maxval=highest)


def write_lossless_jpeg(path, pixels):
    path.write_bytes(imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12))


@pytest.mark.parametrize(
    ("suffix", "write", "depths", "layouts"),
    [
        (".png", write_pillow, [8], [1, 2, 3, 4]),
        (".png", write_png, [8, 12, 16], [1, 2, 3, 4]),
        (".bmp", write_pillow, [8], [1, 3]),
        (".gif", write_pillow, [3, 8], [1]),
        (".tif", write_pillow, [8], [1, 2, 3, 4]),
        (".ppm", write_pillow, [8], [1, 3]),
        (".pgm", write_netpbm, [4, 8, 12, 16], [1]),
        (".ppm", write_netpbm, [4, 8, 12, 16], [3]),
        (".pnm", partial(write_netpbm, plain=True), [8, 16], [1, 3]),
        (".jpg", write_lossless_jpeg, [12], [1]),
    ],
)
def test_pictures(tmp_path, suffix, write, depths, layouts):
    for seed, bits, channels in product(SEEDS, depths, layouts):
        rng = np.random.default_rng([seed, bits, channels])
        voxels = random_voxels(rng, "u1" if bits <= 8 else "u2", channels, flat=True, bits=bits)
        labels = random_labels(rng, voxels, voxels.dtype)
        label_path = tmp_path / f"label{suffix.replace('jpg', 'png')}"
        write(tmp_path / f"scan{suffix}", voxels.squeeze())
        (write_png if suffix == ".jpg" else write)(label_path, labels.squeeze())
        opaque = voxels[..., : 3 if channels > 2 else 1]
        assert_read_back(tmp_path / f"scan{suffix}", opaque, label_path, labels)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".gif", ".tif"])
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_palette_is_colours_in_a_scan_and_numbers_in_a_label(tmp_path, suffix, bits):
    rng = np.random.default_rng(bits)
    indices = random_voxels(rng, "u1", 1, flat=True, bits=bits)
    palette = rng.integers(1, 256, (2**bits, 3), np.uint8)
    image = Image.fromarray(indices.squeeze())
    image.putpalette(palette.tobytes())
    path = tmp_path / f"picture{suffix}"
    image.save(path, optimize=False, **({"bits": bits} if suffix == ".png" else {}))
    assert_read_back(path, palette[indices[..., 0]], path, indices)


def write_tiff(path, voxels, axes, **options):
    """`axes` orders Z, Y, X and either C or S, as the file is to hold them."""
    ours = "ZYX" + ("S" if "S" in axes else "C")
    stored = np.einsum(f"{ours}->{axes}", voxels)
    options = {"photometric": "minisblack", "metadata": {"axes": axes}} | options
    tifffile.imwrite(path, stored, **options)


@pytest.mark.parametrize(
    ("axes", "options", "types"),
    [
        ("ZCYX", {"imagej": True}, ["u1", "u2", "f4"]),
        ("ZCYX", {"imagej": True, "truncate": True, "byteorder": ">"}, ["u2"]),
        ("ZYXS", {"imagej": True, "photometric": "rgb"}, ["u1"]),
        ("ZCYX", {"ome": True, "compression": "lzw"}, NUMBERS),
        ("CZYX", {"ome": True, "bigtiff": True, "tile": (16, 16)}, ["u2"]),
        ("CZYX", {"compression": "zlib"}, NUMBERS),
        ("ZYXS", {"planarconfig": "contig", "metadata": None}, NUMBERS),
        ("ZSYX", {"planarconfig": "separate", "metadata": None}, NUMBERS),
        ("ZYXS", {"photometric": "rgb", "metadata": None, "byteorder": ">"}, NUMBERS),
        ("ZSYX", {"photometric": "rgb", "planarconfig": "separate"}, ["u1", "u2", "f4"]),
    ],
)
def test_tiff_stacks_with_channels(tmp_path, axes, options, types):
    layouts = [3] if "photometric" in options else [2, 3, 4, 5]
    label_options = {key: options[key] for key in options.keys() & {"imagej", "ome"}}
    for seed, (dtype, flat) in enumerate(product(types, (False, True))):
        rng = np.random.default_rng(seed)
        voxels = random_voxels(rng, dtype, layouts[seed // 2 % len(layouts)], flat=flat)
        labels = random_labels(rng, voxels, dtype)
        write_tiff(tmp_path / "scan.tif", voxels, axes, **options)
        write_tiff(tmp_path / "label.tif", labels, "ZYX", **label_options)
        assert_read_back(tmp_path / "scan.tif", voxels, tmp_path / "label.tif", labels)


def test_numbered_slices(tmp_path):
    for seed, (dtype, channels) in enumerate(product(["u1", "u2"], [1, 3])):
        rng = np.random.default_rng(seed)
        voxels = random_voxels(rng, dtype, channels)
        labels = random_labels(rng, voxels)
        scan, label = tmp_path / f"scan{seed}", tmp_path / f"label{seed}"
        for folder, pages in ((scan, voxels), (label, labels)):
            folder.mkdir()
            for number, page in enumerate(pages, 8):
                write_png(folder / f"slice{number}.png", page.squeeze())
        assert_read_back(scan, voxels, label, labels)


def write_dicom(folder, voxels, affine, bits, syntax=None, planar=0, **header):
    lps, steps = TO_LPS @ affine, np.linalg.norm(affine[:3, :3], axis=0)
    stored = np.moveaxis(voxels, 3, 1) if planar else voxels
    header = {
        "ImageOrientationPatient": (lps[:3, :2] / steps[:2]).T.ravel().round(8).tolist(),
        "PixelSpacing": steps[1::-1].round(8).tolist(),
        "Rows": voxels.shape[1],
        "Columns": voxels.shape[2],
        "SamplesPerPixel": voxels.shape[3],
        "PlanarConfiguration": planar if voxels.shape[3] > 1 else None,
        "PhotometricInterpretation": "RGB" if voxels.shape[3] > 1 else "MONOCHROME2",
        "BitsAllocated": 8 * voxels.itemsize,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(voxels.dtype.kind == "i"),
    } | header

    def each(index):
        position = (lps[:3, 3] + index * lps[:3, 2]).round(6).tolist()
        return {"ImagePositionPatient": position, "PixelData": stored[index].tobytes()}

    write_series(folder, range(len(voxels)), each=each, **header)
    for path in folder.iterdir() if syntax else ():
        file = pydicom.dcmread(path)
        file.compress(getattr(pydicom.uid, syntax))
        file.save_as(path)


@pytest.mark.parametrize(
    ("dtype", "bits", "channels", "options"),
    [
        ("u1", 8, 1, {}),
        ("u2", 12, 1, {"syntax": "JPEGLSLossless"}),
        ("i2", 16, 1, {"syntax": "RLELossless"}),
        ("u4", 24, 1, {}),
        ("u1", 8, 3, {"planar": 1}),
        ("u1", 8, 3, {"syntax": "RLELossless"}),
        ("u2", 12, 3, {"planar": 1}),
        ("u2", 16, 3, {}),
        ("u2", 16, 3, {"syntax": "RLELossless"}),
    ],
)
def test_dicom_series(tmp_path, dtype, bits, channels, options):
    for seed in SEEDS:
        rng = np.random.default_rng([seed, bits, channels])
        voxels = random_voxels(rng, dtype, channels, bits=None if dtype == "i2" else bits)
        # JPEG-LS cannot encode noise that it would have to enlarge.
        voxels[:, 1:] = voxels[:, :1] if "JPEGLS" in str(options) else voxels[:, 1:]
        affine, labels = random_affine(rng, mirrored=False), random_labels(rng, voxels)
        scan, label = tmp_path / f"scan{seed}", tmp_path / f"label{seed}"
        write_dicom(scan, voxels, affine, bits, **options)
        write_dicom(label, labels, affine, 8)
        assert_read_back(scan, voxels, label, labels, affine)


@pytest.mark.parametrize(("bits", "colour_bits"), [(8, 8), (8, 16), (12, 8), (16, 16)])
def test_dicom_palettes(tmp_path, bits, colour_bits):
    rng = np.random.default_rng([bits, colour_bits])
    indices = random_voxels(rng, "u1" if bits == 8 else "u2", 1, bits=bits)
    first = 0 if bits == 16 else 10
    palette = rng.integers(2**colour_bits, size=(2**bits - first, 3), dtype=f"u{colour_bits // 8}")
    header = {"PhotometricInterpretation": "PALETTE COLOR", "RescaleIntercept": -1000}
    descriptor = [len(palette) % 2**16, first, colour_bits]
    for hue, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        header[f"{hue}PaletteColorLookupTableDescriptor"] = descriptor
        header[f"{hue}PaletteColorLookupTableData"] = table.tobytes()
    affine = random_affine(rng, mirrored=False)
    write_dicom(tmp_path / "scan", indices, affine, bits, **header)
    colours = palette[np.maximum(indices[..., 0], first) - first] >> (colour_bits - 8)
    assert_read_back(tmp_path / "scan", colours, tmp_path / "scan", indices, affine)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_dicom_luminance_and_chrominance(tmp_path, bits):
    rgb = random_voxels(np.random.default_rng(bits), "u1" if bits == 8 else "u2", 3, bits=bits)
    standard = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    ybr = rgb @ np.transpose(standard) + [0, 2 ** (bits - 1), 2 ** (bits - 1)]
    stored = ybr.round().clip(0, 2**bits - 1).astype(rgb.dtype)
    write_dicom(tmp_path, stored, np.eye(4), bits, PhotometricInterpretation="YBR_FULL")
    assert_allclose(read_scan(tmp_path).array.T, rgb, atol=2)

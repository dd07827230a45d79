"""The kinds of image file, by the ends of their names."""

import re
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
ITK = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
JPEG = (".jpg", ".jpeg")
TIFF = (".tif", ".tiff")
PICTURES = (".png", ".bmp", *JPEG, *TIFF, ".gif", ".ppm", ".pgm", ".pbm", ".pnm")
DICOM = (".dcm", ".dicom", ".ima")
UNSUPPORTED = (
    *(".hdr", ".img", ".mgh", ".mgz", ".mnc", ".gipl", ".vtk", ".vti", ".par", ".rec", ".brik"),
    *(".npy", ".npz", ".b2nd", ".h5", ".hdf5", ".hdf", ".mat", ".mrc", ".e2e", ".fda"),
    *(".webp", ".jp2", ".j2k", ".jxl", ".jfif", ".heic", ".avif", ".tga", ".exr", ".pfm"),
    *(".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".czi", ".lif", ".nd2", ".lsm", ".ims", ".btf"),
    *(".avi", ".mp4", ".mov", ".gz", ".bz2", ".xz", ".zip", ".tar", ".tgz", ".7z", ".rar"),
)
"""Kinds that often hold scans or labels, and so deserve a word when they are passed over."""
READABLE = f"DICOM or one of {', '.join((*NIFTI, *ITK, *PICTURES))}"


def suffix_of(path: Path) -> str:
    """The image suffix in lower case, or "" for any other file."""
    name = path.name.lower()
    return next((end for end in (*NIFTI, *ITK, *PICTURES, *DICOM) if name.endswith(end)), "")


def stem_of(path: Path) -> str:
    """The name without its image suffix. Other dots stay: they are common in case names."""
    return path.name[: len(path.name) - len(suffix_of(path))]


def split_number(path: Path) -> tuple[str, int, str] | None:
    """The last number in a file's name, with the text before and after it."""
    match = re.fullmatch(r"(.*?)(\d+)(\D*)", stem_of(path))
    return (match[1], int(match[2]), match[3]) if match else None


def is_dicom(path: Path) -> bool:
    """DICOM files often have no suffix, and old ones lack the preamble too."""
    if suffix := suffix_of(path):
        return suffix in DICOM
    with path.open("rb") as file:
        start = file.read(132)
    first_tags = (
        b"\x02\x00\x00\x00",
        b"\x08\x00\x00\x00",
        b"\x08\x00\x05\x00",
        b"\x08\x00\x08\x00",
    )
    return start[128:] == b"DICM" or start.startswith(first_tags)

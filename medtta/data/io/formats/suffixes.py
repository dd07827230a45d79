"""The kinds of image file, by the ends of their names."""

import re
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
ITK = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
JPEG = (".jpg", ".jpeg")
TIFF = (".tif", ".tiff")
PICTURES = (".png", ".bmp", *JPEG, *TIFF)
DICOM = (".dcm", ".dicom", ".ima")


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

"""What one image is read from: a file, a series of files, or a file for each structure."""

import re
from dataclasses import dataclass
from pathlib import Path

from medtta.data.io.formats.suffixes import TIFF, stem_of, suffix_of

_VOXEL_FILE = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Series:
    """The files of one DICOM series, or the numbered pictures of one volume."""

    files: tuple[Path, ...]
    sorted: bool = False
    """Whether the sorter has picked these from a larger heap, and found them whole."""

    def __str__(self) -> str:
        return str(self.files[0] if len(self.files) == 1 else self.files[0].parent)


@dataclass(frozen=True)
class Structures:
    """One binary image for each named structure."""

    parts: tuple[tuple[str, "ImageSource"], ...]

    def __str__(self) -> str:
        return ", ".join(str(source) for _, source in self.parts)


ImageSource = Path | Series | Structures


def files_of(source: ImageSource) -> tuple[Path, ...]:
    """Every file whose content decides what is read."""
    if isinstance(source, Series):
        return source.files
    if isinstance(source, Structures):
        return tuple(file for _, part in source.parts for file in files_of(part))
    if source.is_dir():
        return tuple(sorted(file for file in source.rglob("*") if file.is_file()))
    if suffix_of(source) in (".mhd", ".nhdr") and source.is_file():
        named = _VOXEL_FILE.findall(source.read_text(errors="replace"))
        return (source, *(source.parent / name for name in named if name != "LOCAL"))
    if suffix_of(source) in TIFF and stem_of(source).endswith("_0000"):  # nnU-Net's voxel size
        spacing = source.with_name(f"{stem_of(source).removesuffix('_0000')}.json")
        return (source, spacing) if spacing.is_file() else (source,)
    return (source,)

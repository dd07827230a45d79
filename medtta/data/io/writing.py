"""Writing masks, maps and scans on a grid."""

from pathlib import Path

import numpy as np

from medtta.atomic import written_whole
from medtta.data.io.formats.suffixes import ITK, NIFTI, PICTURES, TIFF, suffix_of
from medtta.data.io.volume import Grid
from medtta.errors import InputError

_LOSSLESS = (*NIFTI, *ITK, ".png", *TIFF)


def write_image(array: np.ndarray, grid: Grid, path: str | Path) -> None:
    """Write (X, Y, Z) or (channels, X, Y, Z) voxels unscaled, in the format of the suffix."""
    path = Path(path)
    suffix = suffix_of(path)
    if suffix not in _LOSSLESS:
        raise InputError(f"{path}: cannot write this format. Use one of {', '.join(_LOSSLESS)}.")
    channels = array[None] if array.ndim == 3 else array
    with written_whole(path) as scratch:
        if suffix in NIFTI:
            from medtta.data.io.formats.nifti import write_nifti

            write_nifti(channels, grid, scratch)
        elif suffix in ITK:
            from medtta.data.io.formats.itk import write_itk

            write_itk(channels, grid, scratch)
        else:
            from medtta.data.io.formats.pictures import write_picture

            write_picture(channels, scratch)


def map_suffix(mask_suffix: str) -> str:
    """The format for a scan's probability and entropy maps, which pictures cannot hold."""
    return ".nii.gz" if mask_suffix in PICTURES else mask_suffix

"""A scan in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medtta.data.grid import Grid


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels as (channels, X, Y, Z), in the file's own axis order and number type."""

    array: np.ndarray
    grid: Grid
    path: Path
    mask_suffix: str = ".nii.gz"
    """The format in which this scan's masks are written."""
    pictures: bool = False
    """Whether it is made of 2D images, which a network gets as they are displayed."""

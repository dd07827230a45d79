"""Telling two preprocessings apart by what they do to a made-up scan.

Unlike a digest of settings and code, that survives moved files, comments and other spellings.
"""

import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from medtta.data.io.volume import Activity, Grid, Volume
from medtta.errors import InputError
from medtta.preprocessing.prepared import Prepared
from medtta.preprocessing.preprocess import Preprocess, Preprocessor

_QUANTILES = (0, 0.005, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 0.995, 1)
_MOST_VOXELS, _FEWEST_SLICES = 2**23, 32
_SAMPLED = 256
_TOLERANCE = 0.002  # of the values' spread, which is far above float32's rounding
_GOLDEN = (5**0.5 - 1) / 2


class Sample(BaseModel):
    """A tensor's shape, and a few values spread through it."""

    shape: tuple[int, ...]
    values: list[float]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        places = (np.arange(1, _SAMPLED + 1) * _GOLDEN % 1 * tensor.numel()).astype(int)
        values = tensor.flatten()[places.tolist()].nan_to_num().tolist()
        return cls(shape=tuple(tensor.shape), values=[_rounded(value, 5) for value in values])

    def matches(self, other: Self) -> bool:
        gap = np.sqrt(np.mean(np.subtract(self.values, other.values) ** 2))
        spread = max(np.std(self.values), np.abs(self.values).max() / 100)
        return self.shape == other.shape and bool(gap <= _TOLERANCE * spread)

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.shape))}, {min(self.values):.3g} to {max(self.values):.3g}"


class Phantom(BaseModel):
    """Waves with a scan's size, spacing, axes and range of values, and nothing of its patient."""

    shape: tuple[int, ...]
    directions: list[list[float]]
    measured: bool
    oriented: bool
    pictures: bool
    colour: bool
    number_type: str
    quantiles: list[list[float]]
    """For each channel."""
    activities: list[Activity]

    @classmethod
    def like(cls, volume: Volume) -> Self:
        from nibabel.orientations import io_orientation

        grid, directions = volume.grid, np.zeros((3, 3))
        for axis, (towards, sign) in enumerate(io_orientation(grid.affine)):
            directions[int(towards), axis] = sign * _rounded(grid.steps[axis], 4)
        *plane, slices = grid.shape
        step = 1 + math.prod(grid.shape) // _MOST_VOXELS
        quantiles = np.quantile(volume.array[..., ::step].astype(float), _QUANTILES, (1, 2, 3)).T
        return cls(
            shape=(*plane, min(slices, max(_FEWEST_SLICES, slices // step))),
            directions=directions.tolist(),
            measured=grid.measured,
            oriented=grid.oriented,
            pictures=volume.pictures,
            colour=volume.colour,
            number_type=volume.array.dtype.name,
            quantiles=quantiles.tolist(),
            activities=[
                one._replace(suv_factor=one.suv_factor and _rounded(one.suv_factor, 1))
                for one in volume.activities
            ],
        )

    def prepared(self, preprocess: Preprocessor) -> Prepared:
        affine = np.eye(4)
        affine[:3, :3] = self.directions
        grid = Grid(self.shape, affine, self.measured, self.oriented)
        channels = [self._channel(number) for number in range(len(self.quantiles))]
        volume = Volume(
            np.stack(channels),
            grid,
            Path("a scan like the source's"),
            mask_suffix=".nrrd",  # not DICOM, whose storage order an nnU-Net cannot know
            pictures=self.pictures,
            colour=self.colour,
            activities=tuple(self.activities),
        )
        return preprocess.prepare(volume)

    def _channel(self, number: int) -> np.ndarray:
        """Unlike itself under any turn or flip, and with an empty margin that can be cropped."""
        x, y, z = np.meshgrid(*(np.arange(n) / n for n in self.shape), indexing="ij", sparse=True)
        waves = np.sin(7 * x + number) + np.sin(11 * y**2 + 3 * x) + np.sin(5 * z + 1)
        # Fine grain shows how it is smoothed, and folding makes every rank as common as another.
        i, j, k = np.indices(self.shape, sparse=True)
        grain = np.sin(1.9 * i + 2.7 * j + 1.3 * k) / 16
        ranks = np.where((x < 0.1) | (y > 0.85), 0, np.abs(2 * ((waves / 2 + grain) % 1) - 1))
        return np.interp(ranks, _QUANTILES, self.quantiles[number]).astype(self.number_type)


class PreprocessingRecord(BaseModel):
    """What a calibration's preprocessing made of a phantom."""

    phantom: Phantom
    slices: Sample

    def repeated(self, preprocess: Preprocessor) -> Prepared:
        """The phantom under `preprocess`; InputError unless it comes out as it did."""
        try:
            prepared = self.phantom.prepared(preprocess)
        except InputError as error:
            raise InputError(f"was made under other preprocessing ({error})") from error
        if not self.slices.matches(now := Sample.of(prepared.slices)):
            figures = f" ({self.slices}, against {now} now)" * (str(now) != str(self.slices))
            raise InputError(
                "was made under other preprocessing, which turned, sized or scaled the source "
                f"scans otherwise{figures}"
            )
        return prepared


# The last pair that passed, since a loop over scans would repeat the check for each.
_accepted: deque[tuple[str, Preprocessor]] = deque(maxlen=1)


def check_calibrated(
    origin: Mapping[str, str], preprocess: Preprocessor, spatial_dims: int
) -> None:
    """For a call that has a calibration's `origin`, but no config."""
    record = origin.get("preprocessing")
    if not record or (record, preprocess) in _accepted:
        return
    sliced = (
        preprocess.for_network(spatial_dims) if isinstance(preprocess, Preprocess) else preprocess
    )
    try:
        PreprocessingRecord.model_validate_json(record).repeated(sliced)
    except InputError as error:
        raise InputError(
            f"The adapter's calibration {error}. Give the `preprocess` that it was made with."
        ) from error
    _accepted.append((record, preprocess))


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

"""A MONAI Compose in the place of `preprocess`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from medtta.data.io.volume import Axes, Volume
from medtta.errors import InputError
from medtta.preprocessing.depth import in_depth
from medtta.preprocessing.pet import in_units
from medtta.preprocessing.pipelines.loading import among
from medtta.preprocessing.pipelines.moves import plain
from medtta.preprocessing.pipelines.steps import Result, run, steps_of
from medtta.preprocessing.pipelines.way_back import PipedScan, WayBack
from medtta.preprocessing.prepared import Interpolated, Prepared

_WHITES = (255, 1023, 4095, 16383, 65535)


class Pipeline:
    """`layout` names the result's axes as x, y and z. A 3D network takes them as they come.

    `key` is the one that the network takes, if known. `section` is the config's place for `pet`.
    """

    def __init__(
        self,
        compose: Any,
        spatial_dims: int | None,
        layout: str | None = None,
        pet: str | None = None,
        interpolated: Interpolated = "logits",
        key: str | None = None,
        section: str = "preprocess",
    ) -> None:
        self._compose, self._steps = compose, list(steps_of(compose))
        self._layout = layout or ("xyz" if spatial_dims == 3 else None)
        if spatial_dims is None and layout is None:
            raise InputError("A pipeline needs `layout` where its network is not known.")
        self._pet, self._interpolated, self._key = pet, interpolated, key
        self._section = section

    def prepare(self, volume: Volume) -> Prepared:
        try:
            result = run(self._compose, self._as_expected(volume), self._key)
            image = _channels_first(result)
            flat = image.dim() == 3
            image = image[..., None] if flat else image
            nearest = self._interpolated == "nearest"
            way = WayBack.of(result.trail.moves, tuple(image.shape[1:]), nearest)
        except InputError as error:
            raise InputError(f"{volume.path}: {error}") from error.__cause__
        along = linear_sum_assignment(-np.abs(way.matrix).T)[1].tolist()
        order = (2, 0, 1) if flat else self._order(volume, along, result)
        return PipedScan(
            image.permute(order[0] + 1, 0, order[1] + 1, order[2] + 1).contiguous(),
            volume.grid,
            Axes(tuple(along[axis] for axis in order)),
            way=way,
            order=order,
            affine=getattr(result.image, "affine", MetaTensor.get_default_affine()),
            interpolated=self._interpolated,
        )

    def _as_expected(self, volume: Volume) -> Volume:
        """In the PET units and the bit depth that the pipeline was written for."""
        undecided = self._pet is None and bool(volume.activities)
        scale_free = undecided and self._ignores_units(volume)
        volume = in_units(volume, self._pet, self._section, scale_free=scale_free)
        first = [step for step in self._steps if ".intensity." in type(step).__module__][:1]
        for step in among(first, "ScaleIntensityRange"):
            scaler = getattr(step, "scaler", step)
            if scaler.a_min == 0 and scaler.a_max in _WHITES:
                return in_depth(volume, int(scaler.a_max))
        return volume

    def _ignores_units(self, volume: Volume) -> bool:
        scaled = volume.array.astype(np.float32)
        scaled[[activity.channel for activity in volume.activities]] /= 4096  # roughly, to SUV
        both = (volume, replace(volume, array=scaled))
        one, other = (plain(run(self._compose, v, self._key).image).float() for v in both)
        return one.shape == other.shape and torch.allclose(one, other, atol=1e-3)

    def _order(self, volume: Volume, along: list[int], result: Result) -> tuple[int, ...]:
        """A 2D network gets axial slices if the pipeline orients the scan, else the file's own."""
        if self._layout:
            return tuple("xyz".index(axis) for axis in self._layout)
        first = along.index(
            Axes.towards(volume.grid, "RAS").order[2] if result.reader.orients else 2
        )
        if result.image.ndim == 4 and len(result.image) > 1 and _channel_axis(result) == 1:
            first = 0  # the pipeline has made a batch of slices itself
        return (first, *(axis for axis in range(3) if axis != first))


def _channels_first(result: Result) -> Tensor:
    """As (channels, ...) of two or three axes."""
    image, axis = plain(result.image).cpu().float(), _channel_axis(result)
    image = image[None] if axis is None else image.movedim(axis, 0)
    while image.dim() > (3 if result.reader.flat else 4) and 1 in image.shape[1:]:  # a batch's
        image = image.squeeze(1 + image.shape[1:].index(1))
    if image.dim() not in (3, 4):
        raise InputError(f"the pipeline ends in {tuple(result.image.shape)}, which is no image.")
    if not (image.isfinite().all() and image.numel() and image.min() < image.max()):
        raise InputError(
            "the pipeline turns the scan into a constant, NaN or nothing. Check that it "
            "suits this scan's units."
        )
    return image


def _channel_axis(result: Result) -> int | None:
    """A single channel has an axis only where there is one to spare."""
    shape = tuple(result.image.shape)
    spare = 1 in shape and (shape[0] == 1 or len(shape) > (2 if result.reader.flat else 3))
    axis = result.trail.channel_axis
    return shape.index(1) if axis is None and spare else axis

"""A MONAI Compose in the place of `preprocess`.

What goes through MONAI's inverses is not the logits but each voxel's position. That tells where
every voxel of the scan lies in the network's input, at one cost for any number of classes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from medtta.data.io.volume import Axes, Shape, Volume
from medtta.data.preprocessing.pet import in_units
from medtta.data.preprocessing.pipelines.loading import is_reversed
from medtta.data.preprocessing.pipelines.steps import Move, run, steps_of
from medtta.data.preprocessing.prepared import ZERO, Interpolated, Prepared
from medtta.data.preprocessing.resizing import Batch, slices_at_once
from medtta.errors import InputError

_FITTED_VOXELS = 50_000


class Straightened(NamedTuple):
    """From a voxel of the network's input to the scan's voxel under it: `matrix @ v + offset`."""

    matrix: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class PipedScan(Prepared):
    positions: Tensor
    """(X, Y, Z, 3): each voxel's slice, row and column in `slices`; NaN if it was cropped."""
    to_scan: Straightened
    interpolated: Interpolated
    """The activation after which the user's own inference interpolates, if it does."""

    @property
    def is_only_turned(self) -> bool:
        return False

    def restore(self, batches: Iterable[Batch], outside: Tensor = ZERO) -> Iterator[Batch]:
        whole = None
        for indices, batch in batches:
            if whole is None:
                whole = torch.empty(1, batch.shape[1], len(self.slices), *batch.shape[2:])
            whole[0, :, indices] = batch.transpose(0, 1)
        assert whole is not None
        activation = self.interpolated
        if activation in ("softmax", "sigmoid"):
            whole = whole.softmax(1) if activation == "softmax" else whole.sigmoid_()
        positions = self.positions.permute(*self.axes.order, 3)
        size = torch.tensor(whole.shape[2:])
        mode = "nearest" if activation == "nothing" else "bilinear"
        beyond = outside.view(-1, 1, 1)
        step = slices_at_once(whole.shape[1] * self.shape[1] * self.shape[2])
        for numbers in torch.arange(len(positions)).split(step):
            at = positions[numbers]
            grid = ((2 * at.nan_to_num() + 1) / size - 1).flip(-1)
            part = grid_sample(whole, grid[None], mode, "border", align_corners=False)[0]
            if activation in ("softmax", "sigmoid"):
                part = part.clamp_(1e-30).log_() if activation == "softmax" else part.logit_(1e-7)
            yield numbers, part.transpose(0, 1).where(at[:, None, ..., 0].isfinite(), beyond)

    def image(self, slices: Tensor) -> np.ndarray:
        return Prepared.image(replace(self, interpolated="logits"), slices)

    def resampled(self, labels: np.ndarray) -> Tensor:
        shape = (len(self.slices), *self.slices.shape[2:])
        voxels = labels.astype(np.uint8)
        return torch.from_numpy(
            ndimage.affine_transform(voxels, *self.to_scan, shape, order=0, mode="grid-constant")
        )


class Pipeline:
    """`layout` names the result's axes as x, y and z. A 3D network takes them as they come."""

    def __init__(
        self,
        compose: Any,
        spatial_dims: int | None,
        layout: str | None = None,
        pet: str | None = None,
        interpolated: Interpolated = "logits",
    ) -> None:
        self._steps = list(steps_of(compose))
        self._layout = layout or ("xyz" if spatial_dims == 3 else None)
        if spatial_dims is None and layout is None:
            raise InputError("A pipeline needs `layout` where its network is not known.")
        self._pet, self._interpolated = pet, interpolated

    def prepare(self, volume: Volume) -> Prepared:
        try:
            image, loaded, moves = run(self._steps, in_units(volume, self._pet))
            if not (image.isfinite().all() and image.numel() and image.min() < image.max()):
                raise InputError(
                    "the pipeline turns the scan into a constant, NaN or nothing. Check that it "
                    "suits this scan's units."
                )
            positions = _positions(tuple(image.shape[1:]), moves)
        except InputError as error:
            raise InputError(f"{volume.path}: {error}") from error.__cause__
        if is_reversed(self._steps, volume):
            positions = positions.permute(*reversed(range(len(loaded))), -1)
        if len(loaded) == 2:
            image, positions = image[..., None], pad(positions, (0, 1))
            positions = positions[:, :, None]
        if positions.shape[:3] != volume.grid.shape:
            raise InputError(f"{volume.path}: the pipeline's loader changes the picture's size.")
        matrix, offset = _straightened(positions)
        along = linear_sum_assignment(-np.abs(matrix).T)[1].tolist()
        order = [2, 0, 1] if len(loaded) == 2 else self._order(volume, along)
        return PipedScan(
            image.permute(order[0] + 1, 0, order[1] + 1, order[2] + 1).cpu().contiguous(),
            volume.grid,
            Axes(tuple(along[axis] for axis in order)),
            positions=positions[..., order],
            to_scan=Straightened(matrix[:, order], offset),
            interpolated=self._interpolated,
        )

    def _order(self, volume: Volume, along: list[int]) -> list[int]:
        """A 2D network gets axial slices if the pipeline orients the scan, else the file's own."""
        if self._layout:
            return ["xyz".index(axis) for axis in self._layout]
        orients = any(type(step).__name__.startswith("Orientation") for step in self._steps)
        first = along.index(Axes.towards(volume.grid, "RAS").order[2] if orients else 2)
        return [first, *(axis for axis in range(3) if axis != first)]


def _positions(shape: Shape, moves: list[Move]) -> Tensor:
    """An inverse fills what was cropped with zeros, which a channel of ones gives away."""
    ramps = torch.meshgrid([torch.arange(float(length)) for length in shape], indexing="ij")
    maps = torch.stack([torch.ones(shape), *ramps])
    for move in reversed(moves):
        maps = move.undo(maps)
    covered = maps[0].where(maps[0] >= 0.5, torch.nan)
    return (maps[1:] / covered).movedim(0, -1)


def _straightened(positions: Tensor) -> Straightened:
    """Labels need the way there. MONAI's affine would not do: Transposed, for one, ignores it."""
    voxels = np.random.default_rng(0).integers(positions.shape[:3], size=(_FITTED_VOXELS, 3))
    places = positions.numpy()[tuple(voxels.T)].astype(float)
    kept = np.isfinite(places).all(1)
    if kept.sum() < 10:
        raise InputError("The pipeline crops away nearly all of the scan. Check its sizes.")
    # Again without the voxels that an inverse clamped to a border.
    for _ in range(3):
        centre, middle = voxels[kept].mean(0), places[kept].mean(0)
        forward = np.linalg.lstsq(voxels[kept] - centre, places[kept] - middle, rcond=1e-9)[0].T
        misfit = np.abs((voxels - centre) @ forward.T + middle - places).max(1)
        kept = misfit <= max(0.6, np.nanmedian(misfit))
    matrix = np.linalg.pinv(forward, 1e-6)
    return Straightened(matrix, centre - matrix @ middle)

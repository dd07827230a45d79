"""Linear resizing of (slices, channels, rows, columns), a few slices at a time.

It equals torch's `interpolate` with `align_corners=False`, which needs the whole volume at once.
"""

from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn.functional import interpolate

from medtta.data.io.volume import Shape

Batch = tuple[Tensor, Tensor]
"""Slice numbers, and those slices."""

_VALUES_AT_ONCE = 2**24


def resized(slices: Tensor, shape: Shape) -> Tensor:
    """Resize a volume that is already in memory."""
    if (len(slices), *slices.shape[2:]) == shape:
        return slices
    whole = slices.new_empty((shape[0], slices.shape[1], *shape[1:]))
    for indices, part in resized_batches([(torch.arange(len(slices)), slices)], len(slices), shape):
        whole[indices] = part
    return whole


def antialiased(slices: Tensor, shape: Shape, kind: bool | str) -> Tensor:
    """Resize as Pillow (True), scikit-image (gaussian) or MONAI's default (area) does."""
    if kind == "area":
        return interpolate(slices.transpose(0, 1)[None], shape, mode="area")[0].transpose(0, 1)
    if kind == "gaussian":
        shrinking = np.divide((len(slices), *slices.shape[2:]), shape)
        sigma = np.insert(((shrinking - 1) / 2).clip(0), 1, 0)
        return resized(torch.from_numpy(gaussian_filter(slices, sigma, mode="mirror")), shape)
    return resized(interpolate(slices, shape[1:], mode="bilinear", antialias=True), shape)


def resized_batches(batches: Iterable[Batch], count: int, shape: Shape) -> Iterator[Batch]:
    """Resize a volume of `count` slices that arrive in any order."""
    if count != shape[0]:
        batches = _across_slices(batches, count, shape[0])
    for indices, slices in batches:
        step = slices_at_once(slices.shape[1] * shape[1] * shape[2])
        for numbers, part in zip(indices.split(step), slices.split(step), strict=True):
            if part.shape[2:] != shape[1:]:
                part = interpolate(part, shape[1:], mode="bilinear", align_corners=False)
            yield numbers, part


def joined(batches: Iterable[Batch], count: int) -> Tensor:
    """All `count` slices, as (channels, slices, rows, columns)."""
    whole = torch.empty(0)
    for indices, batch in batches:
        if not whole.numel():
            whole = batch.new_empty(batch.shape[1], count, *batch.shape[2:])
        whole[:, indices] = batch.transpose(0, 1)
    return whole


def nearest(labels: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize the last three axes, taking the voxel under each new voxel's centre."""
    for axis, new in zip((-3, -2, -1), shape, strict=True):
        old = labels.shape[axis]
        labels = labels.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return labels


def slices_at_once(values_per_slice: int) -> int:
    return max(1, _VALUES_AT_ONCE // values_per_slice)


def _across_slices(batches: Iterable[Batch], count: int, wanted: int) -> Iterator[Batch]:
    """Blend each new slice from its two neighbours as soon as both have arrived."""
    position = ((np.arange(wanted) + 0.5) * count / wanted - 0.5).clip(0, count - 1)
    below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
    arrived, done = np.zeros(count, bool), np.zeros(wanted, bool)
    with TemporaryFile() as file:
        shelf = _Shelf(file)
        for indices, slices in batches:
            shelf.in_hand = dict(zip(indices.tolist(), slices, strict=True))
            arrived[indices.numpy()] = True
            ready = np.flatnonzero(arrived[below] & arrived[above] & ~done)
            step = slices_at_once(slices[0].numel())
            for start in range(0, len(ready), step):  # `split` would give one empty batch of none
                numbers = torch.from_numpy(ready[start : start + step])
                blended = slices.new_empty((len(numbers), *slices.shape[1:]))
                for new, out in zip(numbers.tolist(), blended, strict=True):
                    torch.lerp(shelf[below[new]], shelf[above[new]], position[new] % 1, out=out)
                yield numbers, blended
            done[ready] = True
            shelf.keep({*below[~done].tolist(), *above[~done].tolist()})


class _Shelf:
    """Slices that await a neighbour. They wait on disk: an interleaved stream leaves many."""

    def __init__(self, file: IO[bytes]) -> None:
        self.in_hand: dict[int, Tensor] = {}
        self._file = file
        self._offsets: dict[int, int] = {}
        self._free: list[int] = []

    def __getitem__(self, index: int) -> Tensor:
        if index in self.in_hand:
            return self.in_hand[index]
        self._file.seek(self._offsets[index])
        return torch.from_numpy(np.load(self._file))

    def keep(self, needed: set[int]) -> None:
        self._free += [self._offsets.pop(index) for index in self._offsets.keys() - needed]
        for index in self.in_hand.keys() & needed:
            reused = self._free.pop() if self._free else None
            self._offsets[index] = (
                self._file.seek(0, 2) if reused is None else self._file.seek(reused)
            )
            np.save(self._file, self.in_hand[index].contiguous().numpy())
        self.in_hand = {}

"""A segmentation on a grid, and writing it or any other image to a file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import permutations
from operator import ior
from pathlib import Path
from typing import Self

import numpy as np

from medtta.atomic import written_whole
from medtta.data.io.files import ITK, NIFTI, PICTURES, TIFF, stem_of, suffix_of
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.names import class_name, file_safe

_NEARLY_ALL = 0.9

_LOSSLESS = (*NIFTI, *ITK, ".png", *TIFF)


@dataclass(frozen=True, eq=False)
class Mask:
    """Integer labels, or structures that may overlap. `select` reads either kind."""

    stored: np.ndarray
    """Labels as (X, Y, Z); for overlapping structures, one bit each as (bytes, X, Y, Z)."""
    grid: Grid
    names: Mapping[int, str] = field(default_factory=dict)
    bits: tuple[int, ...] = ()
    """The label that each bit stands for, lowest bit first."""
    unlabelled: np.ndarray | None = None
    """Boolean (X, Y, Z): where nobody said what the voxels are. None if they are all labelled."""

    @classmethod
    def of_structures(
        cls,
        structures: Iterable[tuple[int, np.ndarray]],
        grid: Grid,
        names: Mapping[int, str] | None = None,
    ) -> Self:
        """Join (label, boolean array) pairs, holding only one unpacked at a time."""
        bits: list[int] = []
        planes: list[np.ndarray] = []
        for value, inside in structures:
            if value not in bits:
                bits.append(value)
            plane, bit = divmod(bits.index(value), 8)
            if plane == len(planes):
                planes.append(np.zeros_like(inside, dtype=np.uint8))
            planes[plane] |= inside.astype(np.uint8) << bit
        stored = np.stack(planes) if planes else np.zeros(grid.shape, np.uint8)
        return cls(stored, grid, names or {}, tuple(bits))

    @property
    def overlapping(self) -> bool:
        """Whether a voxel can belong to several structures."""
        return len(self.bits) > 1

    @property
    def nested(self) -> bool:
        """Whether one structure lies almost wholly within another."""
        if not self.overlapping:
            return False
        # Only shared voxels need comparing pair by pair, and they are usually few.
        seen, shared, sizes = self._nowhere(), self._nowhere(), {}
        for value in self.bits:
            inside = self.select(value)
            shared |= seen & inside
            seen |= inside
            sizes[value] = np.count_nonzero(inside)
        parts = {value: self.select(value)[shared] for value in self.bits}
        return any(
            np.count_nonzero(parts[inner] & parts[outer]) > _NEARLY_ALL * sizes[inner]
            for inner, outer in permutations(self.bits, 2)
        )

    @property
    def array(self) -> np.ndarray:
        """Labels as (X, Y, Z), or overlapping structures as 0 and 1 in (structures, X, Y, Z)."""
        if not self.overlapping:
            return self.flattened().stored
        return np.stack([self.select(value) for value in sorted(self.bits)]).view(np.uint8)

    def values(self) -> list[int]:
        """The labels that mark at least one voxel, in ascending order."""
        if self.bits:
            return sorted(value for value in self.bits if self.select(value).any())
        voxels = self.stored.ravel(order="K")
        return np.unique(voxels[voxels != 0]).tolist()

    def select(self, values: int | Iterable[int]) -> np.ndarray:
        """The voxels that carry any of these labels, as a boolean (X, Y, Z) array."""
        chosen = sorted(set(values)) if isinstance(values, Iterable) else [values]
        if not self.bits and len(chosen) > 2 and chosen[-1] - chosen[0] < len(chosen):
            return (self.stored >= chosen[0]) & (self.stored <= chosen[-1])  # an unbroken run
        return reduce(ior, map(self._select_one, chosen)) if chosen else self._nowhere()

    def _select_one(self, value: int) -> np.ndarray:
        if not self.bits:
            return self.stored == value
        if value not in self.bits:
            return self._nowhere()
        plane, bit = divmod(self.bits.index(value), 8)
        return (self.stored[plane] & (1 << bit)) != 0

    def _nowhere(self) -> np.ndarray:
        return np.zeros_like(self.stored[0] if self.bits else self.stored, dtype=bool)

    def ignoring(self, values: Iterable[int]) -> Self:
        """The mask without these labels, whose voxels are unlabelled instead."""
        values = list(values)
        names = {value: name for value, name in self.names.items() if value not in values}
        mask = replace(self, names=names)
        return (
            mask.unlabelled_at(marked) if values and (marked := self.select(values)).any() else mask
        )

    def unlabelled_at(self, voxels: np.ndarray) -> Self:
        """The mask with these voxels unlabelled too, and so in no structure."""
        unlabelled = voxels if self.unlabelled is None else voxels | self.unlabelled
        return replace(self, stored=self.stored * ~voxels, unlabelled=unlabelled)

    def flattened(self) -> Self:
        """One label for each voxel: where structures overlap, the highest."""
        if not self.bits:
            return self
        labels = np.zeros_like(self.stored[0], dtype=np.min_scalar_type(max(self.bits)))
        for value in sorted(self.bits):
            labels[self.select(value)] = value
        return replace(self, stored=labels, bits=())

    def save(self, path: str | Path) -> list[Path]:
        """Write in the format that the suffix names, and return the files written.

        Overlapping structures go to `<stem>_<structure><suffix>` each.
        """
        files = self.files(path)
        if self.overlapping:
            for value, file in zip(sorted(self.bits), files, strict=True):
                write_image(self.select(value).view(np.uint8), self.grid, file)
        else:
            labels = self.array
            write_image(
                labels.astype(np.min_scalar_type(int(labels.max())), copy=False), self.grid, path
            )
        return files

    def files(self, path: str | Path) -> list[Path]:
        """The files that `save` writes."""
        if not self.overlapping:
            return [Path(path)]
        names = (self.names.get(value, class_name(value)) for value in sorted(self.bits))
        return [structure_path(Path(path), name) for name in names]


def structure_path(path: Path, structure: str) -> Path:
    """Where `Mask.save(path)` puts one of several overlapping structures."""
    stem = stem_of(path)
    return path.with_name(f"{stem}_{file_safe(structure)}{path.name.removeprefix(stem)}")


def write_image(array: np.ndarray, grid: Grid, path: str | Path) -> None:
    """Write (X, Y, Z) or (channels, X, Y, Z) voxels unscaled, in the format of the suffix."""
    path = Path(path)
    suffix = suffix_of(path)
    if suffix not in _LOSSLESS:
        raise InputError(f"{path}: cannot write this format. Use one of {', '.join(_LOSSLESS)}.")
    channels = array[None] if array.ndim == 3 else array
    with written_whole(path) as scratch:
        if suffix in NIFTI:
            from medtta.data.io.nifti import write_nifti

            write_nifti(channels, grid, scratch)
        elif suffix in ITK:
            from medtta.data.io.itk import write_itk

            write_itk(channels, grid, scratch)
        else:
            from medtta.data.io.pictures import write_picture

            write_picture(channels, scratch)


def map_suffix(mask_suffix: str) -> str:
    """The format for a scan's probability and entropy maps, which pictures cannot hold."""
    return ".nii.gz" if mask_suffix in PICTURES else mask_suffix

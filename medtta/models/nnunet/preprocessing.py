"""nnU-Net's own preprocessing, and its way back, a few slices at a time."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor

from medtta.data.io.formats.checks import MOST_VALUES
from medtta.data.io.volume import Axes, Grid, Volume
from medtta.data.preprocessing.legend import Legend
from medtta.data.preprocessing.pet import warn_unless_suv
from medtta.data.preprocessing.prepared import Prepared
from medtta.data.preprocessing.resizing import Batch, nearest, resized_batches
from medtta.errors import InputError

log = logging.getLogger(__name__)

PICTURE_SPACING = (999.0, 1.0, 1.0)  # As nnU-Net's reader of 2D images reports it.
_AS_STORED = Axes((2, 1, 0))
_MILLIMETRES = {1: 1000, 3: 0.001}  # in NIfTI's metre and micrometre


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedScan(Prepared):
    """A scan that nnU-Net cropped to `box` and resampled."""

    coarse_axis: int | None
    """The axis of thick slices, along which nnU-Net repeats voxels and does not blend them."""

    def _resized(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        count, shape = len(self.slices), self.cropped_shape
        if self.coarse_axis is None:
            return resized_batches(batches, count, shape)
        axis = self.coarse_axis
        old = np.arange((count, *self.slices.shape[2:])[axis]).reshape(1, 1, -1)
        origins = torch.from_numpy(nearest(old, (1, 1, shape[axis])).ravel())
        if axis == 0:
            return _repeated(resized_batches(batches, count, (count, *shape[1:])), origins)
        repeated = ((indices, part.index_select(axis + 1, origins)) for indices, part in batches)
        return resized_batches(repeated, count, shape)


def _repeated(batches: Iterable[Batch], origins: Tensor) -> Iterator[Batch]:
    for indices, slices in batches:
        for index, plane in zip(indices, slices, strict=True):
            copies = torch.nonzero(origins == index).ravel()
            if len(copies):
                yield copies, plane.expand(len(copies), *plane.shape)


class PlannedPreprocess:
    """Stands in for a config's `preprocess`."""

    def __init__(
        self,
        plans: PlansManager,
        configuration: ConfigurationManager,
        dataset: dict[str, Any],
        orientation: str | None,
    ) -> None:
        self.plans, self.configuration, self.dataset = plans, configuration, dataset
        self.labels = plans.get_label_manager(dataset)
        self.channels = len(dataset.get("channel_names") or dataset["modality"])
        self._orientation = orientation
        self._stored_orientations: set[str] = set()

    def prepare(self, volume: Volume) -> Prepared:
        order = self._reader_axes(volume)
        spacing = self._reader_steps(volume.grid, order)[list(order.order)].tolist()
        if self.plans.plans["image_reader_writer"] == "NaturalImage2DIO":
            spacing = list(PICTURE_SPACING)
        forward = self.plans.transpose_forward
        axes = Axes(tuple(order.order[axis] for axis in forward), order.flipped)
        original = [spacing[axis] for axis in forward]
        planned = [original[0], *self.configuration.spacing][-3:]
        self._check(volume, np.prod(original) / np.prod(planned))
        preprocessor = self.configuration.preprocessor_class(verbose=False)
        data, _, properties = preprocessor.run_case_npy(
            order.apply(volume.array),
            None,
            {"spacing": spacing},
            self.plans,
            self.configuration,
            self.dataset,
        )
        regions = self.labels.foreground_regions if self.labels.has_regions else []
        return PlannedScan(
            torch.as_tensor(data, dtype=torch.float32).transpose(0, 1).contiguous(),
            volume.grid,
            axes,
            legend=Legend(
                drawn=tuple(self.labels.regions_class_order) if regions else (),
                regions=tuple(tuple(np.atleast_1d(region).tolist()) for region in regions),
                order=tuple(range(len(regions))),
            ),
            box=tuple(slice(*map(int, ends)) for ends in properties["bbox_used_for_cropping"]),
            coarse_axis=self._coarse_axis(planned, original),
            ignored=() if self.labels.ignore_label is None else (self.labels.ignore_label,),
        )

    def _reader_axes(self, volume: Volume) -> Axes:
        """nnU-Net's readers give z, y, x of the file, or of its reoriented copy."""
        turned = Axes((0, 1, 2))
        placed = volume.grid.oriented and not volume.pictures
        if self._orientation is None and placed:
            self._note_orientation(volume)
        elif self._orientation not in (None, "native") and not volume.pictures:
            if not placed:
                raise InputError(
                    f"{volume.path}: the header has no orientation, so the scan cannot be turned "
                    f"to {self._orientation}. Repair the header or, if the voxels are stored as "
                    "in training, set `orientation: native` under `model`."
                )
            turned = Axes.towards(volume.grid, str(self._orientation))
        return Axes(turned.order[::-1], turned.flipped)

    def _reader_steps(self, grid: Grid, order: Axes) -> np.ndarray:
        """nnU-Net's readers take a NIfTI's spacing from pixdim, whatever its sform says."""
        header = grid.nifti_geometry
        if header is None:
            return grid.steps
        reader = self.plans.plans["image_reader_writer"]
        steps = np.abs(header["pixdim"][1:4]).astype(float)
        if reader == "NibabelIOWithReorient" and order != _AS_STORED:
            # nibabel rewrites pixdim when it turns a scan.
            steps = np.linalg.norm(header.get_best_affine()[:3, :3], axis=0)
        steps *= _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1)
        return np.where(steps > 0, steps, grid.steps)

    def _note_orientation(self, volume: Volume) -> None:
        if volume.grid.orientation not in self._stored_orientations:
            self._stored_orientations.add(volume.grid.orientation)
            log.warning(
                "%s: is stored as %s and, as in nnU-Net, reaches the network that way. Masks are "
                "wrong unless the training scans were stored alike. Set `orientation` under "
                "`model` to theirs.",
                volume.path,
                volume.grid.orientation,
            )

    def _check(self, volume: Volume, growth: float) -> None:
        warn_unless_suv(volume, "Convert it to SUV first if this nnU-Net's training scans were.")
        if len(volume.array) != self.channels:
            raise InputError(
                f"{volume.path}: has {len(volume.array)} channel(s), but this nnU-Net takes "
                f"{self.channels}. Give one file for each, named _0000, _0001 and so on."
            )
        if volume.array.size * growth > MOST_VALUES:
            raise InputError(
                f"{volume.path}: resampling {volume.grid} to the plans' spacing gives over "
                f"{MOST_VALUES:,} voxels, the limit. Check the header's units."
            )

    def _coarse_axis(self, planned: list[float], original: list[float]) -> int | None:
        settings = self.configuration.configuration["resampling_fn_probabilities_kwargs"]
        separate, axis = determine_do_sep_z_and_axis(
            settings.get("force_separate_z"), planned, original
        )
        return int(axis) if separate and not settings.get("order_z") else None

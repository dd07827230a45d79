"""A scan as the network takes it, with the way back to the scan's own grid."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from medtta.data.io.mask import Mask
from medtta.data.io.volume import Axes, Grid, Shape
from medtta.data.preprocessing.resizing import Batch, nearest, resized_batches
from medtta.errors import InputError


@dataclass(frozen=True, eq=False)
class Prepared:
    slices: Tensor
    """float32 (slices, channels, rows, columns)."""
    grid: Grid
    axes: Axes
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Padding on the left, right, top and bottom."""
    painted: tuple[int, ...] = ()
    """For sigmoid channels that make one label map: the label that each paints, in turn."""

    @property
    def shape(self) -> Shape:
        """The scan's own size, in the network's axis order."""
        return tuple(self.grid.shape[axis] for axis in self.axes.order)

    def restore(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Undo padding and resizing, holding only a few slices at a time."""
        left, right, top, bottom = self.margins
        rows, columns = self.slices.shape[2:]
        inside = (..., slice(top, rows - bottom), slice(left, columns - right))
        cropped = ((indices, batch[inside]) for indices, batch in batches)
        return resized_batches(cropped, len(self.slices), self.shape)

    def on_grid(self, array: np.ndarray) -> np.ndarray:
        """View restored (..., slices, rows, columns) as the scan's (..., X, Y, Z)."""
        return self.axes.undo(array)

    def image(self, slices: Tensor) -> np.ndarray:
        """Bring a tensor that is laid out like `slices` back to (channels, X, Y, Z)."""
        whole = torch.zeros((slices.shape[1], *self.shape))
        for indices, part in self.restore([(torch.arange(len(slices)), slices.float().cpu())]):
            whole[:, indices] = part.transpose(0, 1)
        return self.on_grid(whole.numpy())

    def targets(self, mask: Mask, kind: str, channels: int) -> Tensor:
        """A label on the scan's grid, as uint8 targets for the slices.

        Softmax: (slices, 1, rows, columns) of labels. Sigmoid: channel c is 1 on label c + 1.
        """
        highest = channels - 1 if kind == "softmax" else channels
        if (found := max(mask.values(), default=0)) > highest:
            raise InputError(
                f"A label holds the value {found}, but the network's classes end at {highest}. "
                "Renumber the labels with the site's `label_map`."
            )
        if kind == "softmax":
            planes = [self.resampled(mask.flattened().array)]
        else:
            planes = [self.resampled(mask.select(value)) for value in range(1, channels + 1)]
        return torch.stack(planes, dim=1)

    def resampled(self, labels: np.ndarray) -> Tensor:
        """(X, Y, Z) labels as uint8 (slices, rows, columns)."""
        left, right, top, bottom = self.margins
        count, _, rows, columns = self.slices.shape
        shape = (count, rows - top - bottom, columns - left - right)
        small = nearest(self.axes.apply(labels), shape)
        return pad(torch.from_numpy(small.astype(np.uint8)), self.margins)

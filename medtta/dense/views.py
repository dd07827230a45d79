"""Other views of a batch, in the slice plane, and predictions on them with the geometry undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from medtta.models.outputs import Output


@dataclass(frozen=True)
class View:
    """A batch magnified about its centre, at the same size, and perhaps mirrored left to right."""

    zoom: float = 1.0
    mirrored: bool = False

    def apply(self, batch: Tensor) -> Tensor:
        return _magnify(batch.flip(-1) if self.mirrored else batch, self.zoom)

    def undo(self, maps: Tensor) -> Tensor:
        return _magnify(maps.flip(-1) if self.mirrored else maps, 1 / self.zoom)

    def covers(self, batch: Tensor) -> Tensor:
        """(H, W): which pixels this view still shows. Zooming in loses the border."""
        rows, columns = (
            ((torch.arange(n, device=batch.device) + 0.5) * 2 / n - 1).abs() * self.zoom <= 1
            for n in batch.shape[-2:]
        )
        return rows[:, None] & columns


def standard_views(flips: bool) -> list[View]:
    """Mirroring swaps left and right structures, so it is for the user to allow."""
    zooms = [View(0.8), View(1.25)]
    return [*zooms, View(mirrored=True)] if flips else zooms


def average_over_views(
    predict: Callable[[Tensor], Tensor],
    output: Output,
    batch: Tensor,
    logits: Tensor,
    views: Sequence[View],
) -> Tensor:
    """Average the (B, G, C, ...) probabilities of `logits` with those from each view of `batch`."""
    total, count = output.choices(logits), torch.ones(batch.shape[-2:], device=batch.device)
    for view in views:
        shown = view.covers(batch)
        total += output.choices(view.undo(predict(view.apply(batch)))) * shown
        count += shown
    return total / count


def _magnify(batch: Tensor, zoom: float) -> Tensor:
    if zoom == 1:
        return batch
    planes = batch.flatten(0, -3)[None]
    transform = torch.eye(2, 3, device=batch.device)[None] / zoom
    grid = functional.affine_grid(transform, list(planes.shape), align_corners=False)
    moved = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return moved.view(batch.shape)

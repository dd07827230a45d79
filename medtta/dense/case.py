"""One scan as a network reads it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from medtta.dense.windows import Batches, Slices

_SAMPLED_WINDOWS = 16


@dataclass(frozen=True)
class Case:
    """The volume stays where the caller keeps it; only batches go to the network's device."""

    volume: Tensor  # (S, C, H, W)
    windows: Slices
    batches: list[Tensor]  # of window indices, in stream order
    device: torch.device

    def inputs(self, indices: Tensor) -> Tensor:
        return self.to_device(self.windows.inputs(self.volume, indices))

    def image(self) -> Tensor:
        """The whole volume, with the intensities that the network is given."""
        return self.volume

    def predictions(self, predict: Callable[[Tensor], Tensor]) -> Batches:
        """Stream the batches through `predict`, and yield the logits of whole slices."""
        return self.windows.assemble((batch, predict(self.inputs(batch))) for batch in self.batches)

    def sample(self, spatial_dims: int) -> list[Tensor]:
        """Batches of a few windows spread through the case, enough to measure its statistics."""
        return list(self.windows.spread(_SAMPLED_WINDOWS).split(8 if spatial_dims == 2 else 1))

    def to_device(self, batch: Tensor) -> Tensor:
        if self.device.type == "cuda" and batch.is_cpu and not batch.requires_grad:
            return batch.contiguous().pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)

    def voxel_sample(self, most: int = 2**18) -> Tensor:
        """(C, N) values from a regular lattice of about `most` voxels, or from all of them."""
        stride = self.lattice_stride(most)
        return self.volume[..., ::stride, ::stride].transpose(0, 1).flatten(1)

    def lattice_stride(self, most: int) -> int:
        return max(1, round((self.volume[:, 0].numel() / most) ** 0.5))

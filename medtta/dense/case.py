"""One scan as a network reads it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medtta.dense.windows import Slices


@dataclass(frozen=True)
class Case:
    """The volume stays where the caller keeps it; only batches go to the network's device."""

    volume: Tensor  # (S, C, H, W)
    windows: Slices
    batches: list[Tensor]  # of window indices, in stream order
    device: torch.device

    def inputs(self, indices: Tensor) -> Tensor:
        return self.to_device(self.windows.inputs(self.volume, indices))

    def to_device(self, batch: Tensor) -> Tensor:
        if self.device.type == "cuda" and batch.is_cpu and not batch.requires_grad:
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)

    def voxel_sample(self, most: int = 2**18) -> Tensor:
        """(C, N) values from a regular lattice of about `most` voxels, or from all of them."""
        stride = max(1, round((self.volume[:, 0].numel() / most) ** 0.5))
        return self.volume[..., ::stride, ::stride].transpose(0, 1).flatten(1)

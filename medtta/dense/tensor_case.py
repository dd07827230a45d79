"""One scan as a network reads it, and what is kept of its logits as they stream past."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from medtta.dense.windows import Batches, Slices
from medtta.models.outputs import Output

Predict = Callable[[Tensor], Tensor]

_SAMPLED_WINDOWS = 16
_FEWEST_SLICES = 4
_LEAST_LOG = -60.0
_MOST_KEPT = 2**25  # logits; a larger case is computed a second time instead


@dataclass(frozen=True)
class TensorCase:
    """The volume stays where the caller keeps it; only batches go to the network's device."""

    volume: Tensor  # (S, C, H, W)
    windows: Slices
    batches: list[Tensor]  # of window indices, in stream order
    device: torch.device

    @property
    def is_picture(self) -> bool:
        """Whether it has too few slices to be a sample of a scanner's statistics."""
        return self.volume[:, 0, ..., 0, 0].numel() < _FEWEST_SLICES

    def is_large(self, output: Output) -> bool:
        """Whether its logits are too many to hold."""
        return self.volume[:, 0].numel() * output.channels > _MOST_KEPT

    def inputs(self, indices: Tensor) -> Tensor:
        return self.to_device(self.windows.inputs(self.volume, indices))

    def image(self) -> Tensor:
        """The whole volume, with the intensities that the network is given."""
        return self.volume

    def predictions(self, predict: Predict) -> Batches:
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


class Counts(NamedTuple):
    decisions: Tensor
    sums: Tensor  # Σp, Σp·m and Σm, each (G, C), in float64 so that voxels count exactly
    total: Tensor  # finite only if all the logits were
    changed: Tensor | None = None  # the decisions that post-processing overruled, if any


class Tally:
    """A case's decisions, and the sums behind their soft Dice."""

    def __init__(self, slices: int, output: Output) -> None:
        self._slices = slices
        self.output = output
        self.counts = Counts(torch.empty(0), torch.zeros(()), torch.zeros(()))
        self._sureness = torch.empty(0)  # of each decision in 255ths, for `_finish`

    @property
    def decisions(self) -> Tensor:
        return self.counts.decisions

    def counting(self, batches: Batches) -> Batches:
        for indices, logits in batches:
            self._count(indices, logits)
            yield indices, logits
        if self.output.finish:
            self._finish(self.output.finish(self.decisions.cpu()).to(self.decisions.device))

    def _count(self, indices: Tensor, logits: Tensor) -> None:
        decided, sureness, mass, checksum = self._read(logits)
        decisions, sums, total, _ = self.counts
        if not len(decisions):
            decisions = decided.new_empty(self._slices, *decided.shape[1:])
            self._sureness = torch.empty_like(decisions) if self.output.finish else self._sureness
        decisions[indices] = decided
        if self.output.finish:
            self._sureness[indices] = (255 * sureness).nan_to_num().round().to(torch.uint8)
        sums = sums + torch.stack([mass, *self._drawn(decided, sureness)])
        self.counts = Counts(decisions, sums, total + checksum)

    def _drawn(self, decisions: Tensor, sureness: Tensor) -> tuple[Tensor, Tensor]:
        """Σp·m and Σm."""
        chosen, classes = (x.transpose(0, 1).flatten(1) for x in (sureness, decisions))
        drawn = [
            [own.bincount(weights, self.output.classes) for weights in (likeliest.double(), None)]
            for own, likeliest in zip(classes, chosen, strict=True)
        ]
        shared, size = (torch.stack(sums).double() for sums in zip(*drawn, strict=True))
        return shared, size

    def _finish(self, finished: Tensor) -> None:
        """A voxel that post-processing overrules is as sure of its new class as of its old one."""
        decisions, sums, total, _ = self.counts
        changed = finished != decisions
        for index in changed.flatten(1).any(1).nonzero().tolist():
            sureness = self._sureness[index] / 255
            new, old = (torch.stack(self._drawn(x[index], sureness)) for x in (finished, decisions))
            sums = sums + (new - old)[[0, 0, 1]]
        self._sureness = torch.empty(0)
        if changed.any():
            # Rounding must leave no probability on a structure that is gone.
            sums[1] = sums[1].clamp_min(0).minimum(sums[2])
            self.counts = Counts(finished, sums, total, changed)

    def _read(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each pixel's class and its probability, each class's summed probability, and a total."""
        scores = self.output.structure_scores(logits)
        top, taken = scores.max(2, keepdim=True)
        gaps = scores - top
        total = gaps.sum()
        # The clamp spares the CPU subnormal numbers, on which softmax is many times slower.
        odds = gaps.clamp_min_(_LEAST_LOG).exp_()
        highest = odds.sum(2, keepdim=True).reciprocal_()
        mass = odds.mul_(highest).flatten(3).sum((0, 3))
        return taken[:, :, 0].to(torch.uint8), highest[:, :, 0], mass, total

    @cached_property
    def finite(self) -> bool:
        """Asked once, at the end, since each check makes the host wait for the device."""
        return bool(self.counts.total.isfinite())

    def soft_dice(self) -> Tensor:
        """2·Σ(p·m) / (Σp + Σm) for each structure's probabilities p and mask m, as (G, C − 1)."""
        mass, shared, size = self.counts.sums[..., 1:].cpu()
        return (2 * shared / (mass + size)).float()

    def areas(self) -> Tensor:
        """The voxel count of each structure, as (G, C − 1)."""
        return self.counts.sums[2, :, 1:].long().cpu()


class HeldLogits(Tally):
    """A tally whose logits can be streamed again: kept if small, or else made anew.

    Where `predictions` learns, `bookmark` gives the way back to before it did. Where the `counts`
    are known already, nothing is predicted until the logits themselves are wanted.
    """

    def __init__(
        self,
        case: TensorCase,
        output: Output,
        predictions: Callable[[], Batches],
        bookmark: Callable[[], Callable[[], None]] | None = None,
        counts: Counts | None = None,
    ) -> None:
        super().__init__(len(case.volume), output)
        small = not case.is_large(output)
        self._rewind = bookmark() if bookmark and not small else None
        self._predictions = predictions
        self._kept: list[tuple[Tensor, Tensor]] = []
        if counts:
            self.counts = counts
        else:
            self._kept = [batch for batch in self.counting(predictions()) if small]

    def __iter__(self) -> Batches:
        if self._kept:
            return iter(self._kept)
        if self._rewind:
            self._rewind()
        return self._predictions()

"""Per-channel means and variances, and the ways that they combine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """Means and biased variances, shaped (channels,) or (samples, channels)."""

    mean: Tensor
    var: Tensor

    @classmethod
    def of_samples(cls, x: Tensor) -> "Moments":
        """The moments of each sample and channel of (B, C, ...), in float32."""
        return cls(*_SampleMoments.apply(x if x.dim() > 2 else x[..., None]))

    @classmethod
    def joined(cls, parts: Sequence["Moments"]) -> "Moments":
        """All the parts' samples, one after another."""
        return cls(*(torch.vstack(values) for values in zip(*parts, strict=True)))

    def pooled(self) -> "Moments":
        """The moments of all samples taken together."""
        return Moments(self.mean.mean(0), self.var.mean(0) + self.mean.var(0, correction=0))

    def grouped(self, groups: int | None) -> "Moments":
        """Give each channel the moments of its group, as group norm sees them."""
        channels = self.mean.shape[-1]
        if groups is None or groups == channels:
            return self
        members = Moments(*(value.unflatten(-1, (groups, -1)).movedim(-1, 0) for value in self))
        size = channels // groups
        return Moments(*(value.repeat_interleave(size, -1) for value in members.pooled()))

    def mixed(self, other: "Moments", share: Tensor | float) -> "Moments":
        """The moments of a population that takes `share` of its samples from `other`."""
        between = share * (1 - share) * (other.mean - self.mean).square()
        return Moments(self.mean.lerp(other.mean, share), self.var.lerp(other.var, share) + between)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Shape (C,) or (B, C) values to broadcast over `like`."""
    return values.to(like.dtype).reshape(-1, like.shape[1], *[1] * (like.dim() - 2))


class _SampleMoments(torch.autograd.Function):
    """Several times as fast as `torch.var_mean` on channels-last maps, with a one-pass gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        space = tuple(range(2, x.dim()))
        dtype = torch.promote_types(x.dtype, torch.float32)
        mean = x.mean(space, dtype=dtype)
        ctx.save_for_backward(x, mean)
        return mean, (x - per_channel(mean, x)).square_().mean(space, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor, var_grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        positions = x[0, 0].numel()
        slope = 2 * var_grad / positions
        offset = mean_grad / positions - slope * mean
        return (x * per_channel(slope, x)).add_(per_channel(offset, x))

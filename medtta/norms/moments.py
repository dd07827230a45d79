"""Per-channel means and variances, and the ways that they combine."""

import math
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
        mean = self.mean.mean(0)
        return Moments(mean, (self.var + (self.mean - mean).square()).mean(0))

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

    def normalise(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        scale = weight * torch.rsqrt(self.var + eps)
        return scale_and_shift(x, scale, bias - self.mean * scale)


class _SampleMoments(torch.autograd.Function):
    """Several times as fast as `torch.var_mean` on channels-last maps, with a one-pass gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = as_rows(x)
        # Given float32 running statistics, batch norm's kernel answers in float32 for any input.
        unused = x.new_zeros(rows.shape[2], dtype=torch.promote_types(x.dtype, torch.float32))
        columns = [torch.batch_norm_update_stats(sample, unused, unused, 0.0) for sample in rows]
        mean, var = (
            torch.stack(values).view(len(x), -1, x.shape[1]).transpose(0, 1)
            for values in zip(*columns, strict=True)
        )
        mean, var = Moments(mean, var).pooled()
        ctx.save_for_backward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor, var_grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        positions = x[0, 0].numel()
        slope = 2 * var_grad / positions
        return scale_and_shift(x, slope, mean_grad / positions - slope * mean)


_WIDTH = 127  # rows come out up to twice as wide


def as_rows(x: Tensor) -> Tensor:
    """View (B, C, ...) as (B, rows, k·C), with k pixels side by side in a row.

    CPU kernels vectorise along a row, and a few channels alone are several times too narrow.
    """
    channels, pixels = x.shape[1], x[0, 0].numel()
    last = x.movedim(1, -1)
    abreast = (
        math.gcd(pixels, 2 ** (_WIDTH // channels).bit_length()) if last.is_contiguous() else 1
    )
    return last.reshape(len(x), -1, abreast * channels)


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x·scale + shift in one pass, for (C,) or (B, C) values."""
    rows, channels = as_rows(x), x.shape[1]
    scale, shift = (
        value.to(x.dtype).reshape(-1, 1, channels).repeat(1, 1, rows.shape[2] // channels)
        for value in (scale, shift)
    )
    return torch.addcmul(shift, rows, scale).reshape(x.movedim(1, -1).shape).movedim(-1, 1)

"""Simulated scanner shifts. Each changes a batch as one scan, and keeps its mean and deviation."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional

from medtta.dense.pixels import uniform


def bias_field(batch: Tensor, generator: Generator, side: int = 4) -> Tensor:
    """A smooth gain, as from a receive coil, between `side` × `side` knots."""
    knots = torch.randn(1, 1, side, side, generator=generator) * _between(0.2, 0.6, generator)
    field = functional.interpolate(knots, batch.shape[-2:], mode="bicubic")[0, 0].exp()
    return rescaled(_from_zero(batch) * field.to(batch), batch)


def gamma(batch: Tensor, generator: Generator) -> Tensor:
    return rescaled(_from_zero(batch) ** 2 ** _between(-1, 1, generator), batch)


def noise(batch: Tensor, generator: Generator) -> Tensor:
    normal = torch.special.ndtri(uniform(batch.shape, generator, batch.device).clamp_min(1e-6))
    return rescaled(batch + normal * batch.std() * _between(0.05, 0.4, generator), batch)


def resolution(batch: Tensor, generator: Generator) -> Tensor:
    """Coarser pixels, resampled to the same grid."""
    factor = _between(1.2, 2.5, generator)
    size = batch.shape[-2:]
    coarse = [max(1, round(n / factor)) for n in size]
    planes = functional.interpolate(batch.flatten(0, -3)[None], coarse, mode="area")
    return rescaled(functional.interpolate(planes, size, mode="bilinear").view(batch.shape), batch)


SHIFTS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "bias_field": bias_field,
    "gamma": gamma,
    "resolution": resolution,
    "noise": noise,
}


def random_shift(batch: Tensor, generator: Generator) -> Tensor:
    """Apply each shift with probability one half, and at least one of them."""
    chosen = int(torch.randint(1, 2 ** len(SHIFTS), (), generator=generator))
    for bit, shift in enumerate(SHIFTS.values()):
        if chosen >> bit & 1:
            batch = shift(batch, generator)
    return batch


def _between(low: float, high: float, generator: Generator) -> float:
    return low + (high - low) * float(torch.rand((), generator=generator))


def _from_zero(batch: Tensor) -> Tensor:
    return batch - batch.amin([0, *range(2, batch.dim())], keepdim=True)


def rescaled(shifted: Tensor, like: Tensor) -> Tensor:
    axes = [0, *range(2, like.dim())]
    std, mean = torch.std_mean(shifted, axes, keepdim=True)
    like_std, like_mean = torch.std_mean(like, axes, keepdim=True)
    return (shifted - mean) / std.clamp_min(1e-8) * like_std + like_mean

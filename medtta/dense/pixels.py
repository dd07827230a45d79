"""Sampling and averaging over pixels. Choices are shaped (B, G, C, ...): see `Output`."""

from typing import NamedTuple

import torch
from torch import Tensor


def entropy(log_p: Tensor, dim: int = 2) -> Tensor:
    """−Σ p·ln p over the class axis, in nats."""
    return -(log_p.exp() * log_p).sum(dim)


def masked_mean(values: Tensor, keep: Tensor) -> Tensor:
    """The mean of the kept values; zero, with zero gradient, where none is kept."""
    return (values * keep).sum() / keep.sum().clamp_min(1)


def resized(maps: Tensor, like: Tensor) -> Tensor:
    """Interpolate (B, C, ...) maps to the spatial size of `like`."""
    if maps.shape[2:] == like.shape[2:]:
        return maps
    mode = "bilinear" if maps.dim() == 4 else "trilinear"
    return torch.nn.functional.interpolate(maps, like.shape[2:], mode=mode)


def uniform(shape: torch.Size, generator: torch.Generator, device: torch.device) -> Tensor:
    """Draw on the device from a CPU generator, whose state can be saved on any machine."""
    seed = int(torch.randint(2**62, (), generator=generator))
    return torch.rand(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


class Pixels(NamedTuple):
    """Up to P pixels for each choice and predicted class. Unfilled places are not `present`."""

    features: Tensor  # (G, C, P, D)
    log_p: Tensor  # (G, C, P, C)
    present: Tensor  # (G, C, P)


def sample_by_class(
    log_p: Tensor, features: Tensor, count: int, generator: torch.Generator
) -> Pixels:
    """Draw up to `count` pixels of each predicted class, so that background cannot flood the rest.

    `features` is (B, D, ...), at the resolution of `log_p` or coarser.
    """
    batch, groups, classes, *space = log_p.shape
    predicted = log_p.detach().max(2).indices.transpose(0, 1).flatten(1)
    lots = uniform(predicted.shape, generator, log_p.device)
    count = min(count, predicted.shape[1])
    draws = [lots.masked_fill(predicted != c, -1).topk(count, sorted=False) for c in range(classes)]
    present = torch.stack([draw.values >= 0 for draw in draws], 1)
    drawn = torch.stack([draw.indices for draw in draws], 1)
    sample, *position = torch.unravel_index(drawn, (batch, *space))
    sizes = zip(position, features.shape[2:], space, strict=True)
    nearest = [index * coarse // fine for index, coarse, fine in sizes]
    group = torch.arange(groups, device=log_p.device).view(-1, 1, 1)
    return Pixels(
        features.movedim(1, -1)[sample, *nearest].float(),
        log_p.movedim(2, -1)[sample, group, *position],
        present,
    )

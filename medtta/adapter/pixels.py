"""Pixels as samples: averaging, drawing and remembering them.

Choices are shaped (B, G, C, ...): see `Output`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from medtta.quality.perturbations import uniform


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


class PixelBank(nn.Module):
    """Holds at most `capacity` features and predictions for each choice and predicted class.

    With `entropy_filter`, the lowest-entropy entries ever seen stay; without it, the newest.
    """

    features: Tensor  # (G, C, capacity, D)
    probabilities: Tensor  # (G, C, capacity, C)
    rank: Tensor  # (G, C, capacity): entropy or age; infinite where the place is empty

    def __init__(self, capacity: int, entropy_filter: bool = True) -> None:
        super().__init__()
        self.capacity = capacity
        self.entropy_filter = entropy_filter
        for name in ("features", "probabilities", "rank"):
            self.register_buffer(name, torch.empty(0))

    def stored_fields(self) -> dict[str, Tensor]:
        return {
            "bank.features": self.features,
            "bank.probabilities": self.probabilities,
            "bank.rank": self.rank,
        }

    @property
    def filled(self) -> Tensor:
        return self.rank.isfinite()

    @torch.no_grad()
    def add(self, pixels: Pixels) -> None:
        if not self.rank.numel():
            self._allocate(pixels)
        if self.entropy_filter:
            held, arriving = self.rank, entropy(pixels.log_p, -1)
        else:
            held, arriving = self.rank + 1, torch.zeros_like(pixels.log_p[..., 0])
        ranks = torch.cat([held, arriving.masked_fill(~pixels.present, torch.inf)], 2)
        self.rank, kept = ranks.topk(self.capacity, largest=False)
        for store, new in (
            (self.features, pixels.features),
            (self.probabilities, pixels.log_p.exp()),
        ):
            torch.take_along_dim(torch.cat([store, new], 2), kept[..., None], 2, out=store)

    def prototypes(self, of_unit_features: bool = False) -> tuple[Tensor, Tensor]:
        """Each class's mean feature as a unit vector (G, C, D), and whether it has one (G, C)."""
        features = normalize(self.features, dim=-1) if of_unit_features else self.features
        total = (features * self.filled[..., None]).sum(2)
        return normalize(total, dim=-1), self.filled.any(2)

    @torch.no_grad()
    def nearest(self, features: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """For (G, N, D) features, the `count` most similar entries of any class.

        Returns their cosines (G, N, K), predictions (G, N, K, C), and whether each exists.
        """
        entries = normalize(self.features.flatten(1, 2), dim=-1)
        cosines = normalize(features, dim=-1) @ entries.mT
        cosines.masked_fill_(~self.filled.flatten(1)[:, None], -2)
        cosines, index = cosines.topk(min(count, entries.shape[1]))
        group = torch.arange(len(index), device=index.device).view(-1, 1, 1)
        return cosines, self.probabilities.flatten(1, 2)[group, index], cosines > -2

    def _allocate(self, pixels: Pixels) -> None:
        places = (*pixels.present.shape[:2], self.capacity)
        self.features = pixels.features.new_zeros(*places, pixels.features.shape[-1])
        self.probabilities = pixels.log_p.new_zeros(*places, pixels.log_p.shape[-1])
        self.rank = pixels.log_p.new_full(places, torch.inf)

"""A bounded memory of pixels, class by class."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from medtta.dense.pixels import Pixels, entropy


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

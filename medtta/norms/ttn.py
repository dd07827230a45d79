"""Test-time normalisation (Lim et al. 2023, TTN)."""

import torch
from torch import Tensor, nn

from medtta.norms.base import Norm
from medtta.norms.moments import Moments


class TTN(Norm):
    """Normalises by a per-channel mixture of the source's moments and the batch's.

        mean = α·m + (1 − α)·m_s        variance = α·v + (1 − α)·v_s + α(1 − α)(m − m_s)²

    α = 0 is the source's statistics and α = 1 the batch's. Standing in for instance or group norm,
    (m, v) are each sample's own, so α = 1 is the layer as it was trained. Takes (B, C, ...) with
    any number of spatial dimensions.
    """

    def __init__(self, num_features: int, alpha: float | Tensor = 0.3, eps: float = 1e-5) -> None:
        super().__init__(num_features, eps)
        self.alpha = nn.Parameter(torch.as_tensor(alpha).float().expand(num_features).clone())

    def moments(self, x: Tensor) -> Moments:
        if self.groups is None and x[0, 0].numel() == 1:
            return self.source
        samples = Moments.of_samples(x)
        own = samples.pooled() if self.groups is None else samples.grouped(self.groups)
        # Clamping alone gives no gradient at 0 or 1, so an α that got there could never leave.
        share = self.alpha.detach().clamp(0, 1) + (self.alpha - self.alpha.detach())
        return self.source.mixed(own, share)

"""Instance-aware batch normalisation (Gong et al. 2022, NOTE)."""

import math

import torch
from torch import Tensor

from medtta.norms.base import Norm
from medtta.norms.moments import Moments


class IABN(Norm):
    """Batch norm that corrects each sample by as much as it strays beyond a threshold.

    With reference moments (m, v), a sample's (m', v') and ψ(x; t) = sign(x)·max(|x| − t, 0):

        mean = m + ψ(m' − m; α·s_m)        variance = max(0, v + ψ(v' − v; α·s_v))

    α = 0 is instance norm and α = ∞ is batch norm. The paper's s_m = √(v/L) and
    s_v = v·√(2/(L − 1)) treat a map's L positions as independent; `use_spread` replaces them with
    measured ones. In training mode the reference is the batch, which also updates the running
    statistics. Takes (B, C, ...) with any number of spatial dimensions.
    """

    spread: Tensor | None

    def __init__(
        self, num_features: int, alpha: float = 4.0, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        super().__init__(num_features, eps)
        self.alpha = alpha
        self.momentum = momentum
        self.register_buffer("spread", None, persistent=False)

    def use_spread(self, of_means: Tensor, of_variances: Tensor) -> None:
        """Take s_m and s_v as the deviations of per-sample means and variances on source data."""
        self.spread = torch.stack([of_means, of_variances]).to(self.running_mean)

    def moments(self, x: Tensor) -> Moments:
        positions = x[0, 0].numel()
        sample = Moments.of_samples(x).grouped(self.groups)
        reference = self.source
        if self.training and len(x) * positions > 1:
            reference = sample.pooled()
            self._track(reference, len(x) * positions)
        if positions == 1 or self.alpha == math.inf:
            return reference
        mean_limit, var_limit = self.alpha * self._spread(reference.var + self.eps, positions)
        return Moments(
            sample.mean - (sample.mean - reference.mean).clamp(-mean_limit, mean_limit),
            (sample.var - (sample.var - reference.var).clamp(-var_limit, var_limit)).clamp_min(0),
        )

    def _spread(self, var: Tensor, positions: int) -> Tensor:
        if self.spread is not None:
            return self.spread
        return torch.stack([(var / positions).sqrt(), var * math.sqrt(2 / (positions - 1))])

    @torch.no_grad()
    def _track(self, batch: Moments, count: int) -> None:
        self.running_mean.lerp_(batch.mean, self.momentum)
        self.running_var.lerp_(batch.var * count / (count - 1), self.momentum)
        self.num_batches_tracked += 1

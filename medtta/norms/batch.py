"""Normalising by the test batch, wholly or in part."""

from torch import Tensor
from torch.nn import functional

from medtta.norms.base import Norm
from medtta.norms.moments import Moments


class BatchStatistics(Norm):
    """Batch norm on the batch's own statistics, with the source's left intact."""

    def forward(self, x: Tensor) -> Tensor:
        # A pooled 1×1 map has too few values to estimate anything from.
        pooled_map = x[0, 0].numel() == 1
        mean, var = self.source if pooled_map else (None, None)
        return self.activation(
            functional.batch_norm(x, mean, var, self.weight, self.bias, not pooled_map, 0, self.eps)
        )


class Blend(Norm):
    """Moves means and variances linearly from the source's towards the batch's, by `share`.

    `seen` holds the last batch's moments. With `hold` set, they are reused instead of measured.
    """

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__(num_features, eps)
        self.share = 0.0
        self.hold = False
        self.seen: Moments | None = None

    def moments(self, x: Tensor) -> Moments:
        if x[0, 0].numel() == 1:
            return self.source
        if self.seen is None or not self.hold:
            self.seen = Moments.of_samples(x).pooled()
        return self.blended(self.seen)

    def blended(self, batch: Moments) -> Moments:
        return Moments(
            self.running_mean.lerp(batch.mean.detach(), self.share),
            self.running_var.lerp(batch.var.detach(), self.share),
        )

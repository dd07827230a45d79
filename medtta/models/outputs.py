"""The one place where softmax and sigmoid networks differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from medtta.pixelwise import top_channel

OutputKind = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class Output:
    """How to read logits of shape (B, channels, ...).

    Methods see every network as making G independent choices among C classes at each pixel: a
    softmax makes one among all its channels, and each sigmoid channel makes one between two.
    """

    kind: OutputKind
    channels: int
    finish: Callable[[Tensor], Tensor] | None = None
    """What post-processing makes of a whole case's decisions, on the CPU."""

    @property
    def labels(self) -> tuple[int, ...]:
        """The label of each structure, in the order of `decide`'s choices and classes."""
        return tuple(range(1, self.channels + (self.kind == "sigmoid")))

    @property
    def classes(self) -> int:
        """C, the number of classes in one choice."""
        return self.channels if self.kind == "softmax" else 2

    def scores(self, logits: Tensor) -> Tensor:
        """Log-probabilities that are not normalised, shaped (B, G, C, ...)."""
        if self.kind == "softmax":
            return logits[:, None]
        return torch.stack([torch.zeros_like(logits), logits], 2)

    def structure_scores(self, logits: Tensor) -> Tensor:
        """The scores of which `decide` takes the highest."""
        return self.scores(logits)

    def log_choices(self, logits: Tensor) -> Tensor:
        """Log-probabilities, shaped (B, G, C, ...)."""
        return self.scores(logits).log_softmax(2)

    def choices(self, logits: Tensor) -> Tensor:
        """Probabilities, shaped (B, G, C, ...)."""
        return self.log_choices(logits).exp()

    def from_scores(self, scores: Tensor) -> Tensor:
        """The logits for (B, G, C, ...) log-probabilities, normalised or not."""
        return scores[:, 0] if self.kind == "softmax" else scores[:, :, 1] - scores[:, :, 0]

    def from_choices(self, probabilities: Tensor) -> Tensor:
        return self.from_scores(probabilities.clamp_min(1e-12).log())

    def probabilities(self, logits: Tensor) -> Tensor:
        """Probabilities, channel for channel."""
        return logits.softmax(1) if self.kind == "softmax" else logits.sigmoid()

    def entropy(self, logits: Tensor) -> Tensor:
        """Each pixel's entropy in nats, averaged over its choices: (B, 1, ...)."""
        log_p = self.log_choices(logits)
        return -(log_p.exp() * log_p).sum(2).mean(1, keepdim=True)

    def decide(self, logits: Tensor) -> Tensor:
        """The class taken in each choice, as (B, G, ...) uint8. Class 0 is background."""
        if self.kind == "softmax":
            return top_channel(logits)
        return (logits > 0).to(torch.uint8)

    def erased(self, logits: Tensor, where: Tensor) -> Tensor:
        """The logits with background chosen `where`, a (B, G, ...) mask, as surely as before."""
        if self.kind == "sigmoid":
            return logits.where(~where, -logits.abs())
        top, chosen = logits.max(1, keepdim=True)
        swapped = logits.scatter(1, chosen, logits[:, :1])
        swapped[:, :1] = top
        return logits.where(~where, swapped)

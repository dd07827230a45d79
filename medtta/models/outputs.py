"""How logits become decisions: the one place where softmax and sigmoid networks differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

OutputKind = Literal["softmax", "sigmoid"]
_CERTAIN = 20.0  # a logit whose probability rounds to 1 in float32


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
        # On a CPU, `argmax` takes 5 to 15 times as long.
        return self.structure_scores(logits).max(2).indices.to(torch.uint8)

    def erased(self, logits: Tensor, where: Tensor) -> Tensor:
        """The logits with background chosen `where`, a (B, G, ...) mask, as surely as before."""
        if self.kind == "sigmoid":
            return logits.where(~where, -logits.abs())
        return logits.where(~where, _with_top(logits, 0))


@dataclass(frozen=True, kw_only=True)
class Drawing(Output):
    """Decides as a `ChannelLabels` does, so that the guard and the estimate judge the saved mask.

    A label map is one choice among the background and its labels. Channels that may overlap stay
    one choice each. `scores` and `choices` remain the network's own, channel for channel.
    """

    drawn: tuple[int, ...]
    """The label that each channel draws. 0 is the background."""
    competing: bool
    """Whether the highest channel wins."""
    order: tuple[int, ...] = ()
    """The channels that are painted over one another, in turn."""
    regions: tuple[tuple[int, ...], ...] = ()
    thresholds: tuple[float, ...] = ()
    """As logits."""
    labels_assumed: bool = False
    """Whether nothing says which labels the channels stand for."""

    @property
    def is_label_map(self) -> bool:
        return self.competing or bool(self.order)

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.drawn) - {0})) if self.is_label_map else self.drawn

    @property
    def classes(self) -> int:
        return 1 + len(self.labels) if self.is_label_map else 2

    def structure_scores(self, logits: Tensor) -> Tensor:
        if self.competing:
            values = (0, *self.labels)
            if self.drawn == values:
                return logits[:, None]
            # A network with no background channel never draws the background.
            padded = torch.cat([logits, logits.amin(1, keepdim=True) - _CERTAIN], 1)
            return _highest(padded, (*self.drawn, 0), values)[:, None]
        margins = logits - self._cuts(logits) if self.thresholds else logits
        if self.order:
            return self._painted(margins)[:, None]
        if len(set(self.drawn) - {0}) < self.channels:
            margins = _highest(margins, self.drawn, self.drawn)
            undrawn = [channel for channel, label in enumerate(self.drawn) if not label]
            margins[:, undrawn] = -_CERTAIN
        return self.scores(margins)

    def erased(self, logits: Tensor, where: Tensor) -> Tensor:
        if not self.competing:
            cuts = self._cuts(logits)
            return logits.where(~where, cuts - (logits - cuts).abs())
        if 0 not in self.drawn:
            return logits
        return logits.where(~where, _with_top(logits, self.drawn.index(0)))

    def logits_for(self, decisions: Tensor) -> Tensor:
        """Logits from which these decisions follow."""
        on = decisions > 0
        if self.is_label_map:
            regions = self.regions or [(label,) for label in self.drawn]
            values = (0, *self.labels)
            table = torch.tensor([[value in region for region in regions] for value in values])
            on = table[decisions[:, 0].long()].movedim(-1, 1)
        margins = torch.where(on, _CERTAIN, -_CERTAIN)
        return self._cuts(margins) + margins

    def of_structures(self, by_channel: Tensor, unknown: float, of_regions: bool = False) -> Tensor:
        """What a calibration measured for each channel, as (G, C − 1) for these structures.

        A label that is only part of its channel's region gets that region's value if `of_regions`.
        """
        first, values = int(self.kind == "softmax"), by_channel.flatten()
        # Of channels that share a label, the last one's targets hold all of it.
        measured = {
            label: values[channel - first]
            for channel, label in enumerate(self.drawn)
            if label and channel >= first
            if of_regions or not self.regions or len(self.regions[channel]) == 1
        }
        found = [measured.get(label, values.new_tensor(unknown)) for label in self.labels]
        return torch.stack(found).view(-1, self.classes - 1)

    def _cuts(self, logits: Tensor) -> Tensor:
        return logits.new_tensor(self.thresholds or (0,)).view(-1, *[1] * (logits.dim() - 2))

    def _painted(self, margins: Tensor) -> Tensor:
        """A channel shows where it is on and all later ones are off, by the nearest margin."""
        shown, drawn = [], []
        covered = torch.full_like(margins[:, 0], -torch.inf)
        for channel in reversed(self.order):
            shown.append(margins[:, channel].minimum(-covered))
            drawn.append(self.drawn[channel])
            covered = covered.maximum(margins[:, channel])
        scores = _highest(torch.stack([*shown, -covered], 1), (*drawn, 0), (0, *self.labels))
        return scores / 2  # the two sides of a boundary then differ by its channel's logit


def _with_top(logits: Tensor, channel: int) -> Tensor:
    """At each pixel, this channel changes places with the highest."""
    top, chosen = logits.max(1, keepdim=True)
    swapped = logits.scatter(1, chosen, logits[:, channel, None])
    swapped[:, channel, None] = top
    return swapped


def _highest(values: Tensor, drawn: tuple[int, ...], labels: tuple[int, ...]) -> Tensor:
    """For each label, the highest value among the channels that draw it."""
    channels = ([c for c, own in enumerate(drawn) if own == label] for label in labels)
    return torch.stack([values[:, own].amax(1) for own in channels], 1)

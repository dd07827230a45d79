"""Which labels a network's output channels stand for, and the signs that they were misread."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from medtta.data.io.mask import Mask
from medtta.errors import InputError
from medtta.names import folded

_CERTAIN = 20.0  # a logit whose probability rounds to 1 in float32


@dataclass(frozen=True)
class ChannelLabels:
    """Left empty, softmax channel c is label c, and sigmoid channel c is label c + 1."""

    drawn: tuple[int, ...] = ()
    """The label that each channel draws. 0 is the background."""
    regions: tuple[tuple[int, ...], ...] = ()
    """All the labels that each channel covers, where some cover several."""
    order: tuple[int, ...] = ()
    """For sigmoid channels that are painted over one another: the channels, in turn."""
    thresholds: tuple[float, ...] = ()
    """The logit above which a sigmoid channel is on: one for all, or one for each."""
    cuts_output: bool = False
    """Whether `thresholds` are instead values of the network's own output, whatever its form."""

    @classmethod
    def of_regions(cls, regions: Sequence[Sequence[int]]) -> Self:
        """Larger regions are painted first, each with the label that no smaller one covers."""
        sets = [set(region) for region in regions]
        own = [region.difference(*(other for other in sets if other < region)) for region in sets]
        drawn = tuple(min(labels, default=0) for labels in own)
        nested = any(len(region) > 1 for region in sets)
        if any(len(labels) != 1 for labels in own) or (nested and any({0} < r for r in sets)):
            raise InputError(
                f"`output_labels` is {[sorted(region) for region in sets]}, from which no label "
                "map follows: each region must add one label to the regions inside it. Merge "
                "labels that the network cannot tell apart with the site's `label_map`."
            )
        if not any(drawn):
            raise InputError("`output_labels` holds only the background, so no mask follows.")
        if not nested:
            return cls(drawn)
        order = sorted((c for c, label in enumerate(drawn) if label), key=lambda c: -len(sets[c]))
        return cls(drawn, tuple(tuple(sorted(region)) for region in sets), tuple(order))

    def for_output(self, form: str) -> Self:
        """With thresholds that are logits, for a network that returns this form."""
        if not self.cuts_output or form == "logits":
            return replace(self, cuts_output=False)
        cuts = [math.exp(t) if form == "log-probabilities" else t for t in self.thresholds]
        if not all(0 < cut < 1 for cut in cuts):
            raise InputError(
                f"The network returns {form}, which cannot be cut at {list(self.thresholds)}. "
                "Set `thresholds` under `model`."
            )
        return self.with_thresholds(cuts)

    def with_thresholds(self, probabilities: Sequence[float]) -> Self:
        logits = tuple(math.log(p / (1 - p)) for p in probabilities)
        return replace(self, thresholds=logits, cuts_output=False) if logits else self

    def fitted(self, kind: str, channels: int) -> Self:
        """With a label for each of this output's channels."""
        first = int(kind == "sigmoid")
        if self.thresholds and (not first or len(self.thresholds) not in (1, channels)):
            raise InputError(
                f"`model.thresholds` has {len(self.thresholds)} value(s), and the network ends in "
                f"a {kind} of {channels} channel(s). Give one, or one for each sigmoid channel. "
                "If its channels are sigmoids, set `output: sigmoid`."
            )
        # A list of the mask's values, which is what some bundles give, fits either kind.
        counts_up = self.drawn == tuple(range(len(self.drawn)))
        if not self.drawn or (counts_up and (not first or len(self.drawn) == channels + 1)):
            return replace(self, drawn=tuple(range(first, first + channels)))
        if len(self.drawn) != channels:
            raise InputError(
                f"The network has {channels} output channel(s), but {len(self.drawn)} are "
                "described. Give `output_labels` under `model` one entry for each."
            )
        if kind == "softmax" and self.order:
            raise InputError("A softmax cannot hold nested regions: set `output: sigmoid`.")
        return self

    @property
    def labels(self) -> list[int]:
        """Those that a mask can hold, besides the background."""
        return sorted(set(self.drawn) - {0})

    @property
    def covered(self) -> tuple[tuple[int, ...], ...]:
        """The labels that each channel covers, be they one or several."""
        return self.regions or tuple((label,) for label in self.drawn)

    @property
    def background(self) -> Tensor:
        """Each channel's logit where there is certainly nothing."""
        return torch.tensor([-_CERTAIN if label else _CERTAIN for label in self.drawn])

    def overlapping(self, kind: str) -> bool:
        """Whether each channel is a structure of its own, so that no label map can hold them."""
        return not (self.competing(kind) or self.order) and len(self.labels) > 1

    def decide(self, logits: Tensor, kind: str) -> np.ndarray:
        """uint8 (B, 1, ...) labels or, if they overlap, (B, bytes, ...) with a bit for each."""
        if self.competing(kind):
            return np.array(self.drawn, np.uint8).take(logits.max(1, keepdim=True).indices.numpy())
        on = (logits.movedim(1, -1) > torch.tensor(self.thresholds or 0)).movedim(-1, 1).numpy()
        if self.overlapping(kind):
            planes = [on[:, np.equal(self.drawn, label)].any(1) for label in self.labels]
            return np.packbits(np.stack(planes, 1), axis=1, bitorder="little")
        labels = np.zeros(on[:, :1].shape, np.uint8)
        for channel in self.order or np.flatnonzero(self.drawn):
            labels[on[:, channel, None]] = self.drawn[channel]
        return labels

    def competing(self, kind: str) -> bool:
        """Sigmoid channels that include the background were trained to exclude one another."""
        return kind == "softmax" or (0 in self.drawn and not (self.thresholds or self.order))


def names_background(name: str) -> bool:
    words = r"back_?ground(_class|_label)?|bg|bkg|bkgd|unlabell?ed"
    return bool(re.fullmatch(words, folded(name)))


def names_regions(names: Iterable[str]) -> bool:
    """Whether these are a whole and its part, as in BraTS."""
    words = {word for name in names for word in folded(name).split("_")}
    return bool(words & {"whole", "wt"} and words & {"core", "tc", "enhancing", "et"})


def check_regions(prediction: Mask, reference: Mask, names: Mapping[int, str]) -> None:
    """For sigmoid channels that nothing describes: a label map cannot hold nested structures."""
    if reference.bits or not prediction.overlapping:
        return
    if names_regions(names.values()) or prediction.nested:
        raise InputError(
            "The network's sigmoid channels seem to be nested regions, but the label has one "
            "value for each voxel, so it is not known which values each channel is to be scored "
            "against. Under `model`, list them, as in `output_labels: [[1, 3], [1, 2, 3], 3]`. "
            f"If each channel is one label, set `output_labels: {sorted(names)}`."
        )

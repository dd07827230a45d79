"""Deciding a mask by a bundle's own steps, in their order and on the grid where MONAI runs them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

import numpy as np
import torch
from torch import Tensor

from medtta.models.bundles.chain import BundleStep, Chain, unrepeatable
from medtta.models.bundles.effect import Effect, is_decided
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.pipelines.way_back import PipedScan
from medtta.preprocessing.prepared import Prepared
from medtta.preprocessing.resizing import Batch, joined, slices_at_once

_SURE = 40.0  # above `ChannelLabels.background`


@dataclass(frozen=True)
class BundlePostprocessing:
    chain: Chain
    effect: Effect
    channel_labels: ChannelLabels
    """With the bundle's own threshold, which the config may replace."""
    form: str = "logits"

    def for_output(self, form: str) -> Self:
        return replace(self, channel_labels=self.channel_labels.for_output(form), form=form)

    def __call__(self, prepared: Prepared, logits: Tensor) -> np.ndarray:
        if len(logits) != len(self.effect.drawn):
            raise unrepeatable(f"the network's last layer does not have its {len(logits)} channels")
        channel_labels = prepared.channel_labels.fitted(self.effect.kind, len(logits))
        values = self._as_returned(logits, channel_labels)
        if isinstance(prepared, PipedScan):
            slabs, late = self._through_pipeline(prepared, values, channel_labels), self.chain.late
        else:  # a config's own `preprocess` interpolates the network's output
            everything = [(torch.arange(values.shape[1]), values.transpose(0, 1))]
            slabs, late = prepared.restore(everything, channel_labels.background), self.chain.steps
        # Deciding a few slices at a time spares the memory of all classes at the scan's size.
        first = tuple(takewhile(lambda step: step.is_voxelwise, late))
        slabs = ((at, _applied(first, part.transpose(0, 1)).transpose(0, 1)) for at, part in slabs)
        values = joined(slabs, prepared.shape[0])
        if rest := late[len(first) :]:
            on_grid = torch.from_numpy(prepared.on_grid(values.numpy()).copy())
            result = _on_whole(rest, on_grid, torch.from_numpy(prepared.grid.affine))
            values = torch.from_numpy(prepared.axes.apply(result.numpy()).copy())
        kept = prepared.kept
        return self._stored(values.where(kept, 0), channel_labels) * kept.numpy()

    def _as_returned(self, logits: Tensor, channel_labels: ChannelLabels) -> Tensor:
        """What the network gave, before medtta undid an activation of its own."""
        if (
            self.effect.kind == "sigmoid"
            and channel_labels.thresholds != self.channel_labels.thresholds
        ):
            shifts = torch.tensor(self.channel_labels.thresholds) - torch.tensor(
                channel_labels.thresholds
            )
            logits = logits + shifts.view(-1, 1, 1, 1)
        if self.form == "logits" or self.chain.has("Activations"):
            return logits
        probabilities = logits.softmax(0) if self.effect.kind == "softmax" else logits.sigmoid()
        return probabilities if self.form == "probabilities" else probabilities.log()

    def _through_pipeline(
        self, scan: PipedScan, values: Tensor, channel_labels: ChannelLabels
    ) -> Iterator[Batch]:
        early = self.chain.early
        values = _on_whole(early, scan.as_result(values), scan.affine)
        # MONAI fills what was cropped with 0, which as a logit would pass a threshold of 0.5.
        raw = not self.effect.decided_early and not Chain(early).has("Activations")
        outside = (
            channel_labels.background
            if raw and len(values) == len(channel_labels.drawn)
            else torch.zeros(1)
        )
        kept = scan.kept
        for at, part in scan.way.slabs(values, scan.axes, scan.takes_nearest):
            yield at, part.where(kept[at, None], outside.view(-1, 1, 1))

    def _stored(self, values: Tensor, channel_labels: ChannelLabels) -> np.ndarray:
        """The result is read as the network's channels, each with the label that it draws."""
        effect, channels = self.effect, len(channel_labels.drawn)
        drawing = torch.tensor(channel_labels.drawn) > 0

        def decided(on: Tensor) -> np.ndarray:
            logits = torch.where(on & drawing, _SURE, channel_labels.background).movedim(-1, 1)
            return channel_labels.decide(logits, effect.kind).swapaxes(0, 1)

        if effect.planes:
            parts = []
            for part in values.split(slices_at_once(channels * values[0, 0].numel()), 1):
                on = torch.zeros(*part.shape[1:], channels, dtype=torch.bool)
                on[..., effect.planes] = part.movedim(0, -1) > 0
                parts.append(decided(on))
            return np.concatenate(parts, 1)
        labels = values[0].to(torch.uint8).numpy()
        if not (is_decided(values) and np.isin(labels, (0, *effect.drawn)).all()):
            raise unrepeatable("it gives a label that none of the network's channels draws alone")
        on = torch.arange(256)[:, None] == torch.tensor(effect.drawn)
        on[0] &= effect.kind == "softmax"
        return decided(on[:, None])[:, :, 0][:, labels]


def _applied(steps: tuple[BundleStep, ...], values: Tensor, affine: Tensor | None = None) -> Tensor:
    for step in steps:
        values = step(values, affine)
    return values


def _on_whole(steps: tuple[BundleStep, ...], values: Tensor, affine: Tensor) -> Tensor:
    """A picture has two axes to MONAI. With a third, none of its holes would be enclosed."""
    if values.shape[3] == 1:
        return _applied(steps, values[..., 0], affine)[..., None]
    return _applied(steps, values, affine)

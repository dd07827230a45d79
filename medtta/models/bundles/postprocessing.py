"""Deciding a mask by a bundle's own steps, in their order and on the grid where MONAI runs them.

What those steps make of each channel, their `Effect`, is found by running them on made-up logits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from medtta.errors import InputError
from medtta.models.bundles.transforms import BundleStep, Chain, unrepeatable
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.prepared import ZERO, Batch, Prepared, joined, slices_at_once
from medtta.preprocessing.tracing import is_spatial
from medtta.preprocessing.way_back import PipedScan

_TIDYING = ("KeepLargestConnectedComponent", "RemoveSmallObjects", "FillHoles", "LabelFilter")
_SMOOTHING = ("GaussianSmooth", "MedianSmooth")
# Logits, or else probabilities for a network that ends in its own activation. None is whole.
_OFF_AND_ON = ((-12.3, 12.3), (0.001, 0.999))
_SIDES = (11, 12, 13)  # unequal, so that a transposition shows
_SURE = 40.0  # above `ChannelLabels.background`


class Effect(NamedTuple):
    kind: str
    drawn: tuple[int, ...]
    """The label that each of the network's channels ends up as. 0 is the background."""
    order: tuple[int, ...]
    """The sigmoid channels that are painted into one label map, in turn."""
    planes: tuple[int, ...]
    """If the result has several channels, the network's channel behind each."""
    decided_early: bool
    """Whether the voxels are decided before Invertd."""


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
        own, asked = self.channel_labels.thresholds, channel_labels.thresholds
        if self.effect.kind == "sigmoid" and asked != own:
            logits = logits + (torch.tensor(own) - torch.tensor(asked)).view(-1, 1, 1, 1)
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
        by_channel = len(values) == len(channel_labels.drawn)
        outside = channel_labels.background if raw and by_channel else ZERO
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
        if not (_is_decided(values) and np.isin(labels, (0, *effect.drawn)).all()):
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


def effect_of(chain: Chain, channels: int) -> Effect:
    for step in chain.steps:
        if is_spatial(step.transform):
            raise unrepeatable(f"its {step.name} moves the mask, which only Invertd may do")
    errors = []
    for dims in (3, 2):  # its arguments may suit only volumes, or only pictures
        for levels in _OFF_AND_ON:
            try:
                return _Trial(chain, channels, dims, levels).effect()
            except InputError as error:
                errors.append(error)
    raise errors[0]


def _is_decided(values: Tensor) -> bool:
    return bool((values == values.round()).all() and values.min() >= 0 and values.max() < 256)


class _Trial(NamedTuple):
    chain: Chain
    channels: int
    dims: int
    levels: tuple[float, float]

    def effect(self) -> Effect:
        each = torch.eye(self.channels, dtype=torch.bool)
        cases = torch.cat([each, torch.ones_like(each[:1]), torch.zeros_like(each[:1])])
        result = self._outcome(cases, self.chain.steps)
        if not _is_decided(result):
            raise unrepeatable("it does not end in labels from 0 to 255")
        alone, all_on, all_off = result[:-2].long(), result[-2], result[-1]
        kind = "softmax" if self.channels > 1 and torch.equal(all_on, all_off) else "sigmoid"
        early = _is_decided(self._outcome(cases, self.chain.early))
        if not alone.any() or (kind == "sigmoid" and all_off.any()):
            raise unrepeatable("it draws nothing, or draws where the network finds nothing")
        self._check_still(cases, result)
        if alone.shape[1] == 1:
            drawn = tuple(alone[:, 0].tolist())
            return Effect(kind, drawn, self._order(drawn) if kind == "sigmoid" else (), (), early)
        if not ((alone > 0).sum(0) == 1).all():
            raise unrepeatable("its result has channels that are not the network's")
        planes = tuple(alone.argmax(0).tolist())
        first = int(kind == "sigmoid" or len(planes) < self.channels)
        drawn = tuple(planes.index(c) + first if c in planes else 0 for c in range(self.channels))
        return Effect(kind, drawn, (), planes, early)

    def _order(self, drawn: tuple[int, ...]) -> tuple[int, ...]:
        """Of the channels that are on together, the one whose label shows was painted last."""
        left, order = [channel for channel, label in enumerate(drawn) if label], []
        while left and self.channels > 1:
            case = torch.isin(torch.arange(self.channels), torch.tensor(left))
            shown = self._outcome(case[None], self.chain.steps).item()
            order.append(next((channel for channel in left if drawn[channel] == shown), left[-1]))
            left.remove(order[-1])
        return tuple(reversed(order))

    def _outcome(self, cases: Tensor, steps: tuple[BundleStep, ...]) -> Tensor:
        """(cases, channels). Each case says which channels are on throughout a small volume."""
        volumes = [self._filled(case) for case in cases]
        for step in steps:
            if step.name in _TIDYING + _SMOOTHING:
                step(volumes[0])  # so that bad arguments show now
                continue
            results = [step(volume) for volume in volumes]
            if not _only_erases(self._middles(volumes), self._middles(results)):
                volumes = results
        return self._middles(volumes)

    def _check_still(self, cases: Tensor, outcomes: Tensor) -> None:
        """What is drawn in one corner must not turn up in another."""
        drawn = int(outcomes[: self.channels].sum(1).argmax())
        other = next((n for n, one in enumerate(outcomes) if (one != outcomes[drawn]).any()), None)
        if other is None:
            raise unrepeatable("it draws the same whatever the network finds")
        volume, corner = self._filled(cases[other]), (slice(5),) * self.dims
        volume[:, *corner] = self._filled(cases[drawn])[:, *corner]
        for step in self.chain.steps:
            volume = volume if step.name in _TIDYING + _SMOOTHING else step(volume)
        _, *others = product((2, -3), repeat=self.dims)
        if any(torch.equal(_at(volume, place), outcomes[drawn]) for place in others):
            raise unrepeatable("one of its steps moves the mask, which only Invertd may do")

    def _filled(self, case: Tensor) -> Tensor:
        values = torch.where(case, self.levels[1], self.levels[0])
        return values.view(-1, *[1] * self.dims).repeat(1, *_SIDES[: self.dims])

    def _middles(self, volumes: list[Tensor]) -> Tensor:
        return torch.stack([_at(volume, (5,) * self.dims) for volume in volumes])


def _at(volume: Tensor, place: tuple[int, ...]) -> Tensor:
    return volume.movedim(0, -1)[place]


def _only_erases(before: Tensor, after: Tensor) -> bool:
    """As a step that removes small pieces may do to these small volumes."""
    if before.shape != after.shape or not _is_decided(before):
        return False
    return bool(((after == before) | (after == 0)).all())

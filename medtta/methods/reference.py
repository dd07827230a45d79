"""How far a scan's features are from the source's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from medtta.dense.case import Case
from medtta.methods.calibration import Calibration
from medtta.methods.normalisation import layers_with_source
from medtta.models.network import Network
from medtta.norms.convert import recording
from medtta.norms.moments import Moments

_LEAST_STD = 0.1  # of a layer's median, so that a dead channel cannot outweigh the rest
_LEAST_SPREAD = 0.01  # of the channel's deviation
# Unshifted scans of the benchmarks lie up to 0.22 from a checkpoint's running statistics.
USUAL_GAP = 0.23


@dataclass(frozen=True)
class Gap:
    """Each channel's mean and deviation less the source's, in source deviations: (2, channels)."""

    values: Tensor
    spread: Tensor  # how much `values` vary between source cases; ones if that is unknown
    aim: Tensor  # the values that a correction should reach
    layer: Tensor  # each channel's layer, counted in the order that they run

    def size(self) -> Tensor:
        """The mean over layers of |Δmean| + |Δstd|, from the aim."""
        weights = 1 / self.layer.bincount()[self.layer]
        return ((self.values - self.aim).abs() @ weights).sum() / weights.sum()

    def shallow_size(self, values: Tensor) -> float:
        """The mean of |values|, with layer d weighted by 1/(d + 2).

        A scanner shows most in the first layers, and anatomy in the deep ones.
        """
        weights = 1 / (self.layer.bincount()[self.layer] * (self.layer + 2))
        return float((values.abs() @ weights).mean() / weights.sum())

    def closed_by(self, corrected: "Gap") -> float:
        """The share of the way to the aim that a correction went."""
        before, after = (gap.shallow_size(gap.values - gap.aim) for gap in (self, corrected))
        return 1 - after / max(before, 1e-12)

    def in_spreads(self, values: Tensor) -> float:
        return self.shallow_size(values / self.spread)


class Reference:
    """The source's statistics at each norm layer: the calibration's, or else the checkpoint's."""

    def __init__(self, network: Network, calibration: Calibration, method: str) -> None:
        self._network = network
        self._layers, self._rows, aims = {}, {}, []
        measured = calibration.tensors.get("statistics", {})
        for name, (layer, source) in layers_with_source(
            network.module, calibration, method
        ).items():
            mean, var = measured[name][:2] if measured else source
            std = (var + 1e-5).sqrt()
            unit = std.clamp_min(_LEAST_STD * std.median())
            spread = measured[name][4:6] / unit + _LEAST_SPREAD if measured else std.new_ones(2, 1)
            aim = torch.stack([source.mean - mean, (source.var + 1e-5).sqrt() - std]) / unit
            self._layers[name] = layer
            self._rows[name] = torch.vstack([mean, std, unit, spread.expand(2, len(std)), aim])
            aims.append(aim.abs().sum(0).mean())
        # A network works best at its running statistics, so a correction aims there. But if it was
        # trained on oversampled lesions, no whole scan can reach them without growing some.
        self.oversampled = bool(torch.stack(aims).mean() > USUAL_GAP)
        if self.oversampled:
            for rows in self._rows.values():
                rows[5:] = 0

    def gap_of(self, case: Case) -> Gap:
        return self.gap(map(case.inputs, case.sample(self._network.spatial_dims)))

    def gap(self, batches: Iterable[Tensor]) -> Gap:
        """Differentiable with respect to the batches."""
        passes: dict[str, list[Moments]] = defaultdict(list)
        for batch in batches:
            self._network.inspect(batch)
            with recording(self._layers) as seen:
                self._network(batch)
            for name, moments in seen.items():
                passes[name].append(moments)
        pooled = [Moments.joined(parts).pooled() for parts in passes.values()]
        mean, var = (torch.cat(values) for values in zip(*pooled, strict=True))
        rows = torch.cat([self._rows[name] for name in passes], 1)
        layer = torch.cat([torch.full_like(own.mean, depth) for depth, own in enumerate(pooled)])
        values = (torch.stack([mean, (var + 1e-5).sqrt()]) - rows[:2]) / rows[2]
        return Gap(values, rows[3:5], rows[5:], layer.long())

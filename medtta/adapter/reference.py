"""How far a scan's features are from the source's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from medtta.adapter.calibration import Calibration, LayerStatistics
from medtta.adapter.normalisation import GET_CALIBRATION, layers_with_source
from medtta.errors import InputError
from medtta.models.network import Network
from medtta.models.windows import TensorCase
from medtta.norms import Moments, norm_layers, recording, watched_layers

_LEAST_STD = 0.1  # of a layer's median, so that a dead channel cannot outweigh the rest
_LEAST_SPREAD = 0.01  # of the channel's deviation


@dataclass(frozen=True)
class ShiftThresholds:
    """Those by which a scan counts as shifted, and a correction as real."""

    usual_gap: float = 0.23
    """Unshifted scans of the benchmarks lie up to 0.22 from a checkpoint's running statistics."""
    remembered: int = 16
    """Evidence stops growing at so many scans, as even the source's new ones differ a little."""
    alone: float = 2
    """A gap of so many times the source's range needs no other scan to confirm it."""
    least_closed: float = 0.2
    """The share of the gap that a real correction closes."""


SHIFT = ShiftThresholds()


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


class _Expected(NamedTuple):
    """What one layer's channels are compared with, each (2, channels): mean and deviation."""

    centre: Tensor
    unit: Tensor
    spread: Tensor
    aim: Tensor

    @classmethod
    def of(cls, running: Moments, measured: LayerStatistics | None) -> "_Expected":
        centre = _mean_and_std(measured.pooled if measured else running)
        unit = centre[1].clamp_min(_LEAST_STD * centre[1].median()).expand_as(centre)
        spread = measured.case_spread / unit + _LEAST_SPREAD if measured else torch.ones_like(unit)
        return cls(centre, unit, spread, (_mean_and_std(running) - centre) / unit)


class Reference:
    """The source's statistics at each norm layer: the calibration's, or else the checkpoint's."""

    def __init__(self, network: Network, calibration: Calibration, method: str) -> None:
        self._network = network
        module = network.module
        if norm_layers(module) or "statistics" not in calibration:
            known = layers_with_source(module, calibration, method)
        else:
            measured = ((name, calibration.layer(name)) for name in watched_layers(module))
            known = {name: (module.get_submodule(name), x.pooled) for name, x in measured if x}
        self._layers = {name: layer for name, (layer, _) in known.items()}
        self._expected = {
            name: _Expected.of(running, calibration.layer(name))
            for name, (_, running) in known.items()
        }
        # A network works best at its running statistics, so a correction aims there. But if it was
        # trained on oversampled lesions, no whole scan can reach them without growing some.
        aims = [expected.aim for expected in self._expected.values()]
        distance = torch.stack([aim.abs().sum(0).mean() for aim in aims]).mean()
        self.oversampled = bool(distance > SHIFT.usual_gap)
        for aim in aims if self.oversampled else ():
            aim.zero_()

    def gap_of(self, case: TensorCase) -> Gap:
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
        if not passes:
            raise InputError(f"No layer that keeps source statistics ever runs. {GET_CALIBRATION}")
        own = [_mean_and_std(Moments.joined(parts).pooled()) for parts in passes.values()]
        by_field = zip(*(self._expected[name] for name in passes), strict=True)
        centre, unit, spread, aim = (torch.cat(values, 1) for values in by_field)
        layer = torch.cat([torch.full_like(values[0], depth) for depth, values in enumerate(own)])
        return Gap((torch.cat(own, 1) - centre) / unit, spread, aim, layer.long())


def appended(recent: Tensor, latest: Tensor) -> Tensor:
    return torch.cat([recent, latest[None]])[-SHIFT.remembered :]


def _mean_and_std(moments: Moments) -> Tensor:
    return torch.stack([moments.mean, (moments.var + 1e-5).sqrt()])

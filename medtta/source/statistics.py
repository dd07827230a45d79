"""What enters each norm layer on source images, and how much that varies."""

from collections import defaultdict

import torch
from torch import Tensor

from medtta.methods.calibration import Calibration
from medtta.methods.reference import Reference
from medtta.norms.base import groups_of
from medtta.norms.convert import norm_layers, recording
from medtta.norms.moments import Moments
from medtta.source.cases import SourceData


def layer_statistics(data: SourceData) -> dict[str, Tensor]:
    """Six rows for each layer, a column for each channel.

    The rows are the mean and variance of all source pixels; the deviations of single slices' means
    and variances, which are IABN's thresholds; and the deviations of whole cases' means and
    standard deviations.
    """
    layers = norm_layers(data.network.module)
    by_case: dict[str, list[Moments]] = defaultdict(list)
    for case, _ in data:
        by_batch = defaultdict(list)
        for indices in case.batches:
            with recording(layers) as seen:
                data.network(case.inputs(indices))
            for name, moments in seen.items():
                by_batch[name].append(moments)
        for name, batches in by_batch.items():
            by_case[name].append(Moments.joined(batches))
    return {name: _summary(cases, groups_of(layers[name])) for name, cases in by_case.items()}


def shift_limit(data: SourceData, statistics: Calibration) -> dict[str, Tensor]:
    """The widest gap among the source's own cases, in units of their spread."""
    count = len(data)
    if count < 3 or not statistics["statistics"]:
        return {}
    reference = Reference(data.network, statistics, "calibrate")
    gaps = (reference.gap_of(case) for case, _ in data)
    widest = max(gap.in_spreads(gap.values) for gap in gaps)
    # These cases made the mean, so they lie closer to it than a new one from their scanner would.
    return {"limit": torch.tensor(max(widest * ((count + 1) / (count - 1)) ** 0.5, 1e-3))}


def _summary(cases: list[Moments], groups: int | None) -> Tensor:
    slices = Moments.joined(cases)
    whole = Moments.joined([case.pooled() for case in cases])
    varying = [*slices.grouped(groups), whole.mean, whole.var.sqrt()]
    return torch.stack([*slices.pooled(), *(values.std(0, correction=0) for values in varying)])

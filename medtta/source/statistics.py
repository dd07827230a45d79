"""What enters each norm layer on source images, and how much that varies."""

from collections import defaultdict

import torch
from torch import Tensor

from medtta.methods.calibration import Calibration, LayerStatistics
from medtta.methods.reference import Reference
from medtta.norms.base import groups_of
from medtta.norms.convert import norm_layers, recording
from medtta.norms.moments import Moments
from medtta.source.cases import SourceData


def layer_statistics(data: SourceData) -> dict[str, Tensor]:
    """Each layer's `LayerStatistics`, as rows."""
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
    by_slice = torch.stack([*slices.grouped(groups)]).std(1, correction=0)
    by_case = torch.stack([whole.mean, whole.var.sqrt()]).std(1, correction=0)
    return LayerStatistics(slices.pooled(), by_slice, by_case).rows()

"""Measuring, once, all that methods need to know of the source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from medtta.adapter.calibration import Calibration, LayerStatistics
from medtta.adapter.gradient import trainable_parameters
from medtta.adapter.reference import Reference
from medtta.errors import InputError
from medtta.methods.histogram import intensity_quantiles
from medtta.models.network import Network, weights_hash
from medtta.models.precision import in_full_float32
from medtta.norms.base import groups_of
from medtta.norms.convert import norm_layers, recording, watched_layers
from medtta.norms.moments import Moments
from medtta.quality.anatomy import Anatomy
from medtta.training.cases import SourceCase, SourceData
from medtta.training.ttn_training import learn_alpha

_QUANTILES = 257
_FISHER_BATCHES = 32
_CONFIDENCE_BINS = 1000


@torch.inference_mode(False)
@torch.no_grad()
@in_full_float32
def calibrate(
    network: nn.Module,
    cases: Sequence[SourceCase],
    parts: Iterable[str] | None = None,
    seed: int = 0,
    *,
    patch: Sequence[int] | None = None,
    context: int = 0,
    **options: Any,
) -> Calibration:
    """Measure `parts`, or all of them. One that these cases cannot give is left out.

    `options` describe the network, as they do for `medtta.adapt`.
    """
    if not len(cases):
        raise InputError("Calibration needs at least one source scan.")
    wanted = set(PARTS if parts is None else parts)
    if unknown := sorted(wanted - set(PARTS)):
        raise InputError(f"There is no part {unknown[0]!r}. The parts are: {', '.join(PARTS)}.")
    data = SourceData(Network(network, **options), cases, patch, context)
    data.network.inspect(next(data.batches()))
    needed = wanted | {"statistics"} if wanted & {"shift", "ttn"} else wanted
    measured = {part: measure(data) for part, measure in _MEASURES.items() if part in needed}
    if "shift" in wanted:
        measured["shift"] = shift_limit(data, Calibration(tensors=measured))
    if "ttn" in wanted:
        generator = torch.Generator().manual_seed(seed)
        measured["ttn"] = learn_alpha(data, Calibration(tensors=measured), generator)
    found = {part: tensors for part, tensors in measured.items() if tensors}
    return Calibration(weights_hash(network), found).only(wanted)


def _intensity(data: SourceData) -> dict[str, Tensor]:
    quantiles = [intensity_quantiles(case, _QUANTILES) for case, _ in data]
    return {"quantiles": torch.stack(quantiles).mean(0)}


def _confidence(data: SourceData) -> dict[str, Tensor]:
    """CoTTA's threshold: the 5% quantile of the network's confidence, less 0.05."""
    counts = torch.zeros(_CONFIDENCE_BINS, dtype=torch.float64)
    for batch in data.batches():
        confidence = data.network.output.choices(data.network(batch)).amax(2)
        counts += confidence.histc(_CONFIDENCE_BINS, 0, 1).cpu()
    quantile = (counts.cumsum(0) < 0.05 * counts.sum()).sum() / _CONFIDENCE_BINS
    return {"threshold": (quantile - 0.05).clamp_min(0)}


def _prior(data: SourceData) -> dict[str, Tensor]:
    """The share of pixels in each class, by the labels or else by the network's own masks."""
    output, shares = data.network.output, []
    for case, targets in data:
        if targets is None:
            targets = torch.cat([output.decide(data.network(case.inputs(i))) for i in case.batches])
        if targets.max() >= output.classes:
            raise InputError(f"A source label is {int(targets.max())}, which is not a class.")
        counts = [
            choice.flatten().bincount(minlength=output.classes) for choice in targets.unbind(1)
        ]
        shares.append(torch.stack(counts).cpu() / targets[:, 0].numel())
    return {"shares": torch.stack(shares).mean(0)}


@torch.enable_grad()
def _fisher(data: SourceData) -> dict[str, Tensor]:
    """The norm affines' squared gradients of self-labelled cross-entropy, scaled to mean 1."""
    network = deepcopy(data.network)
    try:
        weights = trainable_parameters(network.module, "norm")
    except InputError:
        return {}
    totals = {name: torch.zeros_like(weight.requires_grad_()) for name, weight in weights.items()}
    for batch in islice(data.batches(), _FISHER_BATCHES):
        loss = -network.output.log_choices(network(batch)).max(2).values.mean()
        slopes = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
        for total, slope in zip(totals.values(), slopes, strict=True):
            total += slope.square()
    scale = torch.cat([total.flatten() for total in totals.values()]).mean().clamp_min(1e-30)
    return {name: total / scale for name, total in totals.items()}


def layer_statistics(data: SourceData) -> dict[str, Tensor]:
    """Each layer's `LayerStatistics`, as rows."""
    layers = watched_layers(data.network.module)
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
    groups = {name: groups_of(layer) for name, layer in norm_layers(data.network.module).items()}
    return {name: _summary(cases, groups.get(name)) for name, cases in by_case.items()}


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


_MEASURES: dict[str, Callable[[SourceData], dict[str, Tensor]]] = {
    "statistics": layer_statistics,
    "intensity": _intensity,
    "confidence": _confidence,
    "prior": _prior,
    "fisher": _fisher,
    "anatomy": lambda data: Anatomy.measure(data, data.network.output.classes),
}
PARTS = (*_MEASURES, "shift", "ttn")

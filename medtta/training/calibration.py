"""Measuring, once, all that methods need to know of the source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, one_hot

from medtta.adapter.calibration import Calibration, LayerStatistics
from medtta.adapter.gradient import trainable_parameters
from medtta.adapter.normalisation import layers_with_source
from medtta.adapter.reference import Reference
from medtta.errors import InputError
from medtta.methods.histogram import intensity_quantiles
from medtta.models.hardware import in_full_float32
from medtta.models.network import Network, weights_hash
from medtta.norms import (
    TTN,
    Moments,
    groups_of,
    norm_layers,
    recording,
    replace_layers,
    watched_layers,
)
from medtta.quality.anatomy import Anatomy
from medtta.quality.perturbations import random_shift
from medtta.training.cases import SourceCase, SourceData

_QUANTILES = 257
_FISHER_BATCHES = 32
_CONFIDENCE_BINS = 1000
_PRIOR_BATCHES = 8
_STEPS = 64
_LEARNING_RATE = 0.02
_PRIOR_WEIGHT = 0.1

LabelledBatches = list[tuple[Tensor, Tensor]]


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
    if not data.network.is_white_box:
        wanted -= {"fisher", "ttn"}
    needed = wanted | {"statistics"} if wanted & {"shift", "ttn"} else wanted
    measured = {part: measure(data) for part, measure in _MEASURES.items() if part in needed}
    if "shift" in wanted:
        measured["shift"] = _shift_limit(data, Calibration(tensors=measured))
    if "ttn" in wanted:
        generator = torch.Generator().manual_seed(seed)
        measured["ttn"] = _learn_alpha(data, Calibration(tensors=measured), generator)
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


def _layer_statistics(data: SourceData) -> dict[str, Tensor]:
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


def _summary(cases: list[Moments], groups: int | None) -> Tensor:
    slices = Moments.joined(cases)
    whole = Moments.joined([case.pooled() for case in cases])
    by_slice = torch.stack([*slices.grouped(groups)]).std(1, correction=0)
    by_case = torch.stack([whole.mean, whole.var.sqrt()]).std(1, correction=0)
    return LayerStatistics(slices.pooled(), by_slice, by_case).rows()


def _shift_limit(data: SourceData, statistics: Calibration) -> dict[str, Tensor]:
    """The widest gap among the source's own cases, in units of their spread."""
    count = len(data)
    if count < 3 or not statistics["statistics"]:
        return {}
    reference = Reference(data.network, statistics, "calibrate")
    gaps = (reference.gap_of(case) for case, _ in data)
    widest = max(gap.in_spreads(gap.values) for gap in gaps)
    # These cases made the mean, so they lie closer to it than a new one from their scanner would.
    return {"limit": torch.tensor(max(widest * ((count + 1) / (count - 1)) ** 0.5, 1e-3))}


@torch.enable_grad()
def _learn_alpha(
    data: SourceData, statistics: Calibration, generator: torch.Generator
) -> dict[str, Tensor]:
    """TTN's two stages (Lim et al. 2023): a prior for each layer's α, then α. They need labels."""
    batches = data.labelled_batches(_STEPS, generator)
    if not batches or not statistics["statistics"] or not norm_layers(data.network.module):
        return {}
    network = deepcopy(data.network)
    layers = {
        name: TTN.from_layer(layer, source)
        for name, (layer, source) in layers_with_source(network.module, statistics, "TTN").items()
    }
    replace_layers(network.module, layers)
    for layer in layers.values():
        layer.alpha.data.fill_(layer.groups is not None)  # the network as it was trained

    spaced = batches[:: max(1, len(batches) // _PRIOR_BATCHES)][:_PRIOR_BATCHES]
    priors = _priors(network, list(layers.values()), spaced, generator)
    network.requires_grad_(False)
    alphas = [layer.alpha.requires_grad_() for layer in layers.values()]
    for alpha, prior in zip(alphas, priors, strict=True):
        alpha.data.copy_(prior)

    optimizer = torch.optim.Adam(alphas, _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    order = torch.randperm(len(batches), generator=generator).tolist()
    for index in islice(cycle(order), _STEPS):
        images, targets = batches[index]
        drift = (torch.cat([*alphas]) - torch.cat(priors)).square().mean()
        loss = task_loss(network, random_shift(images, generator), targets)
        optimizer.zero_grad()
        (loss + _PRIOR_WEIGHT * drift).backward()
        optimizer.step()
        schedule.step()
        for alpha in alphas:
            alpha.data.clamp_(0, 1)
    return {name: layer.alpha.detach() for name, layer in layers.items()}


def _priors(
    network: Network, layers: list[TTN], batches: LabelledBatches, generator: torch.Generator
) -> list[Tensor]:
    affines = [layer.weight for layer in layers] + [layer.bias for layer in layers]

    def gradients(images: Tensor, targets: Tensor) -> Tensor:
        network.inspect(images)
        loss = task_loss(network, images, targets)
        return torch.cat(torch.autograd.grad(loss, affines, materialize_grads=True)).view(2, -1)

    clean = torch.stack([gradients(x, y) for x, y in batches])
    shifted = torch.stack([gradients(random_shift(x, generator), y) for x, y in batches])
    priors = gradient_distance_prior(clean, shifted).split([layer.num_features for layer in layers])
    # A per-sample norm takes all its statistics from the input already, so it starts from there.
    return [
        prior if layer.groups is None else torch.ones_like(prior)
        for layer, prior in zip(layers, priors, strict=True)
    ]


def gradient_distance_prior(clean: Tensor, shifted: Tensor) -> Tensor:
    """A = (1 − (s_γ + s_β)/2)², from (batches, 2, channels) gradients of γ and β.

    s is the cosine between a channel's clean and shifted gradients across the batches, from 0 to 1.
    """
    similarity = (1 + cosine_similarity(clean, shifted, dim=0, eps=1e-20)) / 2
    return (1 - similarity.mean(0)).square()


def task_loss(network: Network, images: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy plus the batch's soft Dice loss."""
    log_p = network.output.log_choices(network(images)).flatten(3)
    truth = one_hot(targets.to(log_p.device).long().flatten(2), log_p.shape[2]).mT
    overlap, total = (log_p.exp() * truth).sum((0, 3)), (log_p.exp() + truth).sum((0, 3))
    dice = ((2 * overlap + 1) / (total + 1))[:, 1:].mean()
    return -(truth * log_p).sum(2).mean() + 1 - dice


_MEASURES: dict[str, Callable[[SourceData], dict[str, Tensor]]] = {
    "statistics": _layer_statistics,
    "intensity": _intensity,
    "confidence": _confidence,
    "prior": _prior,
    "fisher": _fisher,
    "anatomy": lambda data: Anatomy.measure(data, data.network.output.classes),
}


PARTS = (*_MEASURES, "shift", "ttn")

"""TTN's two stages after training: a prior for α, then α itself (Lim et al. 2023)."""

from copy import deepcopy
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from medtta.adapter.calibration import Calibration
from medtta.adapter.normalisation import layers_with_source
from medtta.dense.shifts import random_shift
from medtta.models.network import Network
from medtta.norms.convert import norm_layers, replace_layers
from medtta.norms.ttn import TTN
from medtta.training.cases import SourceData

_PRIOR_BATCHES = 8
_STEPS = 64
_LEARNING_RATE = 0.02
_PRIOR_WEIGHT = 0.1

LabelledBatches = list[tuple[Tensor, Tensor]]


@torch.enable_grad()
def learn_alpha(
    data: SourceData, statistics: Calibration, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each layer's per-channel α; nothing if the source has no labels."""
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

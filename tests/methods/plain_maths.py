"""The methods' building blocks in plain torch, with nothing from medtta."""

from copy import deepcopy

import pytest
import torch
from tiny_networks import OUTPUTS, shifted_scan
from torch import nn
from torch.testing import assert_close

BATCHES = [shifted_scan(seed, slices=2) for seed in range(4)]
PLAIN = {"norm": "source", "parameters": "norm", "predict": "before", "steps": 1, "lr": 0.02}
every_output = pytest.mark.parametrize("output", OUTPUTS)


def rows(logits, output="softmax"):
    """Probabilities as (choices, pixels, classes)."""
    flat = logits.transpose(0, 1).flatten(1)
    if output == "softmax":
        return flat.T.softmax(1)[None]
    return torch.stack([(-flat).sigmoid(), flat.sigmoid()], 2)


def entropy(p):
    return -(p * p.log()).sum(-1)


def batch_moments(x):
    return x.mean((0, 2, 3), keepdim=True), x.var((0, 2, 3), correction=0, keepdim=True)


def source_moments(layer):
    return layer.running_mean.view(1, -1, 1, 1), layer.running_var.view(1, -1, 1, 1)


def normalised_by(moments, network, x):
    """A tiny network's logits, with each batch norm taking `moments(layer, its input)`."""
    for layer in network.body:
        if isinstance(layer, nn.BatchNorm2d):
            mean, var = moments(layer, x)
            standard = (x - mean) / (var + layer.eps).sqrt()
            x = standard * layer.weight.view(-1, 1, 1) + layer.bias.view(-1, 1, 1)
        else:
            x = layer(x)
    return network.head(x)


class Learner:
    """A copy of a tiny network, and Adam on its norm affines."""

    def __init__(self, network, lr=PLAIN["lr"]):
        self.network = deepcopy(network)
        self.weights = [*self.network.body[1].parameters(), *self.network.body[5].parameters()]
        self.adam = torch.optim.Adam(self.weights, lr)

    def __call__(self, batch):
        return self.network(batch)

    def gradient(self, loss):
        return torch.autograd.grad(loss, self.weights)

    def gradient_at(self, offsets, loss_of):
        """The gradient of `loss_of(network)` with the weights moved."""
        moved = Learner(self.network)
        for weight, offset in zip(moved.weights, offsets, strict=True):
            weight.data += offset
        return moved.gradient(loss_of(moved))

    def apply(self, slopes):
        for weight, slope in zip(self.weights, slopes, strict=True):
            weight.grad = slope
        self.adam.step()

    def descend(self, loss):
        self.apply(self.gradient(loss))


def assert_near(found, expected, tolerance=5e-4):
    assert_close(found, expected, atol=tolerance, rtol=0)


def assert_descends(adapter, learner, loss_of):
    """The adapter's stream is that of a step on `loss_of(logits)` after each batch."""
    for batch in BATCHES:
        logits = learner(batch)
        assert_near(adapter(batch), logits)
        learner.descend(loss_of(logits))

"""IABN, TTN and the batch-statistics layers, as ordinary modules."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from medtta import InputError
from medtta.norms import IABN, TTN, BatchStatistics

SOURCE = (torch.tensor([0.5, -1.0, 0.0, 2.0]), torch.tensor([1.0, 0.5, 2.0, 4.0]))
every_dimension = pytest.mark.parametrize("dims", [1, 2, 3])


def maps(dims, samples=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randn(samples, 4, *(5, 4, 3)[:dims], generator=generator) + 1


@torch.no_grad()
def trained(layer):
    layer.weight.copy_(torch.tensor([1.5, 0.5, -1.0, 2.0]))
    layer.bias.copy_(torch.tensor([0.1, -0.2, 0.3, 0.0]))
    if getattr(layer, "running_mean", None) is not None:
        layer.running_mean.copy_(SOURCE[0])
        layer.running_var.copy_(SOURCE[1])
    return layer.eval()


def batch_norm(dims):
    return trained(getattr(nn, f"BatchNorm{dims}d")(4, eps=1e-3))


def on_batch_statistics(layer, x):
    return functional.batch_norm(x, None, None, layer.weight, layer.bias, True, eps=layer.eps)


def assert_same_map(found, expected, x):
    """In value and in gradient."""
    x = x.clone().requires_grad_()
    outputs = found(x), expected(x)
    assert_close(*outputs, atol=1e-5, rtol=1e-4)
    slopes = [torch.autograd.grad(y.sin().sum(), x) for y in outputs]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)


@every_dimension
def test_iabn_is_instance_norm_at_alpha_zero(dims):
    old = batch_norm(dims)

    def instance_norm(x):
        return functional.instance_norm(x, weight=old.weight, bias=old.bias, eps=old.eps)

    assert_same_map(IABN.from_layer(old, alpha=0), instance_norm, maps(dims))


@every_dimension
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("alpha", [math.inf, 1e3])
def test_iabn_is_batch_norm_at_infinite_alpha(dims, training, alpha):
    old = batch_norm(dims).train(training)
    new = IABN.from_layer(old, alpha=alpha, momentum=old.momentum)
    assert_same_map(new, old, maps(dims))
    assert_close(new.state_dict(), old.state_dict())


def test_iabn_shrinks_each_samples_moments_by_the_papers_thresholds():
    x, alpha, positions = maps(2), 2.0, 20
    expected, within = torch.empty_like(x), []
    for sample, channel in np.ndindex(3, 4):
        values = x[sample, channel].numpy()
        mean, var = (float(moment[channel]) for moment in SOURCE)
        limits = math.sqrt(var / positions), var * math.sqrt(2 / (positions - 1))
        gaps = values.mean() - mean, values.var() - var
        excess = [
            np.sign(gap) * max(abs(gap) - alpha * s, 0) for gap, s in zip(gaps, limits, strict=True)
        ]
        within += [e == 0 for e in excess]
        expected[sample, channel] = (x[sample, channel] - mean - excess[0]) / math.sqrt(
            var + excess[1] + 1e-5
        )
    assert any(within) and not all(within)
    layer = IABN(4, alpha=alpha).eval()
    layer.running_mean, layer.running_var = SOURCE
    assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)


def test_iabn_takes_measured_thresholds():
    layer = IABN(1, alpha=2.0, eps=0).eval()
    layer.use_spread(torch.tensor([0.5]), torch.tensor([2.5]))
    # Mean 4 and variance 9, against 0 ± 1 and 1 ± 5, become mean 3 and variance 4.
    assert_close(layer(torch.tensor([[[1.0, 7.0]]])), torch.tensor([[[-1.0, 2.0]]]))


@every_dimension
def test_ttn_runs_from_source_statistics_to_the_batchs_channel_by_channel(dims):
    old = batch_norm(dims)

    def expected(x):
        return torch.cat([old(x)[:, :2], on_batch_statistics(old, x)[:, 2:]], 1)

    assert_same_map(TTN.from_layer(old, alpha=torch.tensor([0, 0, 1, 1])), expected, maps(dims))


@every_dimension
def test_ttn_normalises_as_if_source_and_test_samples_were_pooled(dims):
    old, source, test = batch_norm(dims), 0.3 * maps(dims, 6, seed=1) - 2, maps(dims, 2)
    old.running_var, old.running_mean = torch.var_mean(
        source.transpose(0, 1).flatten(1), 1, correction=0
    )
    assert_same_map(
        TTN.from_layer(old, alpha=2 / 8),
        lambda x: on_batch_statistics(old, torch.cat([x, source]))[:2],
        test,
    )


def test_ttn_alpha_can_be_learnt_and_counts_only_between_zero_and_one():
    layer, x = TTN.from_layer(batch_norm(1), alpha=0.4).double(), maps(1).double()
    assert torch.autograd.gradcheck(
        lambda alpha: torch.func.functional_call(layer, {"alpha": alpha}, x), layer.alpha
    )
    assert_close(TTN(4, alpha=1.7)(maps(1)), TTN(4, alpha=1.0)(maps(1)))


@every_dimension
def test_batch_statistics_leave_the_sources_intact(dims):
    old = batch_norm(dims)
    new = BatchStatistics.from_layer(old)
    assert_same_map(new, lambda x: on_batch_statistics(old, x), maps(dims))
    assert_close((new.running_mean, new.running_var), SOURCE)


@pytest.mark.parametrize("kind", [IABN, TTN, BatchStatistics])
@pytest.mark.parametrize("shape", [(1, 4), (3, 4), (1, 4, 1, 1)])
def test_pooled_maps_are_normalised_by_the_source(kind, shape):
    old = batch_norm(max(1, len(shape) - 2))
    x = maps(1).flatten()[: math.prod(shape)].view(shape)
    assert_close(kind.from_layer(old)(x), old(x))


@pytest.mark.parametrize(("kind", "alpha"), [(IABN, 0), (TTN, 1)])
@pytest.mark.parametrize("old", [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)], ids=str)
def test_a_per_sample_norm_is_one_end_of_the_range(kind, alpha, old):
    assert_same_map(kind.from_layer(trained(old), SOURCE, alpha=alpha), old, maps(2))


@pytest.mark.parametrize(("kind", "alpha"), [(IABN, math.inf), (TTN, 0)])
def test_the_other_end_is_the_sources_moments_by_group(kind, alpha):
    # The groups' means are −0.25 and 1, and their variances 0.75 + 0.75² and 3 + 1².
    mean, var = torch.tensor([-0.25, -0.25, 1, 1]), torch.tensor([1.3125, 1.3125, 4, 4])
    layer = kind.from_layer(nn.GroupNorm(2, 4).eval(), SOURCE, alpha=alpha)
    assert_close(layer(maps(2)), functional.batch_norm(maps(2), mean, var))


@pytest.mark.parametrize("kind", [IABN, TTN])
def test_a_per_sample_norm_needs_source_statistics(kind):
    with pytest.raises(InputError, match="GroupNorm keeps no source statistics"):
        kind.from_layer(nn.GroupNorm(2, 4))


@pytest.mark.parametrize("bound", [0.0, 1.0])
def test_ttns_alpha_has_a_gradient_at_its_bounds(bound):
    layer = TTN(1, alpha=bound)
    layer(torch.tensor([1.0, 2, 6]).view(3, 1, 1, 1).expand(3, 1, 2, 2)).sum().backward()
    assert layer.alpha.grad.abs() > 0.1

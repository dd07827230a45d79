import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from medtta.norms import Moments

SHAPES = [(3, 4), (3, 4, 5), (3, 4, 5, 2), (3, 4, 2, 3, 2)]


def maps(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64).exp()


def assert_moments_of(found, values, axis):
    assert_allclose(found.mean, values.mean(axis))
    assert_allclose(found.var, values.var(axis), atol=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_moments_are_those_of_each_sample_and_pool_to_those_of_all(shape):
    x = maps(*shape)
    values = x.numpy().reshape(3, 4, -1)
    assert_moments_of(Moments.of_samples(x), values, 2)
    assert_moments_of(Moments.of_samples(x).pooled(), values, (0, 2))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gradient_agrees_with_finite_differences(shape):
    x = maps(*shape).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tuple(Moments.of_samples(x)), x)


def test_the_gradient_holds_on_channels_last_maps():
    x = maps(2, 3, 4, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tuple(Moments.of_samples(x)), x)


def test_each_channel_takes_the_moments_of_its_group():
    x = maps(3, 6, 5)
    members = np.repeat(x.numpy().reshape(3, 2, 15), 3, axis=1)
    assert_moments_of(Moments.of_samples(x).grouped(2), members, 2)


def test_a_mixture_has_the_moments_of_the_joined_samples():
    first, second = maps(3, 4, 5), 2 * maps(1, 4, 5) + 3
    parts = [Moments.of_samples(x) for x in (first, second)]
    values = np.concatenate([first, second])
    assert_moments_of(parts[0].pooled().mixed(parts[1].pooled(), 0.25), values, (0, 2))
    assert_moments_of(Moments.joined(parts), values, 2)


def test_a_small_variance_survives_a_large_mean():
    x = torch.tensor([[[9999.0, 10001.0] * 8]])
    assert Moments.of_samples(x).var.item() == pytest.approx(1)


def test_bfloat16_maps_give_float32_moments():
    x = maps(2, 3, 16, 16).bfloat16()
    mean, var = Moments.of_samples(x)
    assert mean.dtype == var.dtype == torch.float32
    assert_allclose(mean, x.float().numpy().mean((2, 3)), rtol=1e-2)
    assert_allclose(var, x.float().numpy().var((2, 3)), rtol=2e-2)

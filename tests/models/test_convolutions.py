"""A rearranged convolution must give torch's own values and gradients."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from medtta.models import convolutions
from medtta.models.convolutions import ThinConv2d, quicken_convolutions


def pairs(*values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


def quickened(network):
    twin = deepcopy(network)
    quicken_convolutions(twin)
    return twin


@pytest.fixture(autouse=True, scope="module")
def same_on_every_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "_ABREAST", {1: 4, 2: 4, 6: 2})
        yield


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    channels=pairs(1, 2, 6, 16),
    kernel=pairs(1, 2, 3, 7) | st.sampled_from([1, 3]),
    stride=pairs(1, 2) | st.just(1),
    padding=pairs(0, 1, 3) | st.sampled_from([0, 1]),
    size=pairs(8, 10, 13, 16),
    bias=st.booleans(),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_values_and_input_gradients_are_torchs(
    channels, kernel, stride, padding, size, bias, layout
):
    torch.manual_seed(0)
    layer = nn.Conv2d(*channels, kernel, stride, padding, bias=bias)
    network = nn.Sequential(layer, nn.SiLU(inplace=True)).requires_grad_(False)
    x = torch.randn(2, channels[0], *size).clone(memory_format=layout).requires_grad_()
    twin = quickened(network)
    ours, theirs = twin(x), network(x)
    assert type(twin[0]) is ThinConv2d
    torch.testing.assert_close(ours, theirs)
    slope = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, slope) for y in (ours, theirs)))


@pytest.mark.parametrize(
    "changes",
    [{"dilation": (2, 2)}, {"padding": "same"}, {"padding": 1}, {"padding_mode": "reflect"}],
)
def test_settings_that_a_network_changes_later_take_effect(changes):
    layer = nn.Conv2d(4, 2, 3, padding=1).requires_grad_(False)
    twin, x = quickened(layer), torch.randn(1, 4, 8, 8)
    for one in (layer, twin):
        vars(one).update(changes)
    torch.testing.assert_close(twin(x), layer(x))


def test_weights_that_learn_get_their_gradients():
    layer, x = nn.Conv2d(1, 2, 3), torch.randn(1, 1, 8, 8)
    twin = quickened(layer)
    for one in (layer, twin):
        one(x).square().sum().backward()
    torch.testing.assert_close(*([w.grad for w in one.parameters()] for one in (layer, twin)))


@pytest.mark.parametrize("channels", [(1, 6), (6, 2)])
def test_a_gradient_can_be_differentiated_again(channels):
    layer = nn.Conv2d(*channels, 3, padding=1).requires_grad_(False)
    x = torch.randn(1, channels[0], 8, 8, requires_grad=True)

    def curvature(network):
        (slope,) = torch.autograd.grad(network(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    torch.testing.assert_close(curvature(quickened(layer)), curvature(layer))


@pytest.mark.parametrize(("channels", "kernel"), [((1, 6), 3), ((6, 2), 3), ((6, 2), 1)])
def test_torch_func_gives_per_sample_gradients(channels, kernel):
    layer = nn.Conv2d(*channels, kernel, padding=kernel // 2).requires_grad_(False)
    x = torch.randn(3, 1, channels[0], 8, 8)

    def slopes(network):
        return torch.func.vmap(torch.func.grad(lambda one: network(one).sin().sum()))(x)

    torch.testing.assert_close(slopes(quickened(layer)), slopes(layer))

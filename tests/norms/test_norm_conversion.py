"""Swapping a network's norm layers must not change what else it does."""

import math
from copy import deepcopy

import pytest
import torch
from timm.layers import BatchNormAct2d
from tiny_networks import adapt, scan, tiny
from torch import nn
from torch.testing import assert_close

from medtta.norms import (
    IABN,
    batch_norm_layers,
    norm_layers,
    recording,
    with_iabn,
    with_own_instance_norm,
)
from medtta.training.calibration import calibrate
from medtta.training.cases import SourceCase


def test_a_batch_norm_checkpoint_loads_into_a_network_with_iabn():
    network = with_iabn(tiny(seed=1), alpha=math.inf)
    network.load_state_dict(tiny().state_dict())
    assert [type(layer) for layer in norm_layers(network).values()] == [IABN, IABN]
    assert_close(network(scan(0)), tiny()(scan(0)), atol=1e-4, rtol=0)


def test_a_layer_with_two_names_is_swapped_under_both():
    shared = nn.BatchNorm2d(1)
    network = with_iabn(nn.Sequential(shared, nn.Sequential(shared)))
    assert isinstance(network[0], IABN)
    assert network[1][0] is network[0]


def test_a_fused_activation_survives():
    fused = nn.Sequential(BatchNormAct2d(1)).eval()
    swapped = with_iabn(deepcopy(fused), alpha=math.inf)
    assert isinstance(swapped[0], IABN)
    assert_close(swapped(scan(0)), fused(scan(0)))


def test_a_norm_that_does_something_of_its_own_is_left_alone():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(with_iabn(nn.Sequential(Doubled(1)))[0]) is Doubled


@pytest.mark.parametrize("options", [{}, {"affine": True}, {"track_running_stats": True}], ids=str)
def test_instance_norm_keeps_its_function(options):
    original = nn.Sequential(nn.InstanceNorm2d(2, eps=0.1, **options)).eval()
    for affine in original.parameters():
        affine.data += torch.tensor([0.5, -0.3])
    swapped = deepcopy(original)
    with_own_instance_norm(swapped)
    assert_close(swapped(scan(0, channels=2)), original(scan(0, channels=2)))


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def untracked(layer):
    layer.track_running_stats = False
    return layer


def doubled_by_a_hook(layer):
    layer.register_forward_hook(lambda _, inputs, result: 2 * result)
    return layer


UNUSUAL = {
    "no affine": nn.BatchNorm2d(4, affine=False),
    "no statistics": nn.BatchNorm2d(4, track_running_stats=False),
    "batch norm untracked later": untracked(nn.BatchNorm2d(4)),
    "instance norm untracked later": untracked(nn.InstanceNorm2d(4, track_running_stats=True)),
    "miscounted channels": nn.InstanceNorm2d(7),
    "lazy": nn.LazyInstanceNorm2d(affine=False, track_running_stats=False),
    "unbatched": Calling(nn.InstanceNorm1d(4), lambda f, x: x + f(x.mean((2, 3)))[..., None, None]),
    "by keyword": Calling(nn.BatchNorm2d(4), lambda f, x: f(input=x)),
    "hooked": doubled_by_a_hook(nn.InstanceNorm2d(4)),
}


@pytest.mark.filterwarnings("ignore:input's size")
@pytest.mark.parametrize("norm", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_norm_layer_keeps_its_function_and_lets_the_others_adapt(norm):
    network = nn.Sequential(nn.Conv2d(1, 4, 1), norm, tiny(inputs=4)).eval()
    expected, x = deepcopy(network)(scan(0)), scan(0)
    assert_close(adapt(network, "source")(x), expected, atol=1e-3, rtol=0)
    calibration = calibrate(network, [SourceCase(scan(1))], ["statistics"], precision="fp32")
    for method in ("tent", "ttn"):
        assert not torch.allclose(adapt(network, method, calibration=calibration)(x), expected)


def test_instance_norm_that_has_stopped_tracking_is_not_taken_for_batch_norm():
    assert not batch_norm_layers(nn.Sequential(UNUSUAL["instance norm untracked later"]))


def test_recording_sees_what_enters_a_layer_and_then_stops():
    network = tiny()
    with recording(norm_layers(network)) as seen:
        network(scan(0))
    network(scan(1))
    assert list(seen) == ["body.1", "body.5"]
    assert_close(seen["body.5"].mean, network.body[:5](scan(0)).mean((2, 3)))

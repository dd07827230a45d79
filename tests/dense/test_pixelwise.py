"""Working in pieces must give what torch gives at once."""

import pytest
import torch

from medtta import pixelwise
from medtta.dense.tensor_case import Tally
from medtta.models.outputs import Output


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pixelwise, "_VALUES_IN_CACHE", 1)
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(2, 14, 33, 21), (1, 256, 40, 9), (2, 3, 7, 8, 9), (5, 3)])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_top_channel_is_argmax_with_ties_to_the_first(shape, scale):
    logits = torch.randn(shape).round() * scale
    assert torch.equal(pixelwise.top_channel(logits).long(), logits.argmax(1, keepdim=True))


def test_the_smallest_lead_wins():
    low = torch.tensor([-1e4, -1e-8, 1e-8, 0.3, 1e4])
    assert pixelwise.top_channel(torch.stack([low, low.nextafter(low + 1)], 1)).all()


def test_channels_last_maps_come_back_contiguous_and_equal():
    maps = torch.randn(2, 5, 33, 21).clone(memory_format=torch.channels_last)
    assert pixelwise.channels_first(maps).is_contiguous()
    assert torch.equal(pixelwise.channels_first(maps), maps)


def counted(logits, output):
    tally = Tally(len(logits), output)
    list(tally.counting((some, logits[some]) for some in torch.randperm(len(logits)).split(2)))
    return tally


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_a_tally_has_the_decisions_areas_and_soft_dice_of_its_logits(kind):
    logits, output = 3 * torch.randn(5, 4, 33, 21), Output(kind, 4)
    tally, p = counted(logits, output), output.choices(logits)
    mask = p == p.amax(2, keepdim=True)
    mass, shared, size = (x.sum((0, 3, 4))[:, 1:] for x in (p, p * mask, mask))
    assert tally.finite
    assert torch.equal(tally.decisions.long(), p.argmax(2))
    assert torch.equal(tally.areas(), size)
    torch.testing.assert_close(tally.soft_dice(), 2 * shared / (mass + size))


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_logit_that_is_not_finite_is_noticed(kind, value):
    logits = torch.randn(5, 4, 33, 21)
    logits[3, 2, 30, 20] = value
    assert not counted(logits, Output(kind, 4)).finite

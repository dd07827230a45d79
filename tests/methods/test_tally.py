import pytest
import torch

from medtta.models.outputs import Output
from medtta.quality.candidate import Tally


def test_a_tie_goes_to_the_first_class():
    logits, output = torch.randn(5, 14, 33, 21).round(), Output("softmax", 14)
    for decisions in (output.decide(logits), counted(logits, output).decisions):
        assert torch.equal(decisions.long(), logits.argmax(1, keepdim=True))


def counted(logits, output):
    tally = Tally(len(logits), output)
    list(tally.counting((some, logits[some]) for some in torch.randperm(len(logits)).split(2)))
    return tally


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_a_tally_has_the_decisions_areas_and_soft_dice_of_its_logits(kind):
    torch.manual_seed(0)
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

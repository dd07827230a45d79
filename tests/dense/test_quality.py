import pytest
import torch
from tiny_networks import adapt
from torch import nn

from medtta.safety.signs import agreement, continuity, new_structures


def row(*values):
    return torch.tensor(values, dtype=torch.uint8).view(1, 1, 1, -1)


def test_agreement_is_the_mean_dice_of_the_classes_that_either_draws():
    assert agreement(row(1, 1, 0, 2), row(1, 0, 0, 0), classes=4) == pytest.approx((2 / 3 + 0) / 2)
    assert agreement(row(0, 0), row(0, 0), classes=2) == 0


def test_continuity_is_dice_between_neighbouring_slices():
    slices = torch.cat([row(1, 1, 0), row(0, 1, 1), row(0, 1, 1)])
    assert continuity(slices, classes=2) == pytest.approx(2 * (1 + 2) / 8)


def test_a_piece_is_new_if_the_source_draws_under_a_tenth_of_it_in_the_same_class():
    adapted = row(*[1] * 10, 0, *[1] * 11, 0, 2)
    source = row(1, *[0] * 10, 1, *[0] * 11, 1)
    assert new_structures(adapted, source).flatten().tolist() == [0] * 11 + [1] * 11 + [0, 1]


@pytest.mark.parametrize("slices", [1, 6])
def test_a_solid_mask_outranks_speckle_and_an_empty_one_scores_zero(slices):
    def quality(volume):
        adapter = adapt(nn.Identity(), "source")
        adapter.predict_volume(volume)
        return adapter.quality()

    empty = -torch.ones(slices, 1, 32, 32)
    solid = empty.clone()
    solid[..., 10:22, 10:22] = 1
    speckle = torch.randn(empty.shape, generator=torch.Generator().manual_seed(0)) - 1
    assert quality(solid) > 0.9
    assert 0 < quality(speckle) < 0.5
    assert quality(empty) == 0

"""Other views of a batch: geometric ones, which are undone, and simulated scanners."""

import pytest
import torch
from tiny_networks import scan
from torch.testing import assert_close

from medtta.models.outputs import Output
from medtta.quality.perturbations import (
    SHIFTS,
    View,
    average_over_views,
    random_shift,
    standard_views,
)

BINARY = Output("sigmoid", 1)
# Linear about the centre, so that interpolation is exact away from the border.
RAMP = ((torch.arange(20.0) - 9.5)[:, None] + 2 * (torch.arange(30.0) - 14.5))[None, None] / 20


def test_a_view_magnifies_about_the_centre_and_mirrors_left_to_right():
    assert_close(View(2.0).apply(RAMP), RAMP / 2)
    assert View(mirrored=True).apply(torch.tensor([[[[1, 2], [3, 4]]]])).tolist() == [
        [[[2, 1], [4, 3]]]
    ]


@pytest.mark.parametrize("view", [View(0.8), View(1.25), View(1, True), View(1.25, True)], ids=str)
@pytest.mark.parametrize("leading", [(2, 3), (2, 3, 2)])
def test_a_view_undoes_its_geometry(view, leading):
    batch = RAMP[0, 0] + torch.arange(float(torch.Size(leading).numel())).view(*leading, 1, 1)
    assert not torch.allclose(view.apply(batch), batch, atol=0.1)
    assert_close(view.undo(view.apply(batch))[..., 3:-3, 4:-4], batch[..., 3:-3, 4:-4])


def test_views_of_a_pointwise_network_average_to_its_own_prediction():
    averaged = average_over_views(lambda x: x, BINARY, RAMP, RAMP, standard_views(flips=True))
    assert_close(averaged[:, :, 1], RAMP.sigmoid(), atol=0.005, rtol=0)


def test_probabilities_are_averaged_and_only_where_a_view_shows_the_pixel():
    batch = torch.zeros(1, 1, 4, 8)
    plain, other = (batch + 0.5).logit(), (batch + 0.9).logit()
    averaged = average_over_views(lambda _: other, BINARY, batch, plain, [View(2.0)])
    expected = torch.full((4, 8), 0.5)
    expected[1:3, 2:6] = 0.7
    assert_close(averaged[0, 0, 1], expected)


def test_mirroring_takes_permission():
    assert not any(view.mirrored for view in standard_views(flips=False))
    assert any(view.mirrored for view in standard_views(flips=True))


@pytest.mark.parametrize("shift", [*SHIFTS.values(), random_shift])
@pytest.mark.parametrize("shape", [(4, 2, 12, 10), (2, 2, 2, 12, 10)])
def test_a_shift_is_seeded_and_keeps_each_channels_mean_and_deviation(shift, shape):
    batch = scan(0, channels=2).view(shape) + 5
    shifted, again, other = (shift(batch, torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert torch.equal(shifted, again)
    assert not torch.allclose(shifted, other, atol=1e-3)
    assert_close(*(torch.std_mean(x.transpose(0, 1).flatten(1), 1) for x in (shifted, batch)))
    assert_close(shift(torch.ones(shape), torch.Generator()), torch.ones(shape))

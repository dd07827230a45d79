import math

import pytest
import torch
from torch.testing import assert_close

from medtta.adapter.pixels import entropy, masked_mean, sample_by_class


def sampled(labels, count, seed=0, stride=1):
    """From (B, G, ...) labels among three classes. Each feature is its own place in the map."""
    log_p = (5.0 * torch.eye(3)[labels]).log_softmax(-1).movedim(-1, 2)
    coarse = [len(labels), *(n // stride for n in labels.shape[2:])]
    places = torch.stack(torch.meshgrid(*map(torch.arange, coarse), indexing="ij"), 1)
    return sample_by_class(log_p, places.float(), count, torch.Generator().manual_seed(seed))


def places(pixels, choice, label):
    return sorted(pixels.features[choice, label][pixels.present[choice, label]].long().tolist())


def test_entropy_is_in_nats():
    log_p = torch.tensor([[[0.5, 0.25, 0.25]]]).log()
    assert entropy(log_p).item() == pytest.approx(1.5 * math.log(2))


def test_a_masked_mean_of_nothing_is_zero_with_zero_gradient():
    values = torch.tensor([1.0, 2.0, 6.0], requires_grad=True)
    assert masked_mean(values, values > 1).item() == 4
    nothing = masked_mean(values, values > 9)
    nothing.backward()
    assert (nothing.item(), values.grad.tolist()) == (0, [0, 0, 0])


def test_background_cannot_flood_a_small_class_and_an_absent_one_is_empty():
    labels = torch.zeros(2, 1, 8, 6, dtype=torch.long)
    labels[0, 0, 2, 5] = labels[1, 0, 7, 0] = 1
    pixels = sampled(labels, 5)
    assert pixels.present.sum(2).tolist() == [[5, 2, 0]]
    assert places(pixels, 0, 1) == [[0, 2, 5], [1, 7, 0]]


@pytest.mark.parametrize("space", [(4, 3), (2, 4, 3)])
def test_a_large_enough_sample_holds_each_pixel_of_each_choice_once(space):
    labels = torch.randint(3, (2, 2, *space), generator=torch.Generator().manual_seed(0))
    pixels = sampled(labels, 1000)
    for choice in range(2):
        for label in range(3):
            assert places(pixels, choice, label) == (labels[:, choice] == label).nonzero().tolist()
            held = pixels.log_p[choice, label][pixels.present[choice, label]]
            assert (held.argmax(1) == label).all()


def test_a_pixel_takes_the_coarser_feature_that_covers_it():
    labels = torch.zeros(1, 1, 8, 12, dtype=torch.long)
    labels[0, 0, 3, 4] = labels[0, 0, 7, 11] = 2
    assert places(sampled(labels, 5, stride=4), 0, 2) == [[0, 0, 1], [0, 1, 2]]


def test_every_pixel_of_a_class_is_as_likely():
    labels = torch.zeros(2, 1, 2, 2, dtype=torch.long)
    drawn = torch.tensor(
        [place for s in range(300) for place in places(sampled(labels, 2, s), 0, 0)]
    )
    rates = (drawn @ torch.tensor([4, 2, 1])).bincount() / 300
    assert_close(rates, torch.full((8,), 0.25), atol=0.09, rtol=0)

"""T3A and LAME, which relabel pixels by their features."""

from itertools import product

import numpy as np
import pytest
import torch
from plain_maths import BATCHES, assert_near, entropy, every_output, rows
from tiny_networks import OUTPUTS, adapt, tiny
from torch.nn.functional import normalize


def features_of(network, batch):
    return network.body(batch).detach().movedim(1, -1).flatten(0, -2)


@every_output
def test_t3a_classifies_by_the_surest_pixels_so_far_this_batchs_among_them(output):
    channels, kind = OUTPUTS[output]
    network = tiny("batch", channels)
    adapter = adapt(network, "t3a", output=kind, pixels=1000, bank_size=10)
    for count, batch in enumerate(BATCHES, 1):
        seen, expected = torch.cat(BATCHES[:count]), []
        for p in rows(network(seen), output):
            order = entropy(p).argsort()
            surest = [order[p.argmax(1)[order] == k][:10] for k in range(p.shape[1])]
            sums = torch.stack([normalize(features_of(network, seen)[i]).sum(0) for i in surest])
            expected.append((features_of(network, batch) @ normalize(sums).T).softmax(1))
        assert_near(rows(adapter(batch), output), torch.stack(expected), 1e-5)


def test_t3a_never_predicts_a_class_that_it_has_not_seen():
    network = tiny()
    network.head.bias.data[1] -= 100
    assert adapt(network, "t3a")(BATCHES[0]).argmax(1).unique().tolist() == [0, 2]


@every_output
@pytest.mark.parametrize("space", [(4, 5), (2, 2, 5)])
def test_lame_is_the_dense_iteration_on_a_graph_of_near_pixels(output, space):
    channels, kind = OUTPUTS[output]
    network = tiny("batch", channels, dims=len(space))
    batch = BATCHES[0][..., :4, :5].reshape(2, 1, *space)
    places = np.array([*np.ndindex(2, *space)])
    linked = torch.zeros(40, 40, dtype=torch.bool)
    for i, j in product(range(40), repeat=2):
        sample, *offsets = abs(places[i] - places[j])
        linked[i, j] = bool(sample == 0 and np.count_nonzero(offsets) == 1 and max(offsets) <= 2)
    unit = normalize(features_of(network, batch))
    distances = (unit[:, None] - unit).norm(dim=2)
    weights = linked * torch.exp(-(distances**2) / (2 * distances[linked].mean() ** 2))
    labels = s = rows(network(batch), output)
    for _ in range(3):
        labels = (s.log() + weights @ labels).softmax(2)
    adapter = adapt(network, "lame", output=kind, reach=2, iterations=3)
    assert_near(rows(adapter(batch), output), labels, 1e-4)

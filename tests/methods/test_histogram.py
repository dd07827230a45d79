import torch
from plain_maths import assert_near
from tiny_networks import adapt, tiny

from medtta.adapter.calibration import Calibration
from medtta.models.network import weights_hash


def matching(network, quantiles, **settings):
    parts = {"intensity": {"quantiles": torch.tensor(quantiles)}}
    calibration = Calibration(weights_hash(network), parts)
    return adapt(network, "histogram", calibration=calibration, **settings)


def test_each_channel_of_the_whole_case_is_mapped_linearly_between_quantiles():
    network = tiny(inputs=2)
    volume = torch.tensor([[0, 1, 2, 4, 10], [50, 40, 30, 20, 10]]).T.reshape(5, 2, 1, 1)
    expected = torch.tensor([[-1, -0.5, 0, 1, 4], [2, 1.5, 1, 0.5, 0]]).T.reshape(5, 2, 1, 1)
    adapter = matching(network, [[-1.0, 0, 4], [0, 1, 2]], batch_size=2)
    assert_near(adapter.predict_volume(volume), network(expected))
    assert_near(adapter.corrected, expected)
    assert_near(adapter(volume), network(expected))


def test_a_flat_background_takes_the_mean_of_the_quantiles_that_it_fills():
    adapter = matching(tiny(), [[0.0, 1, 5, 7, 9]])
    adapter(torch.tensor([3, 3, 3, 4, 6]).view(1, 1, 1, 5))
    assert adapter.corrected.flatten().tolist() == [2, 2, 2, 7, 9]

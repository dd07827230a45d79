import math

import pytest
import torch
from plain_maths import BATCHES, PLAIN, Learner, assert_near, entropy, every_output, rows
from tiny_networks import OUTPUTS, adapt, shifted_scan, tiny
from torch.nn.functional import normalize

from medtta import InputError
from medtta.adapter.pixels import PixelBank, Pixels
from medtta.methods.tsd import clustering_loss, distillation_loss

WHOLE = {
    "steady": False,
    "pixels": 1000,  # every one, so that nothing is left to chance
    "bank_size": 20,
    "neighbours": 3,
    "temperature": 0.5,
    "mslc": 2.0,
    "distillation": True,
    "entropy_filter": True,
    "consistency_filter": True,
}


def one_each(features, probabilities, present=(True, True)):
    """A pixel for each of two classes."""
    features, log_p = torch.tensor(features).float(), torch.tensor(probabilities).log()
    features, log_p = (t.view(1, 2, 1, 2).requires_grad_() for t in (features, log_p))
    return Pixels(features, log_p, torch.tensor(present).view(1, 2, 1))


def bank_on_the_axes(present=(True, True)):
    bank = PixelBank(4)
    bank.add(one_each([[2, 0], [0, 5]], [[0.9, 0.1], [0.2, 0.8]], present))
    return bank


def arrivals(present=(True, True)):
    """Their cosines to the axes are (1, 0) and (0.8, 0.6): the second looks like class 0."""
    return one_each([[3, 0], [4, 3]], [[0.7, 0.3], [0.4, 0.6]], present)


def test_distillation_is_the_cross_entropy_to_the_prototypes_on_consistent_pixels():
    first = 0.7 * math.log(1 + math.exp(-2)) + 0.3 * math.log(1 + math.exp(2))
    second = 0.4 * math.log(1 + math.exp(-0.4)) + 0.6 * math.log(1 + math.exp(0.4))
    for filtered, expected in ((True, first), (False, (first + second) / 2)):
        loss = distillation_loss(arrivals(), bank_on_the_axes(), 0.5, filtered)
        assert loss.item() == pytest.approx(expected)


def test_clustering_weights_each_neighbours_distance_by_its_cosine():
    nearest, next_nearest = [1 * 0.08, 0.8 * 0.5], [0 * 0.5, 0.6 * 0.08]
    both = nearest + next_nearest
    for neighbours, terms in ((1, nearest), (2, both), (50, both)):
        loss = clustering_loss(arrivals(), bank_on_the_axes(), neighbours)
        assert loss.item() == pytest.approx(sum(terms) / len(terms))


def test_distillation_moves_only_features_and_clustering_only_predictions():
    pixels = arrivals()
    distillation_loss(pixels, bank_on_the_axes(), 1.0, False).backward()
    assert pixels.features.grad.any() and pixels.log_p.grad is None
    pixels = arrivals()
    clustering_loss(pixels, bank_on_the_axes(), 2).backward()
    assert pixels.log_p.grad.any() and pixels.features.grad is None


def test_a_class_absent_from_the_batch_and_the_bank_takes_no_part():
    pixels, bank = arrivals((True, False)), bank_on_the_axes((True, False))
    distillation = distillation_loss(pixels, bank, 1.0, True)
    distillation.backward()
    assert distillation.item() == 0
    assert not pixels.features.grad.any()
    assert clustering_loss(pixels, bank, 3).item() == pytest.approx(0.08)


def terms_of_one_choice(z, s, bank, settings):
    """Add pixels to `bank`, a list of (z, s), filter it, and return both losses' terms."""
    bank += zip(z.detach(), s.detach(), strict=True)
    bank.sort(key=lambda entry: float(entropy(entry[1])))
    by_class = [[e for e in bank if e[1].argmax() == k] for k in range(s.shape[1])]
    by_class = [entries[: settings["bank_size"]] for entries in by_class]
    bank[:] = [entry for entries in by_class for entry in entries]
    prototypes = torch.stack([sum(z for z, _ in entries) for entries in by_class])
    y = (normalize(z) @ normalize(prototypes).T / settings["temperature"]).softmax(1)
    distillation = -(s.detach() * y.log()).sum(1)
    if settings["consistency_filter"]:
        distillation = distillation[y.argmax(1) == s.argmax(1)]
    held_z, held_s = map(torch.stack, zip(*bank, strict=True))
    cosines, nearest = (normalize(z.detach()) @ normalize(held_z).T).topk(settings["neighbours"])
    return distillation, cosines * (s[:, None] - held_s[nearest]).square().sum(2)


@every_output
@pytest.mark.parametrize(
    "ablation", [{}, {"consistency_filter": False}, {"distillation": False}, {"mslc": 0}], ids=str
)
def test_the_stream_follows_the_papers_algorithm(output, ablation):
    (channels, kind), settings = OUTPUTS[output], WHOLE | ablation
    adapter = adapt(tiny("batch", channels), "tsd", output=kind, **PLAIN | settings)
    learner, banks = Learner(tiny("batch", channels)), [[], []]
    for batch in (batch[:1] for batch in BATCHES[:3]):
        assert_near(adapter(batch), learner(batch))
        z = learner.network.body(batch).movedim(1, -1).flatten(0, 2)
        choices = zip(rows(learner(batch), output), banks, strict=False)
        terms = [terms_of_one_choice(z, s, bank, settings) for s, bank in choices]
        distillation, clustering = (torch.cat(parts).mean() for parts in zip(*terms, strict=True))
        learner.descend(settings["distillation"] * distillation + settings["mslc"] * clustering)


def test_the_entropy_filter_decides_how_sure_the_bank_is():
    def bank_entropy(entropy_filter):
        settings = PLAIN | WHOLE | {"entropy_filter": entropy_filter, "pixels": 8, "bank_size": 10}
        adapter = adapt(tiny(), "tsd", **settings, batch_size=1)
        adapter.predict_volume(torch.cat(BATCHES))
        assert adapter.bank.filled.sum(2).tolist() == [[10, 10, 10]]
        return entropy(adapter.bank.probabilities).mean()

    assert bank_entropy(True) < bank_entropy(False) / 2


def test_the_seed_chooses_the_pixels():
    settings = PLAIN | WHOLE | {"pixels": 4, "predict": "after"}
    first, second = (adapt(tiny(), "tsd", seed=seed, **settings)(BATCHES[0]) for seed in (0, 1))
    assert not torch.allclose(first, second, atol=1e-3)


def test_switching_off_both_losses_is_refused():
    with pytest.raises(InputError, match="there is no loss"):
        adapt(tiny(), "tsd", distillation=False, mslc=0)


def test_a_long_stream_of_pictures_moves_the_weights_no_further_than_a_short_one():
    def drift(steady):
        adapter, distances = adapt(tiny(), "tsd", steady=steady, pixels=16, bank_size=20), []
        for seed in range(150):
            adapter(shifted_scan(seed, slices=1))
            moved = [w - adapter.source_weights[name] for name, w in adapter.trained.items()]
            distances.append(torch.cat(moved).norm().item())
        return distances[-1] / distances[74]

    assert drift(steady=True) < 1.15 < 1.5 < drift(steady=False)


def test_background_alone_teaches_it_nothing():
    network = tiny()
    network.head.bias.data[0] += 20
    adapter = adapt(network, "tsd")
    adapter(BATCHES[0])
    assert_near(adapter.export(), network.state_dict())

"""Tent, PL, SHOT, ETA, EATA, SAR and GraTa, step for step against their formulas."""

import math

import pytest
import torch
from plain_maths import (
    BATCHES,
    PLAIN,
    Learner,
    assert_descends,
    assert_near,
    entropy,
    every_output,
    rows,
)
from tiny_networks import OUTPUTS, adapt, calibration_of, tiny
from torch.nn.functional import cosine_similarity

from medtta import InputError
from medtta.quality.perturbations import View


def pair(method, output="softmax", **settings):
    channels, kind = OUTPUTS[output]
    network, settings = tiny("batch", channels), PLAIN | settings
    return adapt(network, method, output=kind, **settings), Learner(network, settings["lr"])


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@every_output
def test_tent_descends_the_mean_entropy(output):
    assert_descends(*pair("tent", output), lambda logits: entropy(rows(logits, output)).mean())


@every_output
def test_pl_descends_the_cross_entropy_of_confident_pixels(output):
    def loss(logits):
        confidence = rows(logits, output).amax(2)
        assert (confidence <= 0.8).any()
        return -confidence[confidence > 0.8].log().mean()

    assert_descends(*pair("pl", output, threshold=0.8), loss)


def test_pl_learns_nothing_without_a_confident_pixel():
    adapter, source = pair("pl", threshold=1.0, predict="after")
    assert_near(adapter(BATCHES[0]), source(BATCHES[0]))


def shot_loss(p, prior):
    shares = p.mean(1)
    return entropy(p).mean() + (shares * (shares / prior).log()).sum(1).mean()


@pytest.mark.parametrize(
    ("output", "prior", "shares"),
    [
        ("softmax", "uniform", [1 / 3] * 3),
        ("softmax", (0.8, 0.15, 0.05), [0.8, 0.15, 0.05]),
        ("binary", (0.1,), [0.9, 0.1]),
        ("multilabel", (0.1, 0.7), [[0.9, 0.1], [0.3, 0.7]]),
    ],
)
def test_shot_adds_the_divergence_from_a_stated_prior(output, prior, shares):
    assert_descends(
        *pair("shot", output, prior=prior),
        lambda logits: shot_loss(rows(logits, output), torch.tensor(shares)),
    )


def test_shot_takes_the_sources_prior_from_the_calibration():
    adapter, learner = pair("shot", prior="source", calibration=calibration_of())
    shares = calibration_of()["prior"]["shares"]
    assert_descends(adapter, learner, lambda logits: shot_loss(rows(logits), shares))
    assert not adapter.notes


def test_shot_falls_back_on_the_streams_mean_prediction_and_says_so():
    (adapter, learner), seen = pair("shot", prior="source"), []

    def loss(logits):
        seen.append(rows(logits).detach().mean(1))
        return shot_loss(rows(logits), sum(seen) / len(seen))

    assert_descends(adapter, learner, loss)
    assert "prior" in adapter.notes[0]


def test_shot_refuses_a_prior_for_another_number_of_classes():
    with pytest.raises(InputError, match="expected 3 shares"):
        pair("shot", prior=(0.5, 0.5))[0](BATCHES[0])


def eta_loss(output, similarity_limit):
    means = {}

    def loss(logits):
        terms = []
        for choice, p in enumerate(rows(logits, output)):
            h, limit = entropy(p), 0.4 * math.log(p.shape[1])
            keep = h < limit
            if choice in means:
                novel = cosine_similarity(p, means[choice][None]) < similarity_limit
                keep = keep & novel
            if keep.any():
                means[choice] = 0.9 * means.get(choice, 0) + 0.1 * p[keep].detach().mean(0)
            terms.append((h * (limit - h.detach()).exp())[keep])
        return torch.cat(terms).mean()

    return loss


@every_output
def test_eta_weights_the_entropy_of_reliable_and_novel_pixels(output):
    adapter, learner = pair("eta", output, entropy_limit=0.4, similarity_limit=0.75)
    assert_descends(adapter, learner, eta_loss(output, 0.75))


def test_eta_takes_no_step_when_it_keeps_nothing():
    adapter, _ = pair("eta", entropy_limit=0.4, similarity_limit=1e-6)
    adapter(BATCHES[0])  # from now on, no pixel is novel enough
    assert_near(adapter(BATCHES[1]), adapter(BATCHES[1]))


def test_eata_adds_the_fisher_weighted_drift():
    settings = {"entropy_limit": 0.4, "similarity_limit": 0.7, "fisher": 30}
    adapter, learner = pair("eata", calibration=calibration_of(), **settings)
    names = ["body.1.weight", "body.1.bias", "body.5.weight", "body.5.bias"]
    fisher = flat(calibration_of()["fisher"][name] for name in names)
    source, eta = flat(learner.weights).detach(), eta_loss("softmax", 0.7)

    def loss(logits):
        return eta(logits) + 30 * (fisher * (flat(learner.weights) - source) ** 2).mean()

    assert_descends(adapter, learner, loss)


@every_output
def test_sar_descends_the_gradient_from_the_worst_nearby_weights(output):
    adapter, learner = pair("sar", output, entropy_limit=0.5, radius=0.3, recover_below=0)
    limit = 0.5 * math.log(3 if output == "softmax" else 2)
    for batch in BATCHES:
        assert_near(adapter(batch), learner(batch))
        h = entropy(rows(learner(batch), output))
        slopes = learner.gradient(h[h < limit].mean())

        def loss_of(moved, batch=batch, reliable=h < limit):
            again = entropy(rows(moved(batch), output))[reliable]
            return again[again < limit].mean()

        learner.apply(learner.gradient_at([0.3 * s / flat(slopes).norm() for s in slopes], loss_of))


def test_sar_starts_afresh_when_its_loss_collapses():
    adapter, source = pair("sar", entropy_limit=1.0, recover_below=0.8)
    stream = [adapter(BATCHES[0]) for _ in range(30)]
    restarts = [t for t in range(30) if torch.allclose(stream[t], source(BATCHES[0]), atol=1e-4)]
    period = restarts[1]
    assert period > 2
    assert restarts == list(range(0, 30, period))
    assert torch.equal(stream[period + 2], stream[2])


@every_output
def test_grata_scales_a_consistency_step_by_its_alignment(output, monkeypatch):
    monkeypatch.setattr("medtta.methods.grata.random_shift", lambda batch, _: 0.5 * batch + 0.3)
    monkeypatch.setattr("medtta.methods.grata.standard_views", lambda _: [View(mirrored=True)])
    adapter, learner = pair("grata", output, predict="after")
    for batch in BATCHES:

        def consistency(moved, batch=batch):
            views = moved(batch), moved(batch.flip(-1)).flip(-1)
            target = sum(rows(logits.detach(), output) for logits in views) / 2
            return -(target * rows(moved(0.5 * batch + 0.3), output).log()).sum(2).mean()

        first = learner.gradient(entropy(rows(learner(batch), output)).mean())
        second = learner.gradient_at([-slope for slope in first], consistency)
        cosine = cosine_similarity(flat(first), flat(second), 0).item()
        learner.adam.param_groups[0]["lr"] = PLAIN["lr"] * (1 + cosine) ** 2 / 4
        learner.apply(second)
        assert_near(adapter(batch), learner(batch))

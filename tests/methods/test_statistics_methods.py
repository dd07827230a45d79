"""Methods that leave the weights alone and choose the norm statistics: from source to VPTTA."""

import math

import numpy as np
import pytest
import torch
from plain_maths import (
    BATCHES,
    assert_near,
    batch_moments,
    entropy,
    every_output,
    normalised_by,
    rows,
    source_moments,
)
from tiny_networks import OUTPUTS, adapt, calibration_of, shifted_scan, tiny
from torch.nn.functional import cosine_similarity

from medtta import InputError


def blended(layer, own, share):
    return [share * a + (1 - share) * b for a, b in zip(own, source_moments(layer), strict=True)]


@pytest.mark.parametrize("norm", ["batch", "instance", "group"])
def test_source_is_the_network_in_eval_mode(norm):
    adapter = adapt(tiny(norm).train(), "source")
    assert_near(adapter(BATCHES[0]), tiny(norm)(BATCHES[0]), 1e-4)
    assert adapter.outcome.decision == "source"


def test_bn_normalises_each_batch_by_itself():
    expected = [normalised_by(lambda _, x: batch_moments(x), tiny(), batch) for batch in BATCHES]
    adapter = adapt(tiny(), "bn", batch_size=2, order="sequential")
    assert_near(adapter.predict_volume(torch.cat(BATCHES)), torch.cat(expected))


@pytest.mark.parametrize("stated", [None, 0.25])
def test_ttn_mixes_by_the_calibrated_alpha_unless_one_is_stated(stated):
    network, calibration = tiny(), calibration_of()
    learnt = {network.get_submodule(n): a.view(-1, 1, 1) for n, a in calibration["ttn"].items()}

    def moments(layer, x):
        alpha, own = stated or learnt[layer], batch_moments(x)
        mean, var = blended(layer, own, alpha)
        return mean, var + alpha * (1 - alpha) * (own[0] - source_moments(layer)[0]) ** 2

    adapter = adapt(network, "ttn", alpha=stated, calibration=calibration)
    assert_near(adapter(BATCHES[0]), normalised_by(moments, network, BATCHES[0]))
    assert not adapter.notes


def test_ttn_without_source_data_says_that_its_alpha_is_fixed():
    assert "α is fixed" in adapt(tiny(), "ttn", alpha=None).notes[0]


@pytest.mark.parametrize(("norm", "alpha"), [("batch", 0), ("instance", 1), ("group", 1)])
def test_ttn_refuses_the_alpha_that_is_the_network_unchanged(norm, alpha):
    with pytest.raises(InputError, match="unchanged"):
        adapt(tiny(norm), "ttn", alpha=alpha, calibration=calibration_of(norm))


@every_output
def test_intent_weights_six_blends_by_their_balanced_entropy(output):
    channels, kind = OUTPUTS[output]
    network = tiny("batch", channels)
    adapter = adapt(network, "intent", output=kind)
    for image in BATCHES[0].split(1):
        own = {}
        normalised_by(lambda n, x, own=own: own.setdefault(n, batch_moments(x)), network, image)
        predictions, scores = [], []
        for share in np.linspace(0, 1, 6):
            blends = {layer: blended(layer, moments, share) for layer, moments in own.items()}
            p = rows(normalised_by(lambda n, _, blends=blends: blends[n], network, image), output)
            by_class = [entropy(p)[p.argmax(2) == k].mean() for k in p.argmax(2).unique()]
            predictions.append(p)
            scores.append(-torch.stack(by_class).mean().item())
        weights = np.exp((np.array(scores) - min(scores)) / np.ptp(scores))
        expected = sum(p * w for p, w in zip(predictions, weights / weights.sum(), strict=True))
        assert_near(rows(adapter(image), output), expected, 1e-4)


def prompted(network, image, prompt, share):
    """The logits and VPTTA's loss, for a 3 × 3 prompt on a 12 × 10 image."""
    spectrum = torch.fft.fftshift(torch.fft.fft2(image), (2, 3))
    amplitude = spectrum.abs() * torch.nn.functional.pad(prompt, (4, 3, 5, 4), value=1)
    spectrum = torch.fft.ifftshift(torch.polar(amplitude, spectrum.angle()), (2, 3))
    gaps = []

    def moments(layer, x):
        own_mean, own_var = batch_moments(x)
        mean, var = blended(layer, (own_mean.detach(), own_var.detach()), share)
        gaps.append((mean - own_mean).abs().mean() + (var.sqrt() - own_var.sqrt()).abs().mean())
        return mean, var

    return normalised_by(moments, network, torch.fft.ifft2(spectrum).real), sum(gaps) / len(gaps)


def test_vptta_steps_a_low_frequency_prompt_from_those_of_similar_recent_images():
    network, prompt, memory = tiny(inputs=2), torch.ones(2, 3, 3, requires_grad=True), []
    adapter = adapt(network, "vptta", lr=0.05, prompt_size=3, warm_up=4.0)
    adam = torch.optim.Adam([prompt], 0.05, betas=(0.9, 0.99))
    for count, image in enumerate(shifted_scan(0, slices=46, channels=2).split(1), 1):
        key = torch.fft.fftshift(torch.fft.fft2(image), (2, 3))[0, :, 5:8, 4:7].abs().flatten()
        prompt.data = torch.ones(2, 3, 3)
        if len(memory) >= 16:
            keys, prompts = map(torch.stack, zip(*memory[-40:], strict=True))
            cosines, nearest = cosine_similarity(keys, key[None]).topk(16)
            prompt.data = torch.tensordot((cosines / 0.2).softmax(0), prompts[nearest], 1)
        share = 1 / (math.sqrt(count) / 4 + 1)
        (prompt.grad,) = torch.autograd.grad(prompted(network, image, prompt, share)[1], prompt)
        adam.step()
        memory.append((key, prompt.detach().clone()))
        assert_near(adapter(image), prompted(network, image, prompt, share)[0], 2e-3)

"""What is measured on source scans, and the file that carries it."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors import safe_open
from tiny_networks import EXACT, adapt, calibration_of, scan, shifted_scan, tiny
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from medtta import InputError
from medtta.adapter.calibration import Calibration
from medtta.models.network import Network, weights_hash
from medtta.training.calibration import PARTS, calibrate, gradient_distance_prior, task_loss
from medtta.training.cases import SourceCase

SCANS = [scan(1), shifted_scan(2), scan(3)]
UNLABELLED = [SourceCase(slices) for slices in SCANS]
LABELLED = [SourceCase(x, tiny()(x).argmax(1, keepdim=True).to(torch.uint8)) for x in SCANS]


def measure(part, network, cases=UNLABELLED, **options):
    calibration = calibrate(network, cases, [part], **EXACT | options)
    assert calibration.parts == {part}
    return calibration[part]


@pytest.mark.parametrize(("norm", "group"), [("batch", 1), ("instance", 1), ("group", 3)])
def test_statistics_are_those_entering_each_norm_and_their_spreads(norm, group):
    network = tiny(norm)
    found = measure("statistics", network)
    assert set(found) == {"body.1", "body.5"}
    cases = np.stack([network.body[:5](x).detach().flatten(2) for x in SCANS])  # (3, 4, 6, pixels)
    slices = cases.reshape(12, 6 // group, -1).repeat(group, axis=1)
    expected = [
        cases.mean((0, 1, 3)),
        cases.var((0, 1, 3)),
        slices.mean(2).std(0),
        slices.var(2).std(0),
        cases.mean((1, 3)).std(0),
        cases.std((1, 3)).std(0),
    ]
    assert_allclose(found["body.5"][:6], expected, atol=1e-5)


def test_intensity_quantiles_are_each_channels_averaged_over_cases():
    scans = [scan(0, channels=2), shifted_scan(1, channels=2)]
    found = measure("intensity", tiny(inputs=2), [SourceCase(x) for x in scans])["quantiles"]
    levels = np.linspace(0, 1, found.shape[1])
    expected = np.mean([np.quantile(x.numpy(), levels, axis=(0, 2, 3)).T for x in scans], 0)
    assert_allclose(found, expected, atol=1e-4)


def test_cottas_threshold_is_the_fifth_percentile_of_confidence_less_a_twentieth():
    confidence = tiny()(torch.cat(SCANS)).softmax(1).amax(1).detach().numpy()
    found = measure("confidence", tiny())["threshold"].item()
    assert found == pytest.approx(np.quantile(confidence, 0.05) - 0.05, abs=0.003)


def test_the_prior_comes_from_labels_or_else_from_the_networks_masks():
    labels = torch.zeros(4, 2, 12, 10, dtype=torch.uint8)
    labels[0, 0] = 1
    found = measure("prior", tiny(), [SourceCase(SCANS[0], 2 * labels[:, :1])])
    assert found["shares"].tolist() == [[0.75, 0, 0.25]]
    found = measure("prior", tiny("batch", 2), [SourceCase(SCANS[0], labels)], output="sigmoid")
    assert found["shares"].tolist() == [[0.75, 0.25], [1, 0]]
    masks = tiny()(torch.cat(SCANS)).argmax(1).numpy()
    expected = [[np.mean(masks == label) for label in range(3)]]
    assert_allclose(measure("prior", tiny())["shares"], expected, atol=1e-3)


def test_fisher_weights_are_squared_batch_gradients_of_self_labelled_cross_entropy():
    network, squares = tiny(), 0
    names = ["body.1.weight", "body.1.bias", "body.5.weight", "body.5.bias"]
    for x in SCANS:
        loss = cross_entropy(network(x), network(x).argmax(1))
        squares += torch.stack(torch.autograd.grad(loss, [*map(network.get_parameter, names)])) ** 2
    expected = dict(zip(names, squares / squares.mean(), strict=True))
    assert_close(measure("fisher", network), expected, atol=1e-3, rtol=1e-3)


def test_ttns_prior_grows_with_the_distance_between_clean_and_shifted_gradients():
    same, across, opposite = [3.0, 0], [0, 2.0], [-5.0, 0]  # over two batches, against (1, 0)
    by_channel = [(same, same), (across, across), (same, opposite), (opposite, opposite)]
    shifted = torch.tensor(by_channel).permute(2, 1, 0) * 1e-9
    clean = torch.tensor([1e-9, 0]).view(2, 1, 1).expand_as(shifted)
    assert_close(gradient_distance_prior(clean, shifted), torch.tensor([0, 0.25, 0.25, 1]))


def test_ttns_task_loss_is_cross_entropy_plus_the_foregrounds_dice_loss():
    logits = torch.tensor([0.8, 0.4]).logit().view(1, 1, 1, 2)
    network = Network(nn.Identity(), **EXACT)
    network.inspect(logits)
    loss = task_loss(network, logits, torch.tensor([[[[1, 0]]]]))
    dice = (2 * 0.8 + 1) / (1.2 + 1 + 1)
    assert loss.item() == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2 + 1 - dice)


def test_ttns_alpha_learns_to_make_up_for_source_statistics_that_mislead():
    stale, x, labels = tiny(), SCANS[0], LABELLED[0].targets[:, 0].long()
    stale.body[5].running_mean[:3] += 2 * stale.body[5].running_var[:3].sqrt()
    calibration = calibrate(stale, LABELLED, ["ttn"], **EXACT)
    logits = adapt(stale, "ttn", alpha=None, calibration=calibration)(x)
    assert cross_entropy(logits, labels) < cross_entropy(stale(x), labels) / 2
    alphas = torch.cat([*calibration["ttn"].values()])
    assert 0 <= alphas.min() < alphas.max() <= 1


def test_unlabelled_scans_give_all_but_ttns_alpha_and_no_norm_gives_no_affine_parts():
    assert calibration_of().parts == set(PARTS)
    assert calibrate(tiny(), UNLABELLED, **EXACT).parts == set(PARTS) - {"ttn"}
    bare = calibrate(tiny("none"), LABELLED, **EXACT).parts
    assert {"intensity", "confidence", "prior", "statistics"} <= bare
    assert not bare & {"fisher", "ttn"}


def test_calibrating_is_seeded_and_touches_neither_the_model_nor_the_global_generator():
    network, drawn = tiny().train(), torch.get_rng_state()
    with torch.inference_mode():
        first = calibrate(network, LABELLED, seed=1, **EXACT)
    assert torch.equal(torch.get_rng_state(), drawn)
    assert_close(network.state_dict(), tiny().state_dict(), atol=0, rtol=0)
    assert network.training
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    assert_close(
        calibrate(tiny(), LABELLED, seed=1, **EXACT).tensors, first.tensors, atol=0, rtol=0
    )


def test_the_file_serves_its_own_weights_and_no_others(tmp_path):
    path = tmp_path / "model.calibration.safetensors"
    calibration_of().save(path)
    assert_close(Calibration.load(path).tensors, calibration_of().tensors, atol=0, rtol=0)
    from_file, in_memory = (adapt(tiny(), "ttn", calibration=c) for c in (path, calibration_of()))
    assert torch.equal(from_file(SCANS[1]), in_memory(SCANS[1]))
    for given in (path, calibration_of()):
        with pytest.raises(InputError, match=r"made for other weights.*medtta calibrate"):
            adapt(tiny(seed=1), "ttn", calibration=given)


def test_the_file_holds_no_images_and_nothing_case_by_case(tmp_path):
    def layout(cases):
        calibrate(tiny(), cases, **EXACT).save(tmp_path / "calibration")
        with safe_open(tmp_path / "calibration", "pt") as file:
            names = file.keys()
            return file.metadata(), {name: file.get_slice(name).get_shape() for name in names}

    metadata, shapes = layout(UNLABELLED)
    assert layout([SourceCase(scan(9, slices=7, size=(20, 16)))] * 5) == (metadata, shapes)
    assert set(metadata) == {"format", "version", "weights"}
    assert metadata["weights"] == weights_hash(tiny())


@pytest.mark.parametrize(
    ("cases", "parts", "message"),
    [
        ([], None, "at least one source scan"),
        ([SourceCase(scan(0, channels=2))], None, "takes 1 channel"),
        ([SourceCase(SCANS[0].log())], None, "NaN"),
        ([SourceCase(SCANS[0], LABELLED[0].targets + 3)], ["prior"], "label"),
        (UNLABELLED, ["statistic"], "'statistic'"),
    ],
    ids=["no scans", "channels", "nan", "unknown label", "misspelt part"],
)
def test_unusable_sources_are_refused(cases, parts, message):
    with pytest.raises(InputError, match=message):
        calibrate(tiny(), cases, parts, **EXACT)

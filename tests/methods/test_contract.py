"""What every registered method promises, on every kind of norm and of output."""

import random
from contextlib import suppress
from copy import deepcopy
from itertools import product

import numpy as np
import pytest
import torch
from tiny_networks import OUTPUTS, adapt, calibration_of, shifted_scan, tiny

from medtta import InputError
from medtta.adapter.calibration import Calibration
from medtta.adapter.registry import METHODS
from medtta.models.network import weights_hash

NEED_BATCH_NORM = {"bn", "intent", "vptta"}
# So that even a short, small case brings updates and random draws.
EAGER = {"batch_size": 2, "every": 2, "capacity": 3, "pixels": 16}
FIRST, SECOND = shifted_scan(1), shifted_scan(2)
COMBINATIONS = [
    (method, norm, output)
    for method, norm, output in product(METHODS, ["batch", "instance", "group"], OUTPUTS)
    if norm == "batch" or method not in NEED_BATCH_NORM
]


class Trial:
    def __init__(self, method, norm="batch", output="softmax"):
        channels, kind = OUTPUTS[output]
        self.method, self.network = method, tiny(norm, channels)
        fields = METHODS[method].Settings.model_fields
        self.settings = {key: value for key, value in EAGER.items() if key in fields}
        self.settings |= {"output": kind, "calibration": calibration_of(norm, output), "seed": 3}

    def adapter(self, network=None, **settings):
        return adapt(network or self.network, self.method, **self.settings | settings)


@pytest.fixture(scope="module", params=COMBINATIONS, ids="-".join)
def trial(request, tmp_path_factory):
    """One adapter's run over two cases, and its state as saved between them."""
    trial = Trial(*request.param)
    trial.used, trial.saved = trial.adapter(), tmp_path_factory.getbasetemp() / "contract.state"
    trial.first = trial.used.predict_volume(FIRST)
    trial.used.save(trial.saved)
    trial.second = trial.used.predict_volume(SECOND)
    return trial


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def description(network):
    modules = [
        (name, module, module.training, len(module._forward_hooks | module._forward_pre_hooks))
        for name, module in network.named_modules()
    ]
    weights = [(p.requires_grad, p.grad, p.stride()) for p in network.parameters()]
    return modules, weights, {key: value.tolist() for key, value in network.state_dict().items()}


def test_logits_are_plain_finite_and_shaped_like_the_networks(trial):
    assert trial.second.shape == trial.network(SECOND).shape
    assert trial.second.dtype == torch.float32
    assert trial.second.isfinite().all()
    assert not trial.second.requires_grad


def test_the_callers_model_input_and_random_state_are_untouched(trial):
    network, volume = deepcopy(trial.network).train(), FIRST.clone()
    network.body[0].requires_grad_(False)
    before, drawn = description(network), random_states()
    logits = trial.adapter(network).predict_volume(volume)
    assert description(network) == before
    assert random_states() == drawn
    assert torch.equal(volume, FIRST)
    assert torch.equal(logits, trial.first), "the caller's train mode reached the copy"


def test_reset_is_exact(trial):
    trial.used.reset()
    assert torch.equal(trial.used.predict_volume(FIRST), trial.first)
    assert torch.equal(trial.used.predict_volume(SECOND), trial.second)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_seeded_runs_agree_in_any_grad_mode_and_global_random_state(trial, mode):
    with torch.random.fork_rng([]), mode():
        torch.manual_seed(99)
        logits = trial.adapter().predict_volume(FIRST.clone())
        assert not torch.is_grad_enabled()
    assert torch.equal(logits, trial.first)


def test_a_loaded_state_carries_on_exactly(trial):
    tomorrow = trial.adapter()
    tomorrow.load(trial.saved)
    assert torch.equal(tomorrow.predict_volume(SECOND), trial.second)


def test_an_empty_batch_stays_finite_and_leaves_the_adapter_sound(trial):
    adapter = trial.adapter()
    assert adapter(torch.zeros_like(FIRST[:2])).isfinite().all()
    assert adapter(FIRST[:2]).isfinite().all()


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("method", METHODS)
def test_a_prediction_of_nothing_but_certain_background_stays_so(method, output):
    trial = Trial(method, output=output)
    with torch.no_grad():
        trial.network.head.bias[int(output == "softmax") :] -= 200
    calibration = trial.settings["calibration"]
    rehashed = Calibration(weights_hash(trial.network), calibration.tensors)
    adapter = trial.adapter(calibration=rehashed)
    logits = adapter.predict_volume(FIRST)
    assert logits.isfinite().all()
    assert not adapter.output.decide(logits).any()


@pytest.mark.parametrize("method", METHODS)
def test_only_methods_that_say_they_learn_remember_the_last_case(method):
    trial = Trial(method)
    adapter = trial.adapter()
    adapter.predict_volume(FIRST)
    same = torch.equal(adapter.predict_volume(SECOND), trial.adapter().predict_volume(SECOND))
    assert same != adapter.learns or adapter.outcome.reason


@pytest.mark.parametrize("method", METHODS)
def test_loading_and_resetting_work_on_a_used_adapter_in_inference_mode(method, tmp_path):
    adapter = Trial(method).adapter()
    first = adapter.predict_volume(FIRST)
    adapter.save(tmp_path / "state")
    second = adapter.predict_volume(SECOND)
    with torch.inference_mode():
        adapter.load(tmp_path / "state")
    assert torch.equal(adapter.predict_volume(SECOND), second)
    with torch.inference_mode():
        adapter.reset()
    assert torch.equal(adapter.predict_volume(FIRST), first)


@pytest.mark.parametrize("method", METHODS)
def test_rating_a_case_learns_nothing_and_survives_a_reset(method):
    rated, unrated = Trial(method).adapter(), Trial(method).adapter()
    rated.predict_volume(FIRST)
    unrated.predict_volume(FIRST)
    assert 0 <= rated.quality() <= 1
    assert torch.equal(rated.predict_volume(SECOND), unrated.predict_volume(SECOND))
    rated.reset()
    with suppress(InputError):  # there may be no case left to rate
        assert 0 <= rated.quality() <= 1


@pytest.mark.parametrize("method", METHODS)
def test_bfloat16_and_cases_of_changing_size_give_float32_logits(method):
    adapter = Trial(method).adapter(precision="bf16")
    for volume in (FIRST, shifted_scan(3, slices=3, size=(9, 15))):
        logits = adapter.predict_volume(volume)
        assert (logits.dtype, logits.shape[2:]) == (torch.float32, volume.shape[2:])
        assert logits.isfinite().all()


@pytest.mark.parametrize("norm", ["instance", "group"])
@pytest.mark.parametrize("method", sorted(NEED_BATCH_NORM))
def test_a_method_that_needs_batch_norm_says_so(method, norm):
    with pytest.raises(InputError, match=f"{method} .* no batch norm"):
        Trial(method, norm).adapter()


@pytest.mark.parametrize("norm", ["batch", "instance", "none"])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "source"])
def test_without_source_data_a_method_adapts_or_gives_its_reason(method, norm):
    trial = Trial(method, norm)
    try:
        adapter = trial.adapter(calibration=None)
    except InputError as refusal:
        causes = ["medtta calibrate", "no batch norm", "no norm layers", "this network has none"]
        assert any(cause in str(refusal) for cause in causes)
        return
    changed = not torch.allclose(adapter.predict_volume(FIRST), trial.network(FIRST), atol=1e-4)
    assert changed or (adapter.outcome.decision != "adapted" and adapter.outcome.reason)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_describes_itself_and_its_search_space_is_valid(method):
    kind = METHODS[method]
    assert kind.summary
    for key, values in kind.search_space.items():
        assert [getattr(kind.parse_settings({key: v}), key) for v in values] == list(values)

import pytest
import torch
from plain_maths import BATCHES, Learner, assert_near, entropy, normalised_by, rows, source_moments
from tiny_networks import adapt, calibration_of, shifted_scan, tiny

from medtta import InputError
from medtta.norms import with_iabn

FROZEN = {"every": 1000, "predict": "before"}


@pytest.mark.parametrize("predict", ["before", "after"])
def test_now_and_then_one_pass_over_the_reservoir_moves_statistics_and_affines(predict):
    """Thresholds this wide make IABN batch norm, whose train mode is then the reference."""
    settings = {"every": 4, "capacity": 8, "momentum": 0.3, "lr": 0.02, "steps": 1}
    adapter = adapt(tiny(), "note", thresholds="paper", alpha=1e3, predict=predict, **settings)
    learner = Learner(tiny(), lr=0.02)
    norms = learner.network.body[1], learner.network.body[5]
    for count, batch in enumerate(BATCHES, 1):
        before = learner(batch)
        if count % 2 == 0:
            for layer in norms:
                layer.train().momentum = 0.3
            learner.descend(entropy(rows(learner(torch.cat(BATCHES[:count])))).mean())
            learner.network.eval()
        assert_near(adapter(batch), before if predict == "before" else learner(batch))


def test_measured_thresholds_are_multiples_of_the_spread_between_source_slices():
    network, calibration = tiny(), calibration_of()
    spreads = {network.get_submodule(n): s[2:4] for n, s in calibration["statistics"].items()}

    def moments(layer, x):
        own = x.mean((2, 3), keepdim=True), x.var((2, 3), correction=0, keepdim=True)
        limits = 1.5 * spreads[layer][..., None, None]
        return [
            source + (value - source).sign() * ((value - source).abs() - limit).relu()
            for value, source, limit in zip(own, source_moments(layer), limits, strict=True)
        ]

    settings = FROZEN | {"thresholds": "measured", "alpha": 1.5, "calibration": calibration}
    logits = adapt(network, "note", **settings)(BATCHES[0])
    assert_near(logits, normalised_by(moments, network, BATCHES[0]))


def test_measured_thresholds_need_source_images():
    with pytest.raises(InputError, match=r"need source images.*medtta calibrate"):
        adapt(tiny(), "note", thresholds="measured")
    assert "paper's thresholds" in adapt(tiny(), "note", thresholds="auto").notes[0]


def test_a_slices_prediction_does_not_depend_on_its_batch():
    adapter = adapt(tiny(), "note", **FROZEN)
    assert_near(adapter(BATCHES[0])[:1], adapter(BATCHES[0][:1]))


def test_a_network_trained_with_iabn_keeps_its_own_thresholds():
    network = with_iabn(tiny(), alpha=2.0)
    settings = FROZEN | {"thresholds": "auto", "alpha": None, "calibration": calibration_of()}
    assert_near(adapt(network, "note", **settings)(BATCHES[0]), network(BATCHES[0]))


def test_on_a_network_trained_with_iabn_it_says_until_when_it_equals_source():
    network = with_iabn(tiny())
    adapter = adapt(network, "note", every=6, batch_size=2)
    assert "Lower `every`" in adapter.idle_reason(adapter.as_case(shifted_scan(1, slices=6)))
    assert adapter.idle_reason(adapter.as_case(shifted_scan(1, slices=7))) is None
    outcomes = []
    for seed in (1, 2):
        logits = adapter.predict_volume(shifted_scan(seed))
        unchanged = logits.allclose(network(shifted_scan(seed)), atol=1e-5)
        outcomes.append((adapter.outcome.decision, unchanged))
    assert outcomes == [("source", True), ("adapted", False)]


def test_slices_left_over_from_an_update_count_towards_the_next():
    adapter = adapt(tiny(), "note", every=4, batch_size=3)
    adapter.predict_volume(shifted_scan(1, slices=12))
    assert {int(moments["step"]) for moments in adapter.optimizer.state.values()} == {3}

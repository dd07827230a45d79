"""What an adapter has learnt, as a state file or as plain weights."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_networks import adapt, calibration_of, shifted_scan, tiny
from torch.testing import assert_close

from medtta import InputError

X = shifted_scan(0)
LEARNING = {"norm": "source", "predict": "after", "parameters": "norm", "lr": 0.01}


@pytest.fixture
def saved(tmp_path):
    adapter = adapt(tiny(), "tent", **LEARNING)
    adapter(X)
    adapter.save(tmp_path / "site.safetensors")
    return tmp_path / "site.safetensors"


@pytest.mark.parametrize(
    ("seed", "method", "changes", "message"),
    [
        (1, "tent", {}, "saved for other weights"),
        (0, "pl", {}, "saved with method='tent', but this adapter has 'pl'"),
        (0, "tent", {"lr": 0.02}, "saved with lr=0.01, but this adapter has 0.02"),
        (0, "tent", {"patch": (8, 8)}, r"saved with patch=None, but this adapter has \[8, 8\]"),
        (0, "tent", {"output": "sigmoid"}, "saved with output='auto', but this adapter has 'sig"),
        (0, "tent", {"context": 1}, "saved with context=0"),
        (0, "tent", {"features": "head"}, "saved with features=None"),
    ],
)
def test_a_state_is_refused_by_another_adapter(saved, seed, method, changes, message):
    with pytest.raises(InputError, match=f"site.safetensors: {message}"):
        adapt(tiny(seed=seed), method, **LEARNING | changes).load(saved)


def test_an_output_kind_counts_by_what_it_means_and_not_by_how_it_was_given(saved):
    adapt(tiny(), "tent", output="softmax", **LEARNING).load(saved)
    adapter = adapt(tiny(), "tent", output="sigmoid", **LEARNING)
    adapter(X)
    adapter.save(saved)
    with pytest.raises(InputError, match="saved with output='sigmoid'"):
        adapt(tiny(), "tent", **LEARNING).load(saved)


def test_a_state_is_refused_without_the_calibration_that_it_was_learnt_on(tmp_path):
    settings = LEARNING | {"norm": "ttn"}
    adapter = adapt(tiny(), "tent", calibration=calibration_of(), **settings)
    adapter(X)
    adapter.save(tmp_path / "state")
    with pytest.raises(InputError, match="calibration"):
        adapt(tiny(), "tent", **settings).load(tmp_path / "state")


def test_a_newer_format_is_refused(saved):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(saved), saved.with_name("newer"), metadata | {"version": "99"})
    with pytest.raises(InputError, match=r"format 99.*Upgrade medtta"):
        adapt(tiny(), "tent", **LEARNING).load(saved.with_name("newer"))


def test_a_missing_truncated_or_foreign_file_is_refused(saved):
    saved.with_name("truncated").write_bytes(saved.read_bytes()[:-8])
    calibration_of().save(saved.with_name("foreign"))
    for name in ("missing", "truncated", "foreign"):
        with pytest.raises(InputError, match=f"{name}: .* medtta adapter state file"):
            adapt(tiny(), "tent", **LEARNING).load(saved.with_name(name))


def test_a_state_holds_only_what_changed(saved):
    assert max(tensor.numel() for tensor in load_file(saved).values()) == 6


@pytest.mark.parametrize(
    ("norm", "method", "changes"),
    [
        ("batch", "tsd", {}),
        ("batch", "tent", {"parameters": "all"}),
        ("group", "tent", {"norm": "batch"}),
    ],
)
def test_exported_weights_give_the_adapted_logits_in_the_original_network(norm, method, changes):
    adapter, network = adapt(tiny(norm), method, **LEARNING | changes), tiny(norm)
    logits, weights = adapter(X), adapter.export()
    adapter.reset()
    assert not torch.allclose(network(X), logits, atol=1e-2)
    network.load_state_dict(weights)
    assert_close(network(X), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_source_exports_the_checkpoint(norm):
    assert_close(adapt(tiny(norm), "source").export(), tiny(norm).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("norm", "method", "settings", "reason"),
    [
        ("batch", "t3a", {}, "not in the network's weights"),
        ("batch", "tent", {"norm": "batch"}, "its input's statistics"),
        ("instance", "tent", LEARNING, "no affines"),
    ],
)
def test_what_a_state_dict_cannot_hold_is_not_exported(norm, method, settings, reason):
    with pytest.raises(InputError, match=f"{reason}.*adapter.save"):
        adapt(tiny(norm), method, **settings).export()


@pytest.mark.parametrize(("method", "settings"), [("cotta", {"norm": "source"}), ("note", {})])
def test_a_refusal_to_export_advises_no_setting_that_would_not_help(method, settings):
    with pytest.raises(InputError, match=r"adapter\.save") as refusal:
        adapt(tiny(), method, **settings).export()
    assert "norm='source'" not in str(refusal.value)

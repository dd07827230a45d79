"""What `medtta.adapt` and its adapters take, and what they refuse."""

import pytest
import torch
from monai.data import MetaTensor
from tiny_networks import adapt, calibration_of, scan, tiny
from torch.testing import assert_close

from medtta import InputError
from medtta.adapter.calibration import Calibration

X = scan(0)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("tnet", {}, "no method 'tnet'. The methods are: source, bn, tent"),
        ("tsd", {"bank_sise": 3}, "unknown key `bank_sise`. Did you mean `bank_size`"),
        ("bn", {"lr": 0.1}, "Method bn: unknown key `lr`"),
        ("tent", {"lr": -1}, "`lr`.* it is -1"),
        ("tent", {"lr": float("nan")}, "`lr`.* it is nan"),
        ("tent", {"steps": 0, "predict": "later"}, "(?s)`steps`.* is 0.*`predict`.* is 'later'"),
        ("cotta", {"restore": 1.5}, "`restore`.* is 1.5"),
    ],
)
def test_a_wrong_name_or_setting_is_refused(method, settings, message):
    with pytest.raises(InputError, match=message):
        adapt(tiny(), method, **settings)


@pytest.mark.parametrize(
    ("volume", "message"),
    [
        (X.numpy(), "Expected a torch.Tensor; got ndarray"),
        (X[:, 0], r"\(slices, channels, height, width\); got \(4, 12, 10\)"),
        (X[None], r"got \(1, 4, 1, 12, 10\)"),
        (X[:0], r"got \(0, 1, 12, 10\)"),
        (X.log(), "NaN or infinite"),
        (X / 0, "NaN or infinite"),
    ],
    ids=["array", "no channels", "3D", "empty", "nan", "inf"],
)
def test_unusable_input_is_refused_before_anything_is_learnt(volume, message):
    adapter = adapt(tiny(), "tent")
    with pytest.raises(InputError, match=message):
        adapter(volume)
    assert torch.equal(adapter(X), adapt(tiny(), "tent")(X))


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.double, torch.Tensor.short, torch.Tensor.requires_grad_, MetaTensor],
    ids=["float64", "int16", "with a gradient", "MetaTensor"],
)
def test_any_tensor_is_read_as_plain_float32(convert):
    adapter = adapt(tiny(), "tsd", predict="after")
    expected = adapt(tiny(), "tsd", predict="after")(X.round())
    assert_close(torch.Tensor(adapter(convert(X.round()))), expected)


def test_non_finite_logits_are_an_error_and_never_a_mask():
    network = tiny()
    network.head.bias.data[0] = torch.nan
    with pytest.raises(InputError, match="source gave non-finite logits"):
        adapt(network, "source")(X)


def test_a_stream_yields_the_volumes_logits_and_leaves_the_callers_grad_mode_alone():
    logits = torch.zeros(4, 3, 12, 10)
    for indices, part in adapt(tiny(), "tent", batch_size=3, order="interleaved").stream(X):
        assert torch.is_grad_enabled()
        logits[indices] = part
    whole = adapt(tiny(), "tent", batch_size=3, order="interleaved").predict_volume(X)
    assert torch.equal(logits, whole)


def test_a_model_and_calibration_loaded_in_inference_mode_still_adapt(tmp_path):
    calibration_of().save(tmp_path / "calibration")
    expected = adapt(tiny(), "eata", predict="after", calibration=calibration_of())(X)
    with torch.inference_mode():
        network, calibration = tiny(), Calibration.load(tmp_path / "calibration")
        logits = adapt(network, "eata", predict="after", calibration=calibration)(X)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("method", "running", "size"),
    [("source", True, 2), ("auto", True, 2), ("tent", True, 8), ("source", False, 8)],
)
def test_large_slices_come_in_smaller_batches_only_where_no_mask_depends_on_it(
    method, running, size
):
    norm = torch.nn.BatchNorm2d(4, track_running_stats=running)
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 1), norm, torch.nn.Conv2d(4, 2, 1))
    case = adapt(network, method).as_case(torch.zeros(8, 1, 512, 512))
    assert len(case.batches[0]) == size

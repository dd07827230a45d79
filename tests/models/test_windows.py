"""Cutting a case into a network's inputs, and putting the logits back together."""

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from scipy.ndimage import gaussian_filter
from tiny_networks import adapt, scan, tiny
from torch.testing import assert_close

from medtta import InputError
from medtta.models.windows import Patches, Slices, windows_for


def monai_windows(network, batch, patch):
    """With nnU-Net's weights, whose peak is on a voxel."""
    impulse = np.zeros(patch, np.float32)
    impulse[tuple(n // 2 for n in patch)] = 1
    weights = gaussian_filter(impulse, [n / 8 for n in patch], mode="constant", truncate=8)
    return sliding_window_inference(
        batch, patch, 4, network, overlap=0.5, roi_weight_map=torch.from_numpy(weights)[None, None]
    )


@pytest.mark.parametrize("size", [(16, 12), (5, 12)], ids=["larger", "narrower than a patch"])
@pytest.mark.parametrize("order", ["sequential", "interleaved"])
def test_2d_windows_agree_with_monai(size, order):
    network, volume = tiny("instance"), scan(0, 3, size=size)
    logits = adapt(network, "source", patch=(8, 6), order=order).predict_volume(volume)
    assert_close(logits, monai_windows(network, volume, (8, 6)), atol=1e-4, rtol=0)


def test_3d_windows_agree_with_monai():
    network, volume = tiny("instance", dims=3), scan(0, 8, size=(12, 9))
    expected = monai_windows(network, volume.transpose(0, 1)[None], (4, 8, 6))[0].transpose(0, 1)
    logits = adapt(network, "source", patch=(4, 8, 6)).predict_volume(volume)
    assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"overlap": 0.25, "mode": "constant"},
        {"overlap": 0.6, "padding_mode": "replicate"},
        {"overlap": (0.1, 0.5, 0.7), "padding_mode": "reflect", "sigma_scale": (0.5, 0.2, 0.1)},
        {"overlap": 0.5, "padding_mode": "circular", "roi_size": (-1, 10, 12)},
        {"overlap": 0.25, "cval": -3.0, "sigma_scale": 0.4},
    ],
)
def test_given_an_overlap_windows_are_placed_padded_and_joined_as_monais(options):
    network, volume = tiny("instance", dims=3), scan(0, 21, size=(7, 30))
    options = {"roi_size": (8, 10, 12), "mode": "gaussian"} | options
    whole = volume.transpose(0, 1)[None]
    theirs = sliding_window_inference(whole, sw_batch_size=2, predictor=network, **options)
    options["patch"], options["blend"] = options.pop("roi_size"), options.pop("mode")
    ours = adapt(network, "source", **options).predict_volume(volume)
    assert_close(ours, theirs[0].transpose(0, 1), atol=1e-4, rtol=0)


def test_a_3d_network_takes_a_whole_case_or_ready_cut_patches():
    network, volume = tiny(dims=3), scan(0, 5)
    adapter, whole = adapt(network, "source"), volume.transpose(0, 1)[None]
    assert_close(adapter(whole), network(whole), atol=1e-4, rtol=0)
    assert_close(adapter.predict_volume(volume), adapter(whole)[0].transpose(0, 1))


@pytest.mark.parametrize("seed", range(25))
def test_any_windows_of_any_case_reassemble_to_it(seed):
    rng = np.random.default_rng(seed)
    volume = scan(seed, rng.integers(1, 7), 2, size=rng.integers(1, 12, 2))
    windows = Patches(volume.shape, rng.integers(2, 9, 2 + seed % 2).tolist())
    batches = windows.batches(3, rng.choice(["sequential", "interleaved"]))
    pieces = windows.assemble((batch, windows.inputs(volume, batch)) for batch in batches)
    indices, slices = map(torch.cat, zip(*pieces, strict=True))
    assert sorted(indices.tolist()) == list(range(len(volume)))
    assert_close(slices, volume[indices])


def test_a_slice_is_released_as_soon_as_its_windows_are_in():
    volume = scan(0, 3, size=(4, 6))
    windows = Patches(volume.shape, (4, 4))
    predictions = ((batch, windows.inputs(volume, batch)) for batch in windows.batches(1))
    assert next(windows.assemble(predictions))[0].tolist() == [0]
    assert len(list(predictions)) == 4


@pytest.mark.parametrize("patch", [None, (12, 10)])
def test_a_2_5d_network_gets_its_neighbours_across_batches(patch):
    network, volume = tiny(inputs=6), scan(0, 4, channels=2)
    stacked = torch.cat([volume[[0, 0, 1, 2]], volume, volume[[1, 2, 3, 3]]], 1)
    logits = adapt(network, "source", context=1, patch=patch, batch_size=2).predict_volume(volume)
    assert_close(logits, network(stacked), atol=1e-4, rtol=0)


def test_interleaved_batches_each_span_the_case():
    def batches(order):
        return [batch.tolist() for batch in Slices((7, 1, 4, 4)).batches(3, order)]

    assert batches("sequential") == [[0, 1, 2], [3, 4, 5], [6]]
    assert batches("interleaved") == [[0, 3, 6], [1, 4], [2, 5]]


def test_interleaved_logits_return_to_their_own_slices():
    volume = scan(0, 5)
    logits = adapt(tiny(), "bn", order="interleaved", batch_size=3).predict_volume(volume)
    for start in (0, 1):
        assert_close(logits[start::2], adapt(tiny(), "bn")(volume[start::2]))


def test_a_spread_is_even_and_never_repeats():
    assert Slices((12, 1, 4, 4)).spread(3).tolist() == [2, 6, 10]
    assert Slices((3, 1, 4, 4)).spread(8).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("dims", "options", "message"),
    [
        (2, {"patch": (4, 4, 4)}, "needs 2 positive sizes"),
        (3, {"patch": (4, 0, 4)}, "needs 3 positive sizes"),
        (2, {"context": -1}, "context is -1"),
        (3, {"context": 1}, "for a 2D network"),
        (2, {"overlap": (0.1, 0.2, 0.3)}, "each of the window's 2 sides"),
        (2, {"patch": (99, 4), "padding_mode": "reflect"}, "too small to be padded"),
    ],
)
def test_windows_that_do_not_suit_the_network_are_refused(dims, options, message):
    with pytest.raises(InputError, match=message):
        adapt(tiny(dims=dims), "source", **options).predict_volume(scan(0))


def test_interleaved_patches_finish_a_few_slices_before_starting_others():
    windows = windows_for((6, 1, 4, 8), 2, (4, 4), 0)  # three patches to a slice
    batches = windows.batches(2, "interleaved")
    assert sorted(torch.cat(batches).tolist()) == list(range(18))
    assert [(batch // 3).tolist() for batch in batches] == [[0, 3]] * 3 + [[1, 4]] * 3 + [
        [2, 5]
    ] * 3

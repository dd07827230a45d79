"""Raw logits whose response to a scan contradicts what would be assumed of them."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
from tiny_networks import adapt
from torch import nn

import medtta
from medtta.data.io.reading import read_scan
from medtta.engine.prediction import predict
from medtta.preprocessing.channel_labels import ChannelLabels

RECIPE = {"orientation": "RAS", "layout": "zxy", "intensity": "none"}
X, Y, Z = np.indices((32, 32, 12))
LIVER, SPLEEN = np.hypot(X - 10, Y - 10) < 6, np.hypot(X - 24, Y - 22) < 4
NOTHING, REST = X < 0, ~(LIVER | SPLEEN)
NOISE = np.random.default_rng(0).normal(0, 0.05, X.shape)


def outputs(*structures, off=-6, on=6):
    return np.stack([np.where(one, on, off) + NOISE for one in structures], -1).astype("f4")


@pytest.fixture
def segment(tmp_path):
    def run(array, adapter, **keys):
        """The scan is the network's output."""
        nibabel.Nifti1Image(array, np.eye(4)).to_filename(tmp_path / "scan.nii")
        return medtta.segment(tmp_path / "scan.nii", adapter, RECIPE, **keys)

    return run


def passing(channels, method="source", **options):
    network = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.dirac_(network.weight)
    return adapt(network, method, **options)


@pytest.mark.parametrize("method", ["source", "lame"])
@pytest.mark.parametrize(
    "array",
    [
        outputs(LIVER, SPLEEN),
        outputs(NOTHING, NOTHING),
        outputs(np.hypot(X - 16, Y - 16) < 14, LIVER),
        outputs(LIVER, SPLEEN, off=-0.7),
    ],
    ids=["two organs", "healthy", "closely cropped", "unsure"],
)
def test_sigmoids_are_not_read_as_a_softmax(segment, array, method):
    with pytest.raises(medtta.InputError, match=r"Set `output`.*`sigmoid`.*`softmax`"):
        segment(array, passing(2, method))


def test_the_kind_that_is_stated_is_believed(segment):
    mask = segment(outputs(LIVER, SPLEEN), passing(2, output="sigmoid"))
    assert np.array_equal(mask.array, [LIVER, SPLEEN])
    shifted = outputs(~LIVER, LIVER) - 20
    assert np.array_equal(segment(shifted, passing(2, output="softmax")).array, LIVER)


def test_a_scan_that_tells_nothing_settles_nothing(segment):
    adapter = passing(2)
    segment(outputs(NOTHING, ~NOTHING), adapter)
    with pytest.raises(medtta.InputError, match="Set `output`"):
        segment(outputs(LIVER, SPLEEN), adapter)


def test_an_ordinary_softmax_needs_no_key_and_no_second_look(segment):
    adapter = passing(3)
    assert np.array_equal(segment(outputs(REST, LIVER, SPLEEN), adapter).array, LIVER + 2 * SPLEEN)
    segment(outputs(REST, LIVER, SPLEEN) - 20, adapter)


@pytest.mark.parametrize(
    ("structures", "advice"),
    [
        ((REST, LIVER, SPLEEN), "[0, 1, 2]"),
        ((LIVER, SPLEEN, REST), "[1, 2, 0]"),
        ((NOTHING, ~NOTHING), "[1, 0]"),
        ((np.hypot(X - 16, Y - 16) < 15, np.hypot(X - 16, Y - 16) >= 15), "[1, 0]"),
        ((~LIVER, LIVER, LIVER & (X > 8)), "[0, 1, 2]"),
    ],
)
def test_a_sigmoid_background_is_not_saved_as_a_structure(segment, structures, advice):
    adapter = passing(len(structures), output="sigmoid")
    with pytest.raises(medtta.InputError, match="seems to be the background") as refusal:
        segment(outputs(*structures), adapter)
    assert f"to {advice} if it is" in str(refusal.value)
    labels = list(range(1, len(structures) + 1))
    assert segment(outputs(*structures), adapter, output_labels=labels).overlapping


@pytest.mark.parametrize(
    ("structure", "off", "on"),
    [(LIVER, 0, 1), (SPLEEN & (Z == 0), 0, 1), (LIVER, 0.2, 5)],
    ids=["trained towards 0 and 1", "on one slice", "sure only when on"],
)
def test_outputs_that_had_no_sigmoid_are_not_cut_at_zero(segment, structure, off, on):
    array = outputs(structure, off=off, on=on)
    with pytest.raises(medtta.InputError, match=r"Set `thresholds`.*0\.62246"):
        segment(array, passing(1))
    assert np.array_equal(segment(array, passing(1), thresholds=0.62246).array, structure)


@pytest.mark.parametrize(("off", "on"), [(-6, 0.3), (-0.5, 1), (-0.9, 8)])
def test_outputs_whose_cut_is_plain_or_does_not_matter_need_no_key(segment, off, on):
    assert np.array_equal(segment(outputs(LIVER, off=off, on=on), passing(1)).array, LIVER)


@pytest.mark.parametrize(("last", "cut"), [(nn.Identity(), 0.5), (nn.Sigmoid(), 0)])
def test_a_cut_of_the_networks_own_output_depends_on_its_activation(tmp_path, last, cut):
    array = (X[..., None] / 10 - 1.55).astype("f4")
    nibabel.Nifti1Image(array, np.eye(4)).to_filename(tmp_path / "scan.nii")
    prepared = medtta.Preprocess(**RECIPE).prepare(read_scan(tmp_path / "scan.nii"))
    prepared = replace(prepared, channel_labels=ChannelLabels(thresholds=(0.5,), cuts_output=True))
    assert np.array_equal(predict(prepared, adapt(last, "source")).mask.array, array[..., 0] > cut)

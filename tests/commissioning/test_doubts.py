import numpy as np
import pytest

from medtta.commissioning.labels import LabelledScan
from medtta.data.cohorts.case import Signature, signs_of
from medtta.data.io.volume import Grid, Volume

NAMES = {1: "liver", 2: "spleen"}


def anatomy(seed, shift=0):
    """A cone and a rod, neither of which any flip leaves in place."""
    z, y, x = np.indices((8, 48, 48))
    label = (np.hypot(y - 18 - shift, x - 15) < 5 + z).astype(np.uint8)
    label[np.hypot(y - 30 + shift, x - 37) < 6] = 2
    return np.random.default_rng(seed).normal(label.astype(float), 0.2)[:, None], label


def doubt(label, predicted, image):
    return LabelledScan(label, predicted, label > 9, lambda: image, False).doubt(NAMES)


IMAGE, TRUTH = anatomy(0)


@pytest.mark.parametrize(
    ("label", "said"),
    [
        (np.array([0, 2, 1], np.uint8)[TRUTH], "swapped"),
        ((TRUTH == 2).astype(np.uint8), "its liver lies where the network finds spleen"),
        (TRUTH[::-1], "mirrored"),
        (TRUTH[:, ::-1], "mirrored"),
        (TRUTH[:, ::-1, ::-1], "mirrored"),
        (TRUTH.swapaxes(1, 2), "mirrored"),
        (np.roll(TRUTH, (9, -5), (1, 2)), "scan's"),
    ],
)
def test_a_wrong_label_is_noticed(label, said):
    assert said in doubt(label, TRUTH, IMAGE)


@pytest.mark.parametrize(
    "predicted",
    [
        TRUTH,
        0 * TRUTH,
        TRUTH[:, ::-1],
        (TRUTH == 0).astype(np.uint8),
        (TRUTH > 0).astype(np.uint8),
        anatomy(1, shift=8)[1],
    ],
)
def test_a_good_label_stands_however_the_network_fails(predicted):
    assert doubt(TRUTH, predicted, IMAGE) == ""


def signature(voxels):
    return Signature.of(Volume(voxels[None], Grid(voxels.shape, np.eye(4)), "scan"))


@pytest.mark.parametrize("shape", [(30, 26, 9), (64, 48, 1)])
def test_a_scan_is_known_by_its_noise_and_not_by_its_anatomy(shape):
    x, y, _ = np.indices(shape)
    body = 100.0 * (np.hypot(x - 15, y - 13) < 9) + 3 * x
    first, second = np.random.default_rng(0).normal(body, 5, (2, *shape))
    copies = [first.round(), first / 7 - 1024, first[::-1], first.transpose(2, 0, 1)[:, ::-1]]
    known = signs_of([str(signature(first)), str(signature(0 * first))])
    assert [signature(copy).matches(known).tolist() for copy in copies] == [[True, False]] * 4
    assert not any(signature(other).matches(known).any() for other in (second, body, 0 * body))

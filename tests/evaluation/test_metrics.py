import math

import numpy as np
import pytest
import torch
from monai import metrics as monai_metrics
from scipy import ndimage

from medtta.config.study import Evaluation
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.evaluation.metrics import FRACTIONS, dice, measure, score_masks

MM = (1.0, 1.0, 1.0)


def boxes(*corners, shape=(40, 40, 40)):
    mask = np.zeros(shape, bool)
    for corner in corners:
        mask[corner] = True
    return mask


def assert_agrees_with_monai(prediction, reference, spacing):
    pair = [torch.from_numpy(mask.copy())[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": spacing}
    expected = {
        "dice": monai_metrics.compute_dice(*pair),
        "iou": monai_metrics.compute_iou(*pair),
        "hd95_mm": monai_metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        "assd_mm": monai_metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
        "surface_dice": monai_metrics.compute_surface_dice(*pair, [1.1], **options),
    }
    measured = measure(prediction, reference, spacing, tolerance=1.1)
    assert measured["dice"] < 1
    for name, value in expected.items():
        assert measured[name] == pytest.approx(value.item(), rel=1e-4), name


def test_overlap_and_volumes_of_two_boxes():
    prediction, reference = boxes(np.s_[0:10, :10, :10]), boxes(np.s_[6:26, :10, :10])
    measured = measure(prediction, reference, (1.0, 2.0, 0.25), 1)
    expected = {"dice": 800 / 3000, "iou": 400 / 2600, "precision": 0.4, "recall": 0.2}
    expected |= {"volume_error_ml": -0.5, "reference_volume_ml": 1.0}
    assert {name: measured[name] for name in expected} == pytest.approx(expected)


def test_parallel_plates_are_one_slice_thickness_apart():
    plates = boxes(np.s_[5:9, 5:9, 3]), boxes(np.s_[5:9, 5:9, 4])
    measured = measure(*plates, (0.5, 0.5, 3.0), tolerance=2.9)
    assert (measured["hd95_mm"], measured["assd_mm"], measured["surface_dice"]) == (3, 3, 0)
    assert measure(*plates, (0.5, 0.5, 3.0), tolerance=3)["surface_dice"] == 1


def test_a_line_against_its_first_voxel():
    measured = measure(boxes(np.s_[0:21, 0, 0]), boxes(np.s_[0, 0, 0]), None, tolerance=4)
    assert measured["hd95_voxels"] == pytest.approx(19)
    assert measured["assd_voxels"] == pytest.approx(sum(range(21)) / 22)
    assert measured["surface_dice"] == pytest.approx(6 / 22)
    assert measured["volume_error_voxels"] == 20
    assert not any(name.endswith(("_mm", "_ml")) for name in measured)


def test_hd95_sees_a_distant_island_that_pooling_both_directions_would_hide():
    cube = np.s_[2:18, 2:18, 2:18]
    assert measure(boxes(cube, np.s_[33:38, 33:38, 33:38]), boxes(cube), MM, 1)["hd95_mm"] > 27


def test_a_single_slice_has_an_outline_and_no_faces():
    outer, inner = (boxes(np.s_[n:-n, n:-n], shape=(20, 20, 1)) for n in (2, 5))
    assert measure(outer, inner, MM, tolerance=2)["surface_dice"] == 0


def test_single_precision_spacing_does_not_tip_the_tolerance():
    spacing = (float(np.float32(0.1)),) * 3
    assert measure(boxes(np.s_[0, 0, 0]), boxes(np.s_[10, 0, 0]), spacing, 1)["surface_dice"] == 1


@pytest.mark.parametrize(
    ("predicted", "true", "detection", "score", "distance"),
    [
        (False, False, "absent", 1, 0),
        (False, True, "missed", 0, math.hypot(3, 8, 15)),
        (True, False, "spurious", 0, math.hypot(3, 8, 15)),
    ],
)
def test_empty_masks(predicted, true, detection, score, distance):
    measured = measure(np.full((3, 4, 5), predicted), np.full((3, 4, 5), true), (1, 2, 3), 1)
    assert measured["detection"] == detection
    assert {measured[name] for name in FRACTIONS} == {score}
    assert (measured["hd95_mm"], measured["assd_mm"]) == pytest.approx((distance, distance))


@pytest.mark.parametrize("seed", range(6))
def test_random_blobs_agree_with_monai(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(8, 24, size=2 + seed % 2)
    prediction, reference = (ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0 for _ in "pr")
    assert_agrees_with_monai(prediction, reference, rng.uniform(0.3, 3, len(shape)).tolist())


@pytest.mark.parametrize("site", ["juntendo", "milan", "nwu", "philips"])
def test_real_anisotropic_masks_agree_with_monai(shared_data, site):
    reference = read_mask(min((shared_data / "data/cord" / site / "labels").iterdir()))
    spacing = reference.grid.spacing
    assert max(spacing) > 2 * min(spacing)
    for value in (1, 2):
        true = reference.select(value)
        assert_agrees_with_monai(np.roll(true, (2, -1, 1), (0, 1, 2)), true, list(spacing))


def test_mapping_and_searching_give_the_same_distances(monkeypatch):
    speckled, other = np.random.default_rng(0).random((2, 14, 11, 9)) < [[[[0.3]]], [[[0.02]]]]
    measures = []
    for voxels_per_search in (0, 10**6):
        monkeypatch.setattr("medtta.evaluation.metrics._VOXELS_PER_SEARCH", voxels_per_search)
        measures.append(measure(speckled, other, (0.7, 1.1, 3), tolerance=2))
    assert measures[0] == pytest.approx(measures[1])


@pytest.mark.parametrize("orders", ["CF", "FC", "FF"])
def test_the_order_of_voxels_in_memory_changes_no_metric(orders):
    masks = np.random.default_rng(0).random((3, 9, 12, 15)) < 0.3
    masks[:2, :3] = masks[:2, :, -4:] = False
    prediction, reference = map(np.asarray, masks[:2], [bool] * 2, orders)
    rest = (0.5, 1, 3), 1, masks[2]
    assert measure(prediction, reference, *rest) == pytest.approx(measure(*masks[:2], *rest))


def test_an_image_of_one_voxel_is_scored():
    voxel = np.ones((1, 1, 1), bool)
    scores = measure(voxel, voxel, (1, 1, 1), 1)
    assert (scores["dice"], scores["hd95_mm"]) == (1, 0)


def test_a_sheared_grid_is_measured_in_true_millimetres():
    grid = Grid((3, 3, 2), np.array([[1, 0, 0, 0], [0, 1, 3, 0], [0, 0, 4, 0], [0, 0, 0, 1.0]]))
    one, other = np.zeros((2, *grid.shape), np.uint8)
    one[1, 2, 0] = other[1, 0, 1] = 1
    (row,) = score_masks(Mask(one, grid), Mask(other, grid), {1: "dot"}, Evaluation())
    assert (row["hd95_mm"], row["reference_volume_ml"]) == pytest.approx((17**0.5, 0.004))


def test_dice_of_two_arrays():
    one, other, empty = np.array([[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0]], bool)
    assert (dice(one, other), dice(one, empty), dice(empty, empty)) == (0.4, 0, 1)

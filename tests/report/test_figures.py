import tracemalloc
from itertools import permutations, product

import numpy as np
import pytest
from made_up_run import box, made_up_run, save
from matplotlib.contour import ContourSet

from medtta.data.io.mask import Mask
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.report.overlays import Overlay, Projection, plot_overlay, view_slices
from medtta.report.plots import plot_paired, plot_stream

DICE = {"source": [0.7, 0.5, 0.8, 0.9], "tsd": [0.9, 0.51, 0.6, 0.95]}


@pytest.fixture
def results(tmp_path):
    return made_up_run(tmp_path, DICE, names=["a", r"$\b$", "c", "d"])


def test_the_paired_plot_sorts_patients_within_sites_and_marks_who_was_harmed(results):
    figure = plot_paired(results, "tsd")
    points = {each.get_label(): each.get_offsets().tolist() for each in figure.axes[0].collections}
    assert points["unadapted"] == [[0, 50], [1, 70], [2, 80], [3, 90]]
    assert points["adapted: better"] == [[1, 90], [3, 95]]
    assert points["adapted: worse"] == [[2, 60]]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_stream_follows_the_order_of_arrival(results):
    results.cases["position"] = 3 - results.cases["position"]
    unadapted, adapted = plot_stream(results, "tsd").axes[0].lines
    assert list(unadapted.get_ydata()) == [90, 80, 50, 70]
    assert list(adapted.get_ydata()) == [95, 60, 51, 90]


def test_an_overlay_outlines_each_mask_on_the_slice_that_gained_most(results):
    def right_edges(axes):
        outlines = (each for each in axes.collections if isinstance(each, ContourSet))
        return [outline.get_paths()[0].vertices[:, 0].max() for outline in outlines]

    panels = plot_overlay(results, "tsd", "north", "a").axes
    assert {axes.get_title(): right_edges(axes) for axes in panels} == {
        "Reference": [19.5],
        "Unadapted": [19.5, 14.5],
        "Adapted (tsd)": [19.5, 21.5],
    }
    assert {axes.get_aspect() for axes in panels} == {2}
    assert all(axes.yaxis_inverted() and not axes.xaxis_inverted() for axes in panels)


def test_a_large_picture_is_drawn_in_little_memory_and_keeps_its_smallest_structure():
    labels = np.zeros((4000, 4000, 1), np.uint8)
    labels[1001, 1001] = labels[2000:3000, 2000:3000] = 1
    mask = Mask(labels, Grid.of_pictures(labels.shape))
    overlay = Overlay(
        labels.T, Projection.of(mask.grid), {"Unadapted": mask}, None, {1: "a"}, False
    )
    tracemalloc.start()
    figure = overlay.draw(0)
    figure._repr_png_()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    corners = figure.axes[1].collections[0].get_paths()[0].get_extents().extents
    assert peak < 200e6 and corners == pytest.approx([1001, 1001, 3000, 3000], abs=5)


def test_a_harmed_case_is_shown_where_it_lost(results, tmp_path):
    save(tmp_path / "adapted.nii", box(slices=slice(0, 5)))
    assert Overlay.load(results, "north", "a", "tsd").telling_slice() == 1
    assert Overlay.load(results, "south", "c", "tsd").telling_slice() == 0


def test_overlapping_classes_are_read_back_from_their_own_files(results, tmp_path):
    results.record.update(classes={"1": "gland", "2": "core"}, overlapping=True)
    for name, mask in {"gland": box(), "core": box(12)}.items():
        save(tmp_path / f"source_{name}.nii", mask)
    (mask,) = Overlay.load(results, "north", "a", "source").masks.values()
    assert (mask.array == [box(), box(12)]).all()


@pytest.mark.parametrize(
    ("spacing", "plane", "sides", "pixel"),
    [
        ((1, 1.2, 5), "axial", "RLAP", (1.2, 1)),
        ((1.3, 1.2, 1), "axial", "RLAP", (1.2, 1.3)),
        ((1, 5, 1.2), "coronal", "RLSI", (1.2, 1)),
        ((5, 1, 1.2), "sagittal", "APSI", (1.2, 1)),
    ],
)
def test_every_axis_order_is_shown_radiologically(spacing, plane, sides, pixel):
    directions = {"R": (0, 1), "A": (1, 1), "S": (2, 1)}
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        affine = np.eye(4)
        affine[:3, :3] = np.diag(spacing)[:, order] * signs
        view = Projection.of(Grid((3, 4, 5), affine))
        world = view.axes.apply(np.tensordot(affine[:3, :3], np.indices((3, 4, 5)), 1))
        assert (view.plane, view.sides, view.pixel) == (plane, sides, pixel)
        assert (np.diff(world[directions[sides[0]][0]], axis=2) < 0).all()
        assert (np.diff(world[directions[sides[2]][0]], axis=1) < 0).all()


def test_a_picture_is_shown_as_it_is_and_claims_no_sides():
    view = Projection.of(Grid.of_pictures((3, 2, 1)))
    rows = np.arange(6).reshape(2, 3)
    assert (view.axes.apply(rows.T[..., None])[0] == rows).all() and not view.sides


def test_the_viewer_redraws_when_its_slider_moves(results):
    slider, picture = view_slices(results, "tsd", "north", "a").children
    assert (slider.value, slider.max) == (3, 5)
    slider.value = 0
    assert bytes(picture.value) == plot_overlay(results, "tsd", "north", "a", 0)._repr_png_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tent", "north", "a"), "source, tsd"),
        (("tsd", "east", "a"), "north, south"),
        (("tsd", "south", "a"), "c, d"),
        (("tsd", "north", "a", 6), "0 to 5"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(results, arguments, message):
    with pytest.raises(InputError, match=message):
        plot_overlay(results, *arguments)

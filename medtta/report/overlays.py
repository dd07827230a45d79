"""Outlines of the reference, unadapted and adapted masks on a scan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TYPE_CHECKING, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from medtta.data.mask import Mask
from medtta.errors import InputError
from medtta.evaluation.summary import BASELINE
from medtta.evaluation.surfaces import bounding_box
from medtta.report.results import Results
from medtta.report.slices import View
from medtta.report.stored import read_case
from medtta.report.style import ON_SCANS, NotebookFigure, encoded, literal

if TYPE_CHECKING:
    from ipywidgets import Widget

_REFERENCE_LINE = {"color": "white", "linestyle": ":", "linewidth": 1.2}
_SIDE_POSITIONS = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.96), (0.5, 0.04))
_HALO = withStroke(linewidth=2, foreground="black")
_LEGEND_COLUMNS = 5
_WINDOW_PERCENTILES = (0.5, 99.5)
_WINDOW_SAMPLES = 100_000


@dataclass(frozen=True)
class Overlay:
    """One case, read once, from which any slice can be drawn."""

    image: np.ndarray
    """The first channel, as (slices, rows, columns)."""
    view: View
    masks: Mapping[str, Mask]
    """By the title of their panel."""
    reference: Mask | None
    classes: Mapping[int, str]

    @classmethod
    def load(cls, results: Results, site: str, case: str, method: str) -> Self:
        results.check_method(method)
        titles = {method: f"Adapted ({method})", BASELINE: "Unadapted"}
        methods = dict.fromkeys([BASELINE, method])
        scan, masks, reference = read_case(results, site, case, methods)
        view = View.of(scan.grid)
        panels = {titles[name]: mask for name, mask in masks.items()}
        return cls(view.axes.apply(scan.array[0]), view, panels, reference, results.classes)

    def telling_slice(self) -> int:
        """Where adaptation changed most; failing that, where most is marked."""
        before, *others = self.masks.values()
        after = others[0] if others else before
        changed = sum(self._areas(before.select(v) ^ after.select(v)) for v in self.classes)
        marked = sum(self._areas(mask.select(self.classes)) for mask in self._all_masks())
        for areas in (changed, marked):
            if np.any(areas):
                return int(np.argmax(areas))
        return len(self.image) // 2

    def draw(self, index: int) -> Figure:
        """The reference or the bare scan, then a panel for each prediction."""
        if not 0 <= index < len(self.image):
            raise InputError(f"No slice {index}: choose from 0 to {len(self.image) - 1}.")
        panels = {"Reference" if self.reference else "Scan": self.reference, **self.masks}
        figure, row = self._canvas(len(panels))
        for axes, (title, mask) in zip(row, panels.items(), strict=True):
            self._draw_scan(axes, index)
            axes.set_title(literal(title), color="white", fontsize=11)
            if self.reference and mask is not self.reference:
                for inside in self._structures(self.reference, index):
                    _outline(axes, inside, **_REFERENCE_LINE)
            structures = self._structures(mask, index) if mask else []
            for inside, colour in zip(structures, cycle(ON_SCANS)):
                _outline(axes, inside, color=colour, linestyle="-", linewidth=1.5)
        self._zoom(row[0], index)
        return figure

    def _all_masks(self) -> list[Mask]:
        return [mask for mask in (*self.masks.values(), self.reference) if mask]

    def _areas(self, inside: np.ndarray) -> np.ndarray:
        return np.count_nonzero(self.view.axes.apply(inside), axis=(1, 2))

    def _structures(self, mask: Mask, index: int) -> list[np.ndarray]:
        # Slicing before selecting spares a pass over the whole volume for each class.
        plane = replace(mask, stored=self.view.axes.apply(mask.stored)[..., [index], :, :])
        return [plane.select(value)[0] for value in self.classes]

    def _canvas(self, panels: int) -> tuple[Figure, list[Axes]]:
        keys = [
            Line2D([], [], color=colour, label=literal(name))
            for name, colour in zip(self.classes.values(), cycle(ON_SCANS))
        ]
        if self.reference:
            keys.append(Line2D([], [], label="reference outline", **_REFERENCE_LINE))
        legend = 0.15 + 0.25 * np.ceil(len(keys) / _LEGEND_COLUMNS)
        height = 3.45 + legend
        figure = NotebookFigure(figsize=(3.2 * panels, height), facecolor="black")
        figure.subplots_adjust(0.005, legend / height, 0.995, 1 - 0.35 / height, wspace=0.02)
        figure.legend(
            handles=keys, loc="lower center", ncols=_LEGEND_COLUMNS, labelcolor="w", frameon=False
        )
        return figure, list(figure.subplots(1, panels, sharex=True, sharey=True))

    def _draw_scan(self, axes: Axes, index: int) -> None:
        # One window for the whole scan, so that brightness holds still from slice to slice.
        sample = self.image.flat[:: 1 + 2 * (self.image.size // (2 * _WINDOW_SAMPLES))]
        low, high = np.percentile(sample.astype(float), _WINDOW_PERCENTILES)
        height, width = self.view.pixel
        axes.imshow(
            self.image[index],
            cmap="gray",
            vmin=low,
            vmax=high,
            aspect=height / width,
            interpolation="bilinear",
            origin="upper",
        )
        axes.set_axis_off()
        for letter, position in zip(self.view.sides, _SIDE_POSITIONS, strict=False):
            centred = {"ha": "center", "va": "center", "transform": axes.transAxes}
            axes.text(*position, letter, color="white", path_effects=[_HALO], **centred)

    def _zoom(self, axes: Axes, index: int) -> None:
        """Show twice the outlines' extent, and at least half of the field of view."""
        marked = np.any([self._structures(mask, index) for mask in self._all_masks()], axis=(0, 1))
        if not marked.any():
            return
        box = np.array([(side.start, side.stop) for side in bounding_box(marked)])
        shape, pixel = np.array(marked.shape), np.array(self.view.pixel)
        width = max(2 * (np.diff(box).ravel() * pixel).max(), (shape * pixel).max() / 2)
        size = np.minimum(width / pixel, shape)
        top, left = np.clip(box.mean(axis=1) - size / 2, 0, shape - size) - 0.5
        axes.set(xlim=(left, left + size[1]), ylim=(top + size[0], top))


def _outline(axes: Axes, inside: np.ndarray, color: str, linestyle: str, linewidth: float) -> None:
    if inside.any():
        # The margin closes outlines that touch the border.
        rows, columns = (np.arange(-1, length + 1) for length in inside.shape)
        style = {"colors": color, "linestyles": linestyle, "linewidths": linewidth}
        axes.contour(columns, rows, np.pad(inside, 1), [0.5], **style)


def plot_overlay(
    results: Results, method: str, site: str, case: str, index: int | None = None
) -> Figure:
    """One slice of a case: by default, the one that adaptation changed most."""
    overlay = Overlay.load(results, site, case, method)
    return overlay.draw(overlay.telling_slice() if index is None else index)


def view_slices(results: Results, method: str, site: str, case: str) -> "Widget":
    """`plot_overlay` with a slider for the slice, for Jupyter."""
    try:
        import ipywidgets
    except ImportError as error:
        raise InputError(
            "The slice viewer needs medtta's `notebooks` extra. Install it."
        ) from error

    overlay = Overlay.load(results, site, case, method)
    start, last = overlay.telling_slice(), len(overlay.image) - 1
    slider = ipywidgets.IntSlider(start, 0, last, description="Slice", continuous_update=False)
    picture = ipywidgets.Image(format="png")

    def show(_: object = None) -> None:
        picture.value = encoded(overlay.draw(slider.value), "png")

    show()
    slider.observe(show, names="value")
    return ipywidgets.VBox([slider, picture])

"""Signs of how sound a mask is, which need no labels, and the Dice that they suggest.

Masks here are decisions of shape (S, G, ...), as `Output.decide` gives them. A sign has a value
from 0 to 1 for each structure, shaped (G, C − 1).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from medtta.dense.tensor_case import Predict, Tally, TensorCase
from medtta.dense.views import standard_views
from medtta.dense.windows import evenly_spaced
from medtta.quality.structures import areas, largest_shares

_WINDOWS_PER_VIEW = 4


class Signs(NamedTuple):
    confidence: Tensor
    """The soft Dice between the mask and its own probabilities."""
    stability: Tensor
    """The Dice between the mask and predictions at other zooms."""
    continuity: Tensor
    """The Dice between each slice and the next; for a picture, its stability."""
    cohesion: Tensor
    """The share of the structure that lies in its largest piece."""

    @classmethod
    def of(cls, mask: Tally, stable: Tensor, usual_cohesion: Tensor | float = 1.0) -> "Signs":
        decisions, classes = mask.decisions, mask.output.classes
        in_depth = len(decisions) > 2 and decisions.dim() == 4
        steady = _continuity(mask) if in_depth else stable
        whole = (largest_shares(decisions, classes) / usual_cohesion).clamp_max(1)
        return cls(*(sign.nan_to_num(0) for sign in (mask.soft_dice(), stable, steady, whole)))

    def estimated_dice(self) -> Tensor:
        """0 for a structure that is not drawn, which no sign can tell from one that was missed."""
        powers = [sign**exponent for sign, exponent in zip(self, EXPONENTS, strict=True)]
        return torch.stack(powers).prod(0)


# Fitted to the masks of the benchmark's eleven studies. `benchmarks/panel.py` fits them again.
EXPONENTS = (0.9, 0.66, 0.1, 0.38)


def overlap(first: Tensor, second: Tensor, classes: int) -> Tensor:
    """Each structure's Dice; NaN where neither mask draws it."""
    total = areas(first, classes) + areas(second, classes)
    return 2 * areas(first * (first == second), classes) / total


def _continuity(mask: Tally) -> Tensor:
    """`overlap` of the slices with their next ones, without counting each structure again."""
    decisions, classes = mask.decisions, mask.output.classes
    shared = areas(decisions[1:] * (decisions[1:] == decisions[:-1]), classes)
    return 2 * shared / (2 * mask.areas() - areas(decisions[[0, -1]], classes))


def stability(case: TensorCase, mask: Tally, predict: Predict) -> Tensor:
    """Measured on a few windows that the mask marks. A structure outside those gets the mean."""
    windows, decisions, output = torch.arange(len(case.windows)), mask.decisions.cpu(), mask.output
    marked = windows[[bool(case.windows.cut(decisions, one).any()) for one in windows[:, None]]]
    if not len(marked):
        return torch.zeros(decisions.shape[1], output.classes - 1)
    views, scores = standard_views(flips=False), []
    for number, view in enumerate(views):
        probed = marked[evenly_spaced(len(marked), _WINDOWS_PER_VIEW, (number + 0.5) / len(views))]
        batches = map(case.inputs, probed.split(len(case.batches[0])))
        again = torch.cat([output.decide(view.undo(predict(view.apply(x)))) for x in batches]).cpu()
        shown = view.covers(again)
        if (changed := mask.counts.changed) is not None:
            shown = shown & ~_widened(case.windows.cut(changed.cpu(), probed))
        first = case.windows.cut(decisions, probed)
        scores.append(overlap(first * shown, again * shown, output.classes))
    stable = torch.stack(scores).nanmean(0)
    return stable.where(stable.isfinite(), stable.nanmean()).nan_to_num(0)


def _widened(overruled: Tensor) -> Tensor:
    """What post-processing overruled is no part of the mask, nor is its edge at another zoom."""
    planes = overruled.flatten(1, -3).float()
    return functional.max_pool2d(planes, 3, 1, 1).view(overruled.shape) > 0

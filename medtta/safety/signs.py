"""Signs, which need no labels, of how sound a mask is.

Masks here are decisions of shape (S, G, ...), as `Output.decide` gives them.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from medtta.dense.tensor_case import Predict, TensorCase
from medtta.dense.views import standard_views
from medtta.dense.windows import evenly_spaced
from medtta.models.outputs import Output

_WINDOWS_PER_VIEW = 4


def quality_of(case: TensorCase, decisions: Tensor, predict: Predict, output: Output) -> float:
    """Stability and, in a volume, continuity. An empty mask scores 0."""
    stable = stability(case, decisions, predict, output)
    if len(decisions) < 3 or decisions.dim() > 4:
        return stable
    # Continuity weighs double: it sees every slice, and stability only a few.
    return (stable + 2 * continuity(decisions, output.classes)) / 3


def continuity(decisions: Tensor, classes: int) -> float:
    """Dice between each slice and the next."""
    return agreement(decisions[1:], decisions[:-1], classes)


def stability(case: TensorCase, decisions: Tensor, predict: Predict, output: Output) -> float:
    """Dice between the mask and predictions at other zooms, on a few windows that it marks."""
    windows, decisions = torch.arange(len(case.windows)), decisions.cpu()
    marked = windows[[bool(case.windows.cut(decisions, one).any()) for one in windows[:, None]]]
    if not len(marked):
        return 0.0
    views, scores = standard_views(flips=False), []
    for number, view in enumerate(views):
        probed = marked[evenly_spaced(len(marked), _WINDOWS_PER_VIEW, (number + 0.5) / len(views))]
        batches = map(case.inputs, probed.split(len(case.batches[0])))
        again = torch.cat([output.decide(view.undo(predict(view.apply(x)))) for x in batches])
        shown = view.covers(again)
        first = case.windows.cut(decisions, probed).to(again.device)
        scores.append(agreement(first * shown, again * shown, output.classes))
    return sum(scores) / len(scores)


# The largest real rescue among the benchmarks grew a mask 7-fold.
_MOST_GROWTH = 10


def areas(decisions: Tensor, classes: int) -> Tensor:
    """The voxel count of each structure, as (G, C − 1)."""
    counts = [torch.bincount(choice.flatten(), minlength=classes) for choice in decisions.unbind(1)]
    return torch.stack(counts)[:, 1:]


def agreement(first: Tensor, second: Tensor, classes: int) -> float:
    """The mean Dice of the structures that either draws; 0 if both are empty."""
    total = areas(first, classes) + areas(second, classes)
    shared = areas(first * (first == second), classes)
    return float((2 * shared / total)[total > 0].mean().nan_to_num(0))


def new_structures(adapted: Tensor, source: Tensor) -> Tensor:
    """The voxels of each connected piece of `adapted` of which `source` draws under a tenth."""
    new = np.zeros(adapted.shape, bool)
    choices = (array.swapaxes(0, 1) for array in (adapted.cpu().numpy(), source.cpu().numpy(), new))
    for ours, theirs, found in zip(*choices, strict=True):
        for value, box in enumerate(ndimage.find_objects(ours), 1):
            if box is not None:
                _mark_unsupported(ours[box] == value, theirs[box] == value, found[box])
    return torch.from_numpy(new)


def _mark_unsupported(mask: np.ndarray, support: np.ndarray, found: np.ndarray) -> None:
    pieces, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    size, supported = np.zeros((2, count + 1), int)
    # Slice by slice, since counting and indexing copy their input to 64 bits.
    for plane, drawn in zip(pieces, support, strict=True):
        size += np.bincount(plane.ravel(), minlength=count + 1)
        supported += np.bincount(plane[drawn], minlength=count + 1)
    unsupported = size > _MOST_GROWTH * supported
    unsupported[0] = False
    if unsupported.any():
        for plane, target in zip(pieces, found, strict=True):
            target |= unsupported[plane]

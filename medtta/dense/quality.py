"""How sound a mask looks without labels."""

from collections.abc import Callable

import torch
from torch import Tensor

from medtta.dense.case import Case
from medtta.dense.views import View
from medtta.models.outputs import Output

_PROBED_WINDOWS = 8
_PROBE_VIEW = View(0.8)


def quality_of(
    case: Case, decisions: Tensor, predict: Callable[[Tensor], Tensor], output: Output
) -> float:
    scores = [stability(case, decisions, predict, output)]
    if len(decisions) > 2:
        scores.append(continuity(decisions, output.classes))
    return sum(scores) / len(scores)


def continuity(decisions: Tensor, classes: int) -> float:
    return agreement(decisions[1:], decisions[:-1], classes)


def stability(
    case: Case, decisions: Tensor, predict: Callable[[Tensor], Tensor], output: Output
) -> float:
    probed = case.windows.spread(_PROBED_WINDOWS)
    again = output.decide(_PROBE_VIEW.undo(predict(_PROBE_VIEW.apply(case.inputs(probed)))))
    return agreement(case.windows.cut(decisions, probed), again, output.classes)


def agreement(first: Tensor, second: Tensor, classes: int) -> float:
    total = areas(first, classes) + areas(second, classes)
    shared = areas(first * (first == second), classes)
    return float((2 * shared / total)[total > 0].mean().nan_to_num(0))


def areas(decisions: Tensor, classes: int) -> Tensor:
    """The voxel count of each structure, as (G, C − 1)."""
    counts = [torch.bincount(choice.flatten(), minlength=classes) for choice in decisions.unbind(1)]
    return torch.stack(counts)[:, 1:]

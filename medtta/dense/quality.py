"""How sound a mask looks without labels."""

from collections.abc import Callable

import torch
from torch import Tensor

from medtta.dense.case import Case
from medtta.dense.structures import agreement
from medtta.dense.views import standard_views
from medtta.dense.windows import evenly_spaced
from medtta.models.outputs import Output

_WINDOWS_PER_VIEW = 4


def quality_of(
    case: Case, decisions: Tensor, predict: Callable[[Tensor], Tensor], output: Output
) -> float:
    """Stability and, in a volume, continuity. An empty mask scores 0."""
    stable = stability(case, decisions, predict, output)
    if len(decisions) < 3 or decisions.dim() > 4:
        return stable
    # Continuity weighs double: it sees every slice, and stability only a few.
    return (stable + 2 * continuity(decisions, output.classes)) / 3


def continuity(decisions: Tensor, classes: int) -> float:
    """Dice between each slice and the next."""
    return agreement(decisions[1:], decisions[:-1], classes)


def stability(
    case: Case, decisions: Tensor, predict: Callable[[Tensor], Tensor], output: Output
) -> float:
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

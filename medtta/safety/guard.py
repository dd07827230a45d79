"""Checking a method's mask against the source network's, without labels."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from medtta.dense.tensor_case import Tally, TensorCase
from medtta.dense.windows import Batches
from medtta.models.folding import FoldedNetwork
from medtta.models.network import Network
from medtta.models.outputs import Output
from medtta.safety.signs import areas, new_structures, quality_of

if TYPE_CHECKING:
    from medtta.adapter.base import Adapter

_TIE = 0.03  # qualities this close are within their own noise
_COLLAPSE = 10  # a mask this many times smaller than the source's has collapsed
_LEAST_STRUCTURE = 64  # voxels; a smaller class may vanish while the others remain
_MOST_KEPT = 2**25  # logits; a larger case is computed a second time instead
_NOT_FINITE = "The update was not finite."


class Guard:
    """Gives each case the adapted mask, the source's, or their mean, whichever is sounder."""

    def __init__(self, network: Network) -> None:
        self._source = FoldedNetwork(deepcopy(network))
        self.quality: float | None = None  # of the last case's mask, if it has been rated

    def review(
        self, adapter: "Adapter[Any]", case: TensorCase, seen: TensorCase, undo: Callable[[], None]
    ) -> Batches:
        """The logits for `case`, which the adapter sees as `seen`. `undo` makes it forget both."""
        self.quality = None
        if adapter.outcome.decision == "source":
            yield from seen.predictions(adapter.step)
            if not adapter.is_finite():
                undo()
                adapter.record("rolled back", _NOT_FINITE)
            return
        adapted = _Prediction(
            case, adapter.output, partial(seen.predictions, adapter.step), adapter.bookmark
        )
        plain = _Prediction(case, adapter.output, partial(case.predictions, self._source))
        self.quality = before = quality_of(case, plain.decisions, self._source, adapter.output)
        if failure := _failure(adapter, adapted, plain):
            undo()
            adapter.record("rolled back" if adapter.learns else "fallback", failure)
            yield from plain
            return
        after = quality_of(seen, adapted.decisions, adapter.predict, adapter.output)
        share, new = _trust(adapter, adapted.decisions, plain.decisions, after, before)
        if share:
            self.quality = after if share == 1 and new is None else None
        yield from _merged(adapted, plain, share, new, adapter.output) if share else plain


class _Prediction:
    """A case's decisions, and its logits to stream later: kept if small, or else made again."""

    def __init__(
        self,
        case: TensorCase,
        output: Output,
        predict: Callable[[], Batches],
        bookmark: Callable[[], Callable[[], None]] | None = None,
    ) -> None:
        tally = Tally(len(case.volume), output)
        small = case.volume[:, 0].numel() * output.channels <= _MOST_KEPT
        self._rewind = bookmark() if bookmark and not small else None
        self._kept = [batch for batch in tally.counting(predict()) if small]
        self._predict = predict
        self.decisions, self.finite = tally.decisions, tally.finite

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._kept:
            return iter(self._kept)
        if self._rewind:
            self._rewind()
        return self._predict()


def _failure(adapter: "Adapter[Any]", adapted: _Prediction, plain: _Prediction) -> str:
    if not (adapted.finite and adapter.is_finite()):
        return _NOT_FINITE
    ours, theirs = (areas(p.decisions, adapter.output.classes) for p in (adapted, plain))
    one_class = (_COLLAPSE * ours < theirs) & (theirs >= _LEAST_STRUCTURE)
    return "The mask collapsed." if one_class.any() or _COLLAPSE * ours.sum() < theirs.sum() else ""


def _trust(
    adapter: "Adapter[Any]", adapted: Tensor, plain: Tensor, after: float, before: float
) -> tuple[float, Tensor | None]:
    """The adapted prediction's share, and the voxels, if any, where it gets none."""
    rated = f"Quality is {after:.2f} adapted and {before:.2f} unadapted"
    if after < before - _TIE:
        adapter.record("fallback", f"{rated}, so the source's mask stands.")
        return 0, None
    new = new_structures(adapted, plain)
    count = int(new.count_nonzero())
    if 2 * count > adapted.count_nonzero():
        adapter.record("fallback", f"{rated}, but most of the mask is new structures.")
        return 0, None
    # A larger mask scores higher by its size alone, so each doubling must earn its keep.
    growth = int(adapted.count_nonzero() - count) / max(1, int(plain.count_nonzero()))
    if growth > 2 and after - before < _TIE * math.log2(growth):
        adapter.record("fallback", f"{rated}, too little gain for {growth:.1f} times the mask.")
        return 0, None
    share = 1.0 if after > before + _TIE else 0.5
    left_out = f" New structures ({count} voxels) were left out." if count else ""
    adapter.record("adapted" if share == 1 else "blended", f"{rated}.{left_out}")
    return share, new if count else None


def _merged(
    adapted: _Prediction, plain: _Prediction, share: float, new: Tensor | None, output: Output
) -> Batches:
    if share == 1 and new is None:
        yield from adapted
        return
    for (indices, ours), (_, theirs) in zip(adapted, plain, strict=True):
        if share < 1:
            ours = output.from_choices(output.choices(theirs).lerp(output.choices(ours), share))
        if new is not None:
            ours = torch.where(new[indices].to(ours.device), theirs, ours)
        yield indices, ours


Decision = Literal["source", "adapted", "blended", "fallback", "rolled back"]


@dataclass(frozen=True)
class Outcome:
    """Whose mask a case got, and why."""

    decision: Decision
    reason: str = ""

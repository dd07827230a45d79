"""Checking a method's mask against the source network's, without labels."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from medtta.dense.case import Case
from medtta.dense.quality import quality_of
from medtta.dense.structures import areas, new_structures
from medtta.dense.tally import Tally
from medtta.dense.windows import Batches
from medtta.methods.outcome import Decision
from medtta.models.network import Network

if TYPE_CHECKING:
    from medtta.methods.base import Adapter

_TIE = 0.03  # qualities this close are within their own noise
_COLLAPSE = 10  # a mask this many times smaller than the source's has collapsed
_MOST_KEPT = 2**25  # logits; a larger case is computed a second time instead


class Guard:
    """Gives each case the adapted mask, the source's, or their mean, whichever is sounder."""

    def __init__(self, network: Network) -> None:
        self._source = deepcopy(network)
        self.quality: float | None = None  # of the last case's mask, if it had to be rated

    def review(self, adapter: "Adapter[Any]", case: Case, seen: Case) -> Batches:
        """The logits for `case`, which the adapter has looked at and sees as `seen`."""
        self.quality = None
        undo = adapter.bookmark()
        if adapter.outcome.decision == "source":
            yield from seen.predictions(adapter.step)
            if not adapter.is_finite():
                undo()
                _record(adapter, "rolled back", "The update was not finite.")
            return

        def again() -> Batches:
            undo()
            return seen.predictions(adapter.step)

        adapted = _Prediction(seen.predictions(adapter.step), again, adapter, case)
        plain = _Prediction(
            case.predictions(self._source), lambda: case.predictions(self._source), adapter, case
        )
        self.quality = before = quality_of(case, plain.decisions, self._source, adapter.output)
        if failure := _failure(adapter, adapted, plain):
            undo()
            _record(adapter, "rolled back" if adapter.learns else "fallback", failure)
            yield from plain
            return
        after = quality_of(seen, adapted.decisions, adapter.predict, adapter.output)
        rated = f"Quality is {after:.2f} adapted and {before:.2f} unadapted"
        if after < before - _TIE:
            _record(adapter, "fallback", f"{rated}, so the source's mask stands.")
            yield from plain
            return
        share = 1.0 if after > before + _TIE else 0.5
        self.quality = before + share * (after - before)
        _record(adapter, "adapted" if share == 1 else "blended", f"{rated}.")
        new = new_structures(adapted.decisions, plain.decisions)
        if count := int(new.count_nonzero()):
            reason = f"New structures ({count} voxels) were left out."
            _record(adapter, adapter.outcome.decision, reason)
            if not any(
                (mask.cpu() * ~out).any() for mask, out in zip(adapted.decisions, new, strict=True)
            ):
                self.quality = before
                _record(adapter, "fallback", "Nothing else remained.")
                yield from plain
                return
        if share == 1 and not count:
            yield from adapted
            return
        output = adapter.output
        for (indices, ours), (_, theirs) in zip(adapted, plain, strict=True):
            if share < 1:
                ours = output.from_choices(output.choices(theirs).lerp(output.choices(ours), share))
            yield indices, torch.where(new[indices].to(ours.device), theirs, ours)


class _Prediction:
    """A case's decisions, and its logits to stream later: kept if small, or else made again."""

    def __init__(
        self, batches: Batches, again: Callable[[], Batches], adapter: "Adapter[Any]", case: Case
    ) -> None:
        tally = Tally(len(case.volume), adapter.output)
        small = case.volume[:, 0].numel() * adapter.output.channels <= _MOST_KEPT
        self._kept = [batch for batch in tally.counting(batches) if small]
        self._again = again
        self.decisions, self.finite = tally.decisions, tally.finite

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter(self._kept) if self._kept else self._again()


def _failure(adapter: "Adapter[Any]", adapted: _Prediction, plain: _Prediction) -> str:
    if not (adapted.finite and adapter.is_finite()):
        return "The update was not finite."
    ours, theirs = (areas(p.decisions, adapter.output.classes).sum() for p in (adapted, plain))
    return "The mask collapsed." if _COLLAPSE * ours < theirs else ""


def _record(adapter: "Adapter[Any]", decision: Decision, reason: str) -> None:
    adapter.outcome = adapter.outcome.then(decision, reason)

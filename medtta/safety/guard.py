"""Choosing between an adapted mask and the unadapted network's, without labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from medtta.dense.tensor_case import HeldPrediction
from medtta.dense.windows import Batches
from medtta.safety.signs import areas, new_structures, quality_of

Decision = Literal["source", "adapted", "blended", "fallback", "rolled back"]

NOT_FINITE = "The update was not finite."
_TIE = 0.03  # qualities this close are within their own noise
_COLLAPSE = 10  # a mask this many times smaller than the source's has collapsed
_LEAST_STRUCTURE = 64  # voxels; a smaller class may vanish while the others remain


@dataclass(frozen=True)
class Outcome:
    """Whose mask a case got, and why."""

    decision: Decision
    reason: str = ""


@dataclass
class Comparison:
    """Two predictions of one case, and what the rules ask about them."""

    adapted: HeldPrediction
    plain: HeldPrediction

    @cached_property
    def before(self) -> float:
        return quality_of(*self.plain.mask())

    @cached_property
    def after(self) -> float:
        return quality_of(*self.adapted.mask())

    @cached_property
    def new(self) -> Tensor:
        return new_structures(self.adapted.decisions, self.plain.decisions)

    def __str__(self) -> str:
        return f"Quality is {self.after:.2f} adapted and {self.before:.2f} unadapted"


def _not_finite(pair: Comparison) -> Outcome | None:
    return None if pair.adapted.finite else Outcome("rolled back", NOT_FINITE)


def _collapsed(pair: Comparison) -> Outcome | None:
    ours, theirs = (areas(p.decisions, p.output.classes) for p in (pair.adapted, pair.plain))
    one_class = (_COLLAPSE * ours < theirs) & (theirs >= _LEAST_STRUCTURE)
    collapsed = one_class.any() or _COLLAPSE * ours.sum() < theirs.sum()
    return Outcome("rolled back", "The mask collapsed.") if collapsed else None


def _less_sound(pair: Comparison) -> Outcome | None:
    worse = pair.after < pair.before - _TIE
    return Outcome("fallback", f"{pair}, so the source's mask stands.") if worse else None


def _invented(pair: Comparison) -> Outcome | None:
    mostly = 2 * pair.new.count_nonzero() > pair.adapted.decisions.count_nonzero()
    return (
        Outcome("fallback", f"{pair}, but most of the mask is new structures.") if mostly else None
    )


def _swollen(pair: Comparison) -> Outcome | None:
    """A larger mask scores higher by its size alone, so each doubling must earn its keep."""
    kept = int(pair.adapted.decisions.count_nonzero() - pair.new.count_nonzero())
    growth = kept / max(1, int(pair.plain.decisions.count_nonzero()))
    if growth > 2 and pair.after - pair.before < _TIE * math.log2(growth):
        return Outcome("fallback", f"{pair}, too little gain for {growth:.1f} times the mask.")
    return None


# The first that objects gives the case the source's mask.
RULES: list[Callable[[Comparison], Outcome | None]] = [
    _not_finite,
    _collapsed,
    _less_sound,
    _invented,
    _swollen,
]


class Verdict(NamedTuple):
    outcome: Outcome
    logits: Batches
    quality: float | None  # None for a mask that is neither of the two rated


def judge(adapted: HeldPrediction, plain: HeldPrediction) -> Verdict:
    """Give the case the adapted mask, the source's, or their mean, whichever is sounder."""
    pair = Comparison(adapted, plain)
    if objection := next(filter(None, (rule(pair) for rule in RULES)), None):
        return Verdict(objection, iter(plain), pair.before)
    whole, count = pair.after > pair.before + _TIE, int(pair.new.count_nonzero())
    left_out = f" New structures ({count} voxels) were left out." if count else ""
    outcome = Outcome("adapted" if whole else "blended", f"{pair}.{left_out}")
    if whole and not count:
        return Verdict(outcome, iter(adapted), pair.after)
    return Verdict(outcome, _merged(pair, blend=not whole), None)


def _merged(pair: Comparison, blend: bool) -> Batches:
    output = pair.plain.output
    for (indices, ours), (_, theirs) in zip(pair.adapted, pair.plain, strict=True):
        if blend:
            ours = output.from_choices(output.choices(theirs).lerp(output.choices(ours), 0.5))
        yield indices, torch.where(pair.new[indices].to(ours.device), theirs, ours)

"""The guard, which chooses between adapted masks and the unadapted one, without labels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from medtta.dense.tensor_case import HeldLogits, Predict, TensorCase
from medtta.dense.windows import Batches
from medtta.quality.anatomy import Anatomy
from medtta.quality.edges import edge_contrast
from medtta.quality.signs import Signs, stability
from medtta.quality.structures import SMALL, areas, new_structures, strays

Decision = Literal["source", "adapted", "blended", "fallback", "rolled back"]

NOT_FINITE = "The update was not finite."
_COLLAPSE = 10  # a mask this many times smaller than the source's has collapsed
_LEAST_STRUCTURE = 64  # voxels; a smaller class may vanish while the others remain
_NOISE = 0.05  # scores this close could as well be the other way round
_LEAST_WEIGHT = 0.1
_KEPT_EXPONENT = 0.25
_FAINT_SHARE = 1 / 8  # of an organ's usual size
_FAINT_ESTIMATE = 0.3  # for a structure with no usual size
_CLEAR_EDGES = 1.3  # in edge contrast, which is 1 by chance


@dataclass(frozen=True)
class Outcome:
    """Whose mask a case got, and why."""

    decision: Decision
    reason: str = ""


@dataclass(eq=False)
class Candidate:
    """One way of predicting a case. `name` completes "The mask scores 0.8 …"."""

    name: str
    case: TensorCase
    logits: HeldLogits
    predict: Predict

    @cached_property
    def stability(self) -> Tensor:
        return stability(self.case, self.logits, self.predict)

    @property
    def areas(self) -> Tensor:
        return self.logits.areas()


class Verdict(NamedTuple):
    outcome: Outcome
    logits: HeldLogits | Batches
    seen: TensorCase  # the input behind most of the mask
    stability: Tensor


class Guard:
    """Scores each candidate for one case, and blends those that no rule objects to."""

    def __init__(self, plain: Candidate, anatomy: Anatomy) -> None:
        self.plain, self._cohesion = plain, anatomy.cohesion
        organs = anatomy.organs if anatomy.organs is not None else torch.tensor(False)
        # Where the source finds nothing at all, the scan may not reach the organs.
        self.organs = organs & (plain.areas.sum() > 0).expand_as(plain.areas)
        usual = self.organs * anatomy.shares * plain.logits.decisions[:, 0].numel()
        self._usual_areas, self.expected_areas = usual, plain.areas.maximum(usual)
        self.rules: Sequence[Rule] = RULES
        self.stray_share = SMALL
        # A volume is blended on a tie. A picture gives less evidence, so it must clearly gain.
        self.least_gain = _NOISE if plain.case.is_picture else -_NOISE / 2
        self._scores: dict[Candidate, float] = {}
        self._estimated: dict[Candidate, Tensor] = {}

    def _estimates(self, candidate: Candidate) -> Tensor:
        if candidate not in self._estimated:
            signs = Signs.of(candidate.logits, candidate.stability, self._cohesion)
            self._estimated[candidate] = signs.estimated_dice()
        return self._estimated[candidate]

    def estimate(self, candidate: Candidate) -> float:
        """The mean estimated Dice of the structures that it or the unadapted network expects."""
        expected = self.expected_areas > 0
        counted = expected if expected.any() else candidate.areas > 0
        return float(self._estimates(candidate)[counted].mean().nan_to_num(0))

    @cached_property
    def _core(self) -> Tensor:
        decisions = self.plain.logits.decisions
        return (decisions > 0) & ~strays(decisions).to(decisions.device)

    def score(self, candidate: Candidate) -> float:
        """Its estimated Dice, lowered where it abandons what the unadapted network found.

        A real rescue completes a structure. A correction that matched anatomy moves it.
        """
        if candidate not in self._scores:
            agrees = candidate.logits.decisions == self.plain.logits.decisions
            kept = ((agrees & self._core).count_nonzero() + 1) / (self._core.count_nonzero() + 1)
            self._scores[candidate] = self.estimate(candidate) * float(kept) ** _KEPT_EXPONENT
        return self._scores[candidate]

    def gain(self, candidate: Candidate) -> float:
        return self.score(candidate) - self.score(self.plain)

    def invented(self, decisions: Tensor) -> Tensor:
        """The voxels of structures that are made up rather than found.

        An organ may be completed from a fragment, but the scan may lack one of which the network
        draws only a few voxels. That grows only beside a sound structure, and along clear edges.
        """
        ours, theirs = decisions.cpu(), self.plain.logits.decisions.cpu()
        new = new_structures(ours, theirs, ~self.organs)
        grown = areas(ours, self.plain.logits.output.classes) > 2 * self.plain.areas
        for choice, index in (grown & self._faint).nonzero().tolist():
            inside = ours[:, choice] == index + 1
            if self._faint.all() or _contrast(self.plain.case, inside) < _CLEAR_EDGES:
                new[:, choice] |= inside & (theirs[:, choice] != index + 1)
        return new

    @cached_property
    def _faint(self) -> Tensor:
        """The structures of which the unadapted network draws no more than stray voxels."""
        small = self.plain.areas < _FAINT_SHARE * self._usual_areas
        # A picture's estimate is too noisy for this, and it must clearly gain anyway.
        unsound = (self._estimates(self.plain) < _FAINT_ESTIMATE) & (not self.plain.case.is_picture)
        return small.where(self.organs, unsound)

    def judge(self, candidates: Sequence[Candidate]) -> Verdict:
        plain = self.plain
        objections = {one: self._objection(one) for one in candidates}
        sound = [one for one, objection in objections.items() if objection is None]
        scored = [one for one in (plain, *candidates) if one in self._scores]
        said = [", ".join(f"{self.score(one):.2f} {one.name}" for one in scored)] if scored else []
        said = [f"The mask scores {text}." for text in said]
        said += dict.fromkeys(found.reason for found in objections.values() if found)
        if not any(self.gain(one) > self.least_gain for one in sound):
            failed = all(found and found.decision == "rolled back" for found in objections.values())
            reason = " ".join([*said, "The unadapted mask stands."])
            outcome = Outcome("rolled back" if failed else "fallback", reason)
            return Verdict(outcome, plain.logits, plain.case, plain.stability)
        weights = self._weights([plain, *sound])
        if len(weights) > 1:
            shares = ", ".join(f"{weight:.0%} {one.name}" for one, weight in weights.items())
            said.append(f"It is a blend: {shares}.")
        logits = self._tidied(weights, said)
        outcome = Outcome("blended" if plain in weights else "adapted", " ".join(said))
        stable = torch.stack([weight * one.stability for one, weight in weights.items()]).sum(0)
        best = max(weights.keys() - {plain}, key=lambda one: (weights[one], one.name))
        return Verdict(outcome, logits, best.case, stable)

    def _objection(self, candidate: Candidate) -> Outcome | None:
        return next(filter(None, (rule(self, candidate) for rule in self.rules)), None)

    def _weights(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        weights = (torch.tensor([self.score(one) for one in candidates]) / _NOISE).softmax(0)
        weights = weights * (weights >= _LEAST_WEIGHT)
        pairs = zip(candidates, (weights / weights.sum()).tolist(), strict=True)
        return {one: weight for one, weight in pairs if weight}

    def _tidied(self, weights: dict[Candidate, float], said: list[str]) -> HeldLogits | Batches:
        """The blend, without structures that it invents, and without stray pieces of organs."""
        plain, output = self.plain, self.plain.logits.output
        mask = next(iter(weights)).logits
        if len(weights) > 1:
            mask = HeldLogits(plain.case, output, partial(_blend, weights))
        new = self.invented(mask.decisions)
        stray = strays(mask.decisions, self.organs, plain.logits.decisions, self.stray_share)
        for voxels, what in ((new, "New structures"), (stray, "Stray pieces of organs")):
            if count := int(voxels.count_nonzero()):
                said.append(f"{what} ({count} voxels) were left out.")

        def batches() -> Batches:
            sources = zip(mask, plain.logits, strict=True) if new.any() else ((x, x) for x in mask)
            for (indices, ours), (_, theirs) in sources:
                ours = theirs.where(new[indices].to(ours.device), ours)
                yield indices, output.erased(ours, stray[indices].to(ours.device))

        return batches() if new.any() or stray.any() else mask


def _blend(weights: dict[Candidate, float]) -> Iterator[tuple[Tensor, Tensor]]:
    output = next(iter(weights)).logits.output
    for parts in zip(*(one.logits for one in weights), strict=True):
        pairs = zip(weights.values(), parts, strict=True)
        mean = torch.stack([weight * output.choices(logits) for weight, (_, logits) in pairs]).sum(
            0
        )
        yield parts[0][0], output.from_choices(mean)


def _contrast(case: TensorCase, inside: Tensor) -> float:
    planes = case.volume.cpu().movedim(1, -3).flatten(0, -4)
    return edge_contrast(planes.numpy(), inside.flatten(0, -3).to(torch.uint8).numpy())


def not_finite(guard: Guard, candidate: Candidate) -> Outcome | None:
    return None if candidate.logits.finite else Outcome("rolled back", NOT_FINITE)


def _collapsed(guard: Guard, candidate: Candidate) -> Outcome | None:
    ours, theirs = candidate.areas, guard.plain.areas
    one_class = (_COLLAPSE * ours < theirs) & (theirs >= _LEAST_STRUCTURE)
    if one_class.any() or _COLLAPSE * ours.sum() < theirs.sum():
        return Outcome("rolled back", f"The mask collapsed {candidate.name}.")
    return None


def _invented(guard: Guard, candidate: Candidate) -> Outcome | None:
    if 2 * guard.invented(candidate.logits.decisions).count_nonzero() > candidate.areas.sum():
        return Outcome("fallback", f"Most of the mask is new structures {candidate.name}.")
    return None


def _swollen(guard: Guard, candidate: Candidate) -> Outcome | None:
    """A larger mask scores higher by its size alone, so each doubling must earn its keep."""
    growth = float(candidate.areas.sum() / guard.expected_areas.sum().clamp_min(1))
    if guard.gain(candidate) < _NOISE * math.log2(max(growth, 1)) and growth > 2:
        return Outcome(
            "fallback",
            f"It gains too little {candidate.name} for being {growth:.1f} times as large.",
        )
    return None


Rule = Callable[[Guard, Candidate], Outcome | None]

# A candidate is out once one of these objects.
RULES: list[Rule] = [
    not_finite,
    _collapsed,
    _invented,
    _swollen,
]

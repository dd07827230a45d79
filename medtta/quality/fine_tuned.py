"""The guard that chooses between a network that was fine-tuned for a site and its original."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from medtta.quality.anatomy import Anatomy
from medtta.quality.guard import RULES, Candidate, Guard, Outcome, not_finite
from medtta.quality.signs import overlap

Reliance = Literal["low", "medium", "high"]
"""On the fine-tuned network. Low: no label taught it. Medium: labels did. High: they also showed
that the original is sure of wrong masks at this site, so that its objections mean nothing."""

_GOOD_DICE = 0.7  # by the usual convention
_ALLOWED_LOSS = {"low": 0.05, "medium": 0.15}  # in score, since the site as a whole chose it
_ALIKE = 0.8  # in Dice; masks this close differ by where an outline is drawn


class FineTunedGuard(Guard):
    """Takes one mask or the other. A blend would keep the original's worst mistakes."""

    def __init__(
        self, original: Candidate, tuned: Candidate, anatomy: Anatomy, reliance: Reliance
    ) -> None:
        super().__init__(original, anatomy)
        self._tuned, self._reliance = tuned, reliance
        if reliance == "high":
            self.rules, self.least_gain = [not_finite], -math.inf
        elif original.case.is_picture:
            self.rules = [*RULES, _no_rescue]
        else:
            self.least_gain = -_ALLOWED_LOSS[reliance]
            self.stray_share = 1.0  # a second piece of any size needs something to speak for it

    def invented(self, decisions: Tensor) -> Tensor:
        """Only labels can teach a network to find what its original does not see."""
        sound = self._reliance == "medium" and self.estimate(self._tuned) >= _GOOD_DICE
        if sound or self._reliance == "high":
            return torch.zeros(decisions.shape, dtype=torch.bool)
        return super().invented(decisions)

    def _weights(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        return {self._tuned: 1.0}


def _no_rescue(guard: Guard, tuned: Candidate) -> Outcome | None:
    """Fine-tuning makes a network surer of right and wrong masks alike, and one picture cannot tell
    which. So it must turn a poor mask into a good and clearly different one.
    """
    original = guard.plain
    ours, theirs = tuned.logits, original.logits
    agreement = overlap(ours.decisions, theirs.decisions, ours.output.classes).nanmean()
    rescued = guard.score(original) < _GOOD_DICE <= guard.score(tuned) and agreement < _ALIKE
    return None if rescued else Outcome("fallback", "Fine-tuning brings no clear rescue here.")

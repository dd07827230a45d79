"""What a user is told about a finished mask."""

from typing import NamedTuple

from torch import Tensor

from medtta.dense.tensor_case import Tally, TensorCase
from medtta.safety.anatomy import Anatomy, Glance
from medtta.safety.signs import Signs


class Rating(NamedTuple):
    estimates: list[float]
    """Each structure's Dice, in the order of the network's channels."""
    quality: float
    unsuitable: str
    signs: Signs


def rate(case: TensorCase, mask: Tally, stability: Tensor, anatomy: Anatomy) -> Rating:
    """On an unsuitable scan the signs mean nothing, so its figures are 0."""
    signs, glance = Signs.of(mask, stability, anatomy.cohesion), Glance(case)
    estimates = signs.estimated_dice().flatten()
    flaw = anatomy.flaw_at_a_glance(glance)
    flaw = flaw or anatomy.flaw_in_hindsight(glance, float(estimates.mean()))
    if flaw:
        return Rating([0.0] * len(estimates), 0.0, flaw, signs)
    return Rating(estimates.tolist(), float(estimates.mean()), "", signs)

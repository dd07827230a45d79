"""What a user is told about a finished mask."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from medtta.dense.tensor_case import Tally, TensorCase
from medtta.models.outputs import Drawing, Output
from medtta.quality.anatomy import Anatomy, Appearance
from medtta.quality.signs import Signs


class Rating(NamedTuple):
    estimates: dict[int, float]
    """Each structure's Dice, by its label in the mask."""
    unsuitable: str
    signs: Signs

    @property
    def quality(self) -> float:
        return float(torch.tensor([*self.estimates.values()]).mean())

    def as_saved(self, labels: Collection[int], flaw: str) -> "Rating":
        """Of a mask that holds these labels, as a tiny structure can vanish in resampling.

        On an unsuitable scan the signs mean nothing, so its figures are 0.
        """
        flaw = self.unsuitable or flaw
        kept = () if flaw else labels
        estimates = {label: dice * (label in kept) for label, dice in self.estimates.items()}
        return Rating(estimates, flaw, self.signs)


def rate(case: TensorCase, mask: Tally, stability: Tensor, anatomy: Anatomy) -> Rating:
    signs, appearance = Signs.of(mask, stability, anatomy.cohesion), Appearance(case)
    pairs = zip(mask.output.labels, signs.estimated_dice().flatten().tolist(), strict=True)
    rating = Rating({label: estimate for label, estimate in pairs if label}, "", signs)
    flaw = anatomy.flaw_in_appearance(appearance) or anatomy.flaw_in_hindsight(
        appearance, rating.quality
    )
    return rating.as_saved(rating.estimates, flaw)


def anatomy_of(output: Output, anatomy: Anatomy) -> Anatomy:
    """The source's anatomy, which is measured by channel, for the structures of this mask."""
    known = anatomy.known
    if not isinstance(output, Drawing) or "organs" not in known:
        return anatomy
    by_structure = {
        "organs": output.of_structures(known["organs"], False),
        "shares": output.of_structures(known["shares"], 0),
        "cohesion": output.of_structures(known["cohesion"], 1, of_regions=True),
    }
    return Anatomy(known | by_structure)

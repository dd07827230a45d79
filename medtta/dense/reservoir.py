"""Prediction-balanced reservoir sampling (Gong et al. 2022, NOTE), for slices."""

from collections import Counter

import torch
from torch import Tensor, nn


def slice_classes(decisions: Tensor, classes: int) -> list[int]:
    """Class each slice by the rarest structure predicted in it, or as 0 if it is empty.

    Empty slices are thus one class among the others, and cannot crowd them out.
    """
    found = torch.cat([decisions.flatten(2) == c for c in range(1, classes)], 1).sum(2)
    rarity = found.sum(0).expand_as(found).masked_fill(found == 0, torch.iinfo(torch.long).max)
    return torch.where(found.any(1), rarity.argmin(1) + 1, 0).tolist()


class BalancedReservoir(nn.Module):
    """Keeps `capacity` items: as many of each class as it can, uniform in time within a class."""

    classes: Tensor  # of the item in each place; −1 where the place is empty
    arrivals: Tensor  # by class

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.register_buffer("classes", torch.full((capacity,), -1))
        self.register_buffer("arrivals", torch.zeros(0, dtype=torch.long))
        # A buffer each, since cases may differ in size.
        for place in range(capacity):
            self.register_buffer(f"item{place}", torch.empty(0))

    def offer(self, item: Tensor, item_class: int, generator: torch.Generator) -> None:
        unseen = max(0, item_class + 1 - len(self.arrivals))
        self.arrivals = nn.functional.pad(self.arrivals, (0, unseen))
        self.arrivals[item_class] += 1
        place = self._place_for(item_class, generator)
        if place is not None:
            self.classes[place] = item_class
            setattr(self, f"item{place}", item.clone())

    def batch(self) -> Tensor:
        """The items held, cropped about their centres to the smallest size among them."""
        items = [self.get_buffer(f"item{place}") for place in range(int((self.classes >= 0).sum()))]
        size = [min(sizes) for sizes in zip(*(item.shape for item in items), strict=True)]
        for axis, length in enumerate(size):
            items = [item.narrow(axis, (item.shape[axis] - length) // 2, length) for item in items]
        return torch.stack(items)

    def _place_for(self, item_class: int, generator: torch.Generator) -> int | None:
        def draw(count: int) -> int:
            return int(torch.randint(count, (), generator=generator))

        held = self.classes.tolist()
        if -1 in held:
            return held.index(-1)
        counts = Counter(held)
        fullest = {c for c, count in counts.items() if count == max(counts.values())}
        if item_class in fullest:
            if draw(int(self.arrivals[item_class])) >= counts[item_class]:
                return None
            fullest = {item_class}
        candidates = [place for place, c in enumerate(held) if c in fullest]
        return candidates[draw(len(candidates))]

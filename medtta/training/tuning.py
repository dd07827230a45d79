"""Choosing a method's settings on labelled source cases under simulated scanner shifts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any

import torch

from medtta.adapter.base import Adapter
from medtta.data.io.mask import Mask
from medtta.engine.prediction import predict
from medtta.preprocessing.prepared import Prepared
from medtta.quality.perturbations import SHIFTS

UNSHIFTED = "none"
CONDITIONS = (UNSHIFTED, *SHIFTS)


def candidates(
    space: Mapping[str, Sequence[Any]], current: Mapping[str, Any], fixed: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The current values first, then every other combination of the settings not `fixed`."""
    free = [key for key in space if key not in fixed]
    first = {key: current[key] for key in free}
    yield first
    for values in product(*(space[key] for key in free)):
        if (candidate := dict(zip(free, values, strict=True))) != first:
            yield candidate


def dice_under_shifts(
    adapter: Adapter,
    cases: Callable[[], Iterable[tuple[Prepared, Mask]]],
    *,
    reset_each_case: bool,
    seed: int,
) -> dict[str, float]:
    """Mean Dice of the masks that a run would save, in each of `CONDITIONS`.

    `cases` gives the scans and their labels anew for each, which is streamed as a site of its own.
    The seed alone decides the shifts, so that all candidates meet the same scans.
    """
    scores = {}
    for condition in CONDITIONS:
        generator = torch.Generator().manual_seed(seed)
        dices = []
        for number, (scan, label) in enumerate(cases()):
            if number == 0 or reset_each_case:
                adapter.reset()
            shift = SHIFTS.get(condition)
            shifted = replace(scan, slices=shift(scan.slices, generator)) if shift else scan
            dices.append(mask_dice(predict(shifted, adapter).mask, label))
        scores[condition] = fmean(dices)
    return scores


def mask_dice(mask: Mask, label: Mask) -> float:
    """The mean over the structures in either, where the label says anything; 1 if there is none."""
    scores = []
    for value in {*mask.values(), *label.values()}:
        ours, theirs = mask.select(value), label.select(value)
        ours = ours if label.unlabelled is None else ours & ~label.unlabelled
        if total := int(ours.sum() + theirs.sum()):
            scores.append(2 * int((ours & theirs).sum()) / total)
    return fmean(scores) if scores else 1.0

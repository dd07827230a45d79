"""Choosing a method's settings on labelled source cases under simulated scanner shifts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any

import torch

from medtta.adapter.base import Adapter
from medtta.dense.shifts import SHIFTS
from medtta.source.cases import SourceCase, case_dice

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
    adapter: Adapter, cases: Sequence[SourceCase], *, reset_each_case: bool, seed: int
) -> dict[str, float]:
    """Mean Dice in each of `CONDITIONS`, every one streamed as a site of its own.

    The seed alone decides the shifts, so that all candidates meet the same scans.
    """
    scores = {}
    for condition in CONDITIONS:
        generator = torch.Generator().manual_seed(seed)
        dices = []
        for number, case in enumerate(cases):
            if number == 0 or reset_each_case:
                adapter.reset()
            shift = SHIFTS.get(condition)
            shifted = replace(case, slices=shift(case.slices, generator)) if shift else case
            dices.append(case_dice(adapter, shifted))
        scores[condition] = fmean(dices)
    return scores

"""Dice on labelled source cases, on the network's own grid."""

import torch

from medtta.methods.base import Adapter
from medtta.source.cases import SourceCase


def case_dice(adapter: Adapter, case: SourceCase) -> float:
    """The mean over the structures in the label or the prediction; 1 if neither has any."""
    assert case.targets is not None
    predicted = torch.empty_like(case.targets)
    for indices, logits in adapter.stream(case.slices):
        predicted[indices] = adapter.output.decide(logits)
    scores = []
    for drawn, true in zip(predicted.unbind(1), case.targets.unbind(1), strict=True):
        for value in range(1, adapter.output.classes):
            ours, theirs = drawn == value, true == value
            if total := int(ours.sum() + theirs.sum()):
                scores.append(2 * int((ours & theirs).sum()) / total)
    return sum(scores) / len(scores) if scores else 1.0

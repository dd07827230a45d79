"""What is remembered of a case's logits as they stream past."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from medtta.dense.case import Case
from medtta.dense.windows import Batches
from medtta.models.outputs import Output


class Tally:
    def __init__(self, slices: int, output: Output) -> None:
        self._slices = slices
        self._output = output
        self._total = torch.zeros(())
        self.decisions = torch.empty(0)

    def counting(self, batches: Batches) -> Batches:
        for indices, logits in batches:
            decided = self._output.decide(logits)
            if not len(self.decisions):
                self.decisions = decided.new_empty(self._slices, *decided.shape[1:])
            self.decisions[indices] = decided
            self._total = self._total + logits.mean()
            yield indices, logits

    @property
    def finite(self) -> bool:
        """Asked once, at the end, since each check makes the host wait for the device."""
        return bool(self._total.isfinite())


def decisions_of(case: Case, predict: Callable[[Tensor], Tensor], output: Output) -> Tensor:
    tally = Tally(len(case.volume), output)
    deque(tally.counting(case.predictions(predict)), maxlen=0)
    return tally.decisions

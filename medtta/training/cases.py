"""Source scans as calibration and tuning read them, and an adapter's Dice on one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from medtta.adapter.base import Adapter
from medtta.errors import InputError
from medtta.models.network import Network
from medtta.models.windows import TensorCase, windows_for

_MOST_CASES = 256
_BATCH_SIZE = 8


@dataclass(frozen=True)
class SourceCase:
    slices: Tensor  # (S, C, H, W), preprocessed
    targets: Tensor | None = None  # laid out like `Output.decide`
    unlabelled: Tensor | None = None  # (S, 1, H, W): where the targets say nothing
    undrawn: tuple[int, ...] = ()  # the channels whose structures the label leaves out


@dataclass(frozen=True)
class SourceData:
    """A bounded, even sample of the source's cases, cut as the network reads them."""

    network: Network
    cases: Sequence[SourceCase]
    patch: Sequence[int] | None = None
    context: int = 0

    def __len__(self) -> int:
        return min(len(self.cases), _MOST_CASES)

    def __getitem__(self, index: int) -> tuple[TensorCase, Tensor | None]:
        """A case whose batches are a sample spread through it, and its targets."""
        source = self.cases[index * len(self.cases) // len(self)]
        if not source.slices.mean().isfinite():
            raise InputError("A source scan holds NaN or infinite values. Replace them first.")
        dims = self.network.spatial_dims
        windows = windows_for(source.slices.shape, dims, self.patch, self.context)
        case = TensorCase(source.slices, windows, [], self.network.device)
        return replace(case, batches=case.sample(dims)), self._filled(source, case)

    @torch.no_grad()
    def _filled(self, source: SourceCase, case: TensorCase) -> Tensor | None:
        """The targets, with the network's own mask where they say nothing."""
        if source.targets is None or source.unlabelled is None:
            return source.targets
        targets = source.targets.clone()
        batches = case.windows.batches(_BATCH_SIZE if self.network.spatial_dims == 2 else 1)
        for indices, logits in replace(case, batches=batches).predictions(self.network):
            decided = self.network.output.decide(logits).to(targets)
            targets[indices] = decided.where(source.unlabelled[indices], targets[indices])
        return targets

    def __iter__(self) -> Iterator[tuple[TensorCase, Tensor | None]]:
        return (self[index] for index in range(len(self)))

    def batches(self) -> Iterator[Tensor]:
        return (case.inputs(indices) for case, _ in self for indices in case.batches)

    def labelled_batches(
        self, count: int, generator: torch.Generator
    ) -> list[tuple[Tensor, Tensor]]:
        """Up to `count` runs of neighbouring slices with their targets, as a stream brings them."""
        found: list[tuple[Tensor, Tensor]] = []
        per_case = -(-count // len(self))
        size = _BATCH_SIZE if self.network.spatial_dims == 2 else 2
        for index in torch.randperm(len(self), generator=generator).tolist():
            case, targets = self[index]
            if targets is None:
                continue
            runs = case.windows.batches(size)
            for run in torch.randperm(len(runs), generator=generator)[:per_case].tolist():
                found.append((case.inputs(runs[run]), case.windows.cut(targets, runs[run])))
            if len(found) >= count:
                break
        return found[:count]


def case_dice(adapter: Adapter, case: SourceCase) -> float:
    """The mean over the structures in the label or the prediction; 1 if neither has any."""
    assert case.targets is not None
    predicted = torch.empty_like(case.targets)
    for indices, logits in adapter.stream(case.slices):
        predicted[indices] = adapter.output.decide(logits)
    if case.unlabelled is not None:
        predicted *= ~case.unlabelled
    scores = []
    for drawn, true in zip(predicted.unbind(1), case.targets.unbind(1), strict=True):
        for value in range(1, adapter.output.classes):
            ours, theirs = drawn == value, true == value
            if total := int(ours.sum() + theirs.sum()):
                scores.append(2 * int((ours & theirs).sum()) / total)
    return sum(scores) / len(scores) if scores else 1.0

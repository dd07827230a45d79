"""The unadapted network's results, for a run's methods to share. Content is the key to each."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from medtta.dense.tensor_case import Counts, Tally, TensorCase
from medtta.models.network import Network

_MOST_BYTES = 2**27  # of logits, and again of compressed masks


@dataclass(frozen=True)
class Shared:
    """What one method writes for the others. It never reads, so that its own seconds stay true.

    Methods take their turns one after another, so evicting the oldest entry would leave no hit.
    A GPU shares nothing: it predicts about as fast as a batch could be fetched from it.
    """

    writes: bool = False
    batches: dict[bytes, Tensor] = field(default_factory=dict)
    cases: dict[bytes, tuple[bytes, Tensor, Tensor]] = field(default_factory=dict)

    def logits(self, network: Network, batch: Tensor) -> Tensor:
        if not batch.is_cpu or batch.requires_grad:
            return network(batch)
        if not self.writes:
            kept = self.batches.get(_key([batch]))
            return network(batch) if kept is None else kept.clone()
        logits = network(batch)
        if sum(one.nbytes for one in (logits, *self.batches.values())) <= _MOST_BYTES:
            self.batches[_key([batch])] = logits.clone()
        return logits

    def keep_counts(self, case: TensorCase, tally: Tally) -> None:
        """Of a case whose logits are too many to hold, a guard first needs only the counts."""
        decisions, sums, total, changed = tally.counts
        wanted = self.writes and case.device.type == "cpu" and case.is_large(tally.output)
        if wanted and changed is None:
            packed = zlib.compress(decisions.numpy().data, level=1)
            if len(packed) + sum(len(one) for one, *_ in self.cases.values()) <= _MOST_BYTES:
                self.cases[_key_of_case(case)] = packed, sums, total

    def counts(self, case: TensorCase) -> Counts | None:
        if self.writes or not self.cases or not (kept := self.cases.get(_key_of_case(case))):
            return None
        packed, sums, total = kept
        decisions = torch.frombuffer(bytearray(zlib.decompress(packed)), dtype=torch.uint8)
        return Counts(decisions.view(len(case.volume), -1, *case.volume.shape[2:]), sums, total)


def _key_of_case(case: TensorCase) -> bytes:
    """With its batches, whose size can change the last digits of a logit."""
    return _key([*case.volume, *case.batches])


def _key(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.digest()

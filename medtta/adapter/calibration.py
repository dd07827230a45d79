"""What was measured on source data, as it travels with a model."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from medtta.adapter.tensor_file import TensorFormat
from medtta.norms import Moments

_FORMAT = TensorFormat("calibration", version=1)
_ORIGIN: set[str] = {"preprocessing", "network"}


class LayerStatistics(NamedTuple):
    """What enters one norm layer on source scans, channel by channel."""

    pooled: Moments
    slice_spread: Tensor  # the deviations of single slices' means and variances
    case_spread: Tensor  # the deviations of whole cases' means and standard deviations

    def rows(self) -> Tensor:
        return torch.vstack([*self.pooled, self.slice_spread, self.case_spread])


@dataclass(frozen=True)
class Calibration:
    """Named parts, each a dict of tensors, and the hash of the weights that they describe."""

    weights_hash: str = ""
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    origin: dict[str, str] = field(default_factory=dict)
    """Records of the preprocessing and network that were measured; none up to 0.2.0."""

    @property
    def parts(self) -> frozenset[str]:
        return frozenset(self.tensors)

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def __getitem__(self, part: str) -> dict[str, Tensor]:
        return self.tensors[part]

    def __or__(self, other: "Calibration") -> "Calibration":
        weights, origin = self.weights_hash or other.weights_hash, self.origin or other.origin
        return Calibration(weights, self.tensors | other.tensors, origin)

    def layer(self, name: str) -> LayerStatistics | None:
        rows = self.tensors.get("statistics", {}).get(name)
        return None if rows is None else LayerStatistics(Moments(*rows[:2]), rows[2:4], rows[4:])

    def only(self, parts: Iterable[str], device: object = "cpu") -> "Calibration":
        kept = {
            part: {name: value.to(str(device), copy=True) for name, value in self[part].items()}
            for part in self.parts.intersection(parts)
        }
        return replace(self, tensors=kept)

    def digest(self) -> str:
        values = hashlib.sha256()
        for part in sorted(self.tensors):
            for name in sorted(self[part]):
                values.update(self[part][name].cpu().numpy().tobytes())
        return values.hexdigest()

    def save(self, path: str | Path) -> None:
        flat = {f"{part}/{name}": t for part in self.tensors for name, t in self[part].items()}
        _FORMAT.write(path, flat, weights=self.weights_hash, **self.origin)

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        flat, metadata = _FORMAT.read(path)
        tensors: dict[str, dict[str, Tensor]] = {}
        for key, value in flat.items():
            part, _, name = key.partition("/")
            tensors.setdefault(part, {})[name] = value
        origin = {key: text for key, text in metadata.items() if key in _ORIGIN}
        return cls(metadata.get("weights", ""), tensors, origin)

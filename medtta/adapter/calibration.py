"""What was measured on source data, and the versioned file in which it travels with a model."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from medtta.atomic import written_whole
from medtta.errors import InputError
from medtta.norms import Moments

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
    """Records of the preprocessing and network that were measured, where the file has them."""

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


@dataclass(frozen=True)
class TensorFormat:
    """Safetensors files of one kind. Adapter states are another."""

    name: str
    version: int

    def write(self, path: str | Path, tensors: dict[str, Tensor], **metadata: str) -> None:
        plain = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        header = {"format": f"medtta {self.name}", "version": str(self.version), **metadata}
        with written_whole(path) as partial:
            partial.write_bytes(_with_sorted_header(save(plain, header)))

    def read(self, path: str | Path) -> tuple[dict[str, Tensor], dict[str, str]]:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                self._check(path, metadata)
                return {key: file.get_tensor(key).clone() for key in file.keys()}, metadata  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{path}: cannot be read as a medtta {self.name} file ({error}). "
                "Check the path, or write the file again."
            ) from error

    def _check(self, path: str | Path, metadata: dict[str, str]) -> None:
        if metadata.get("format") != f"medtta {self.name}":
            raise InputError(f"{path}: not a medtta {self.name} file. Check the path.")
        if metadata.get("version", "") not in map(str, range(1, self.version + 1)):
            raise InputError(
                f"{path}: {self.name} format {metadata.get('version')}, but this medtta reads "
                f"formats up to {self.version}. Upgrade medtta."
            )


_FORMAT = TensorFormat("calibration", version=1)


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors orders the metadata at random, and equal content should have one checksum."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]

"""Versioned safetensors files that belong to one network's weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from medtta.atomic import written_whole
from medtta.errors import InputError


@dataclass(frozen=True)
class TensorFormat:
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


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors orders the metadata at random, and equal content should have one checksum."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]

"""A trained network, with whatever its files say about using it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from medtta.data.preprocessing.preprocess import Preprocessor
from medtta.errors import InputError


@dataclass(frozen=True)
class LoadedModel:
    """`options` are keyword arguments for `medtta.adapt`; `files` are those that were read."""

    network: nn.Module
    files: tuple[Path, ...]
    options: dict[str, Any] = field(default_factory=dict)
    preprocess: Preprocessor | None = None
    classes: dict[int, str] | None = None


def read_description(file: Path) -> dict[str, Any]:
    try:
        parse = json.loads if file.suffix == ".json" else yaml.safe_load
        description = parse(file.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"{file}: cannot be read ({error}). Copy the model's whole folder again."
        ) from error
    if not isinstance(description, dict):
        raise InputError(f"{file}: holds no settings. Copy the model's whole folder again.")
    return description

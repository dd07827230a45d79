"""A trained network, with whatever its files say about using it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from medtta.data.preprocess import Preprocessor


@dataclass(frozen=True)
class LoadedModel:
    """`options` are keyword arguments for `medtta.adapt`; `files` are those that were read."""

    network: nn.Module
    files: tuple[Path, ...]
    options: dict[str, Any] = field(default_factory=dict)
    preprocess: Preprocessor | None = None
    classes: dict[int, str] | None = None

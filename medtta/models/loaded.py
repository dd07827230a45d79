"""A trained network, with whatever its files say about using it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from medtta.config.model import SLIDING_OPTIONS, ModelSpec
from medtta.data.io.volume import Volume
from medtta.errors import InputError
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.prepared import Decider, Prepared
from medtta.preprocessing.preprocess import Preprocessor


@dataclass(frozen=True)
class LoadedModel:
    """`options` are keyword arguments for `medtta.adapt`; `files` are those that were read."""

    network: nn.Module
    files: tuple[Path, ...]
    options: dict[str, Any] = field(default_factory=dict)
    preprocess: Preprocessor | None = None
    classes: dict[int, str] | None = None
    channel_labels: ChannelLabels | None = None
    decider: Decider | None = None
    original: nn.Module | None = None
    """The network before it was fine-tuned for a site."""

    def with_channel_labels(self, preprocess: Preprocessor, spec: ModelSpec) -> Preprocessor:
        """`preprocess`, whose scans also know which labels the network's channels stand for."""
        channel_labels = self.channel_labels or (
            spec.output_labels and ChannelLabels.of_regions(spec.output_labels)
        )
        return WithChannelLabels(preprocess, channel_labels or None, spec.thresholds, self.decider)

    @property
    def source_options(self) -> dict[str, Any]:
        """For training and calibration, which never join windows."""
        return {key: self.options[key] for key in self.options.keys() - SLIDING_OPTIONS}


@dataclass(frozen=True)
class WithChannelLabels:
    preprocess: Preprocessor
    channel_labels: ChannelLabels | None
    probabilities: tuple[float, ...]
    decider: Decider | None = None

    def prepare(self, volume: Volume) -> Prepared:
        prepared = self.preprocess.prepare(volume)
        channel_labels = (self.channel_labels or prepared.channel_labels).with_thresholds(
            self.probabilities
        )
        return replace(
            prepared, channel_labels=channel_labels, decider=self.decider or prepared.decider
        )


class Mirrored(nn.Module):
    """The mean logits over every combination of flips along the given spatial axes."""

    def __init__(self, network: nn.Module, axes: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        dims = [axis + 2 for axis in axes]
        self.flips = [flip for n in range(1, len(dims) + 1) for flip in combinations(dims, n)]

    def forward(self, images: Tensor) -> Tensor:
        flipped = sum(self.network(images.flip(dims)).flip(dims) for dims in self.flips)
        # The plain pass runs last, so that hooks are left holding features that match the output.
        return (flipped + self.network(images)) / (len(self.flips) + 1)


def unmirrored(network: nn.Module) -> nn.Module:
    return network.network if isinstance(network, Mirrored) else network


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

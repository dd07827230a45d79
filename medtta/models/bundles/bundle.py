"""A bundle's files, its network, and the sections of its config."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.building import build_network
from medtta.models.bundles.values import NeedsCode, linked, plain
from medtta.models.bundles.weights import Weights, named_weights
from medtta.models.loaded import read_description
from medtta.user_code import importing_beside

METADATA = Path("configs", "metadata.json")
LIBRARIES = ("monai.networks.", "segmentation_models_pytorch.")
EXPRESSION = "_expression_"
"""The one argument of a step that is an expression."""
_ASKED = "asked_for"
# The same network, only put on a device.
_PLACED = re.compile(r"\$?@(\w+)(\.(to|cuda|cpu|eval)\((?:[^()]|\([^()]*\))*\))*")

Transform = tuple[str, dict[str, Any]]


class Bundle:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        configs = [spec.path / "configs" / f"inference.{kind}" for kind in ("json", "yaml", "yml")]
        self.config_file = next((file for file in configs if file.is_file()), None)
        written = read_description(self.config_file) if self.config_file else {}
        self.config = written | {"bundle_root": str(spec.path)}

    @property
    def files(self) -> tuple[Path, ...]:
        code = sorted(self.spec.path.glob("scripts/**/*.py")) if self.spec.trust else []
        named = [
            self.spec.path / METADATA,
            self.weights.file,
            self.config_file,
            self.spec.class_file,
        ]
        return (*filter(None, named), *code)

    @cached_property
    def weights(self) -> Weights:
        return named_weights(self.spec.path, self.config, self.value)

    def described(self, side: str) -> dict[str, Any]:
        """What the metadata says of the image among `inputs`, or the mask among `outputs`."""
        formats = read_description(self.spec.path / METADATA).get("network_data_format", {})
        entries = [entry for entry in formats.get(side, {}).values() if isinstance(entry, dict)]
        masks = [entry for entry in entries if entry.get("format") == "segmentation"]
        return next(iter(masks + entries if side == "outputs" else entries), {})

    def network(self) -> nn.Module:
        """The untrained network. medtta's `args` override the bundle's; a `class` replaces both."""
        if self.spec.class_name:
            return build_network(self.spec)
        self._check_evaluator()
        key, definition = "network", self.written("network") or self.config.get("network_def")
        for _ in self.config:  # no more often than that, as references may loop
            if isinstance(definition, str) and (placed := _PLACED.fullmatch(definition)):
                key, definition = placed[1], self.config.get(placed[1])
        if definition is None:
            raise InputError(
                f"{self.spec.path}: has no configs/inference.json or .yaml with a `network_def`. "
                "Give the network's `class` and `args` under `model`."
            )
        alternative = "give the network's `class` and `args`"
        if not isinstance(definition, dict):
            if self.spec.args:
                raise InputError(
                    f"{self.config_file}: `{key}` is an expression, to which `args` cannot be "
                    "added. Under `model`, give the network's `class` too."
                )
            return self.evaluated(key, definition, alternative)
        name = str(definition.get("_target_", ""))
        name = f"monai.networks.nets.{name}" if name.isidentifier() else name
        if not name.startswith(LIBRARIES):
            return self.evaluated(key, definition | self.spec.args, alternative)
        arguments = {
            argument: self.value(f"{key}::{argument}", written, alternative)
            for argument, written in definition.items()
            if not argument.startswith("_") and argument not in self.spec.args
        }
        changes = {"class_name": name, "args": arguments | self.spec.args}
        return build_network(self.spec.model_copy(update=changes))

    def _check_evaluator(self) -> None:
        evaluator = self._section("evaluator")
        kind = str(evaluator.get("_target_", "SupervisedEvaluator"))
        odd = [key for key in ("prepare_batch", "iteration_update") if evaluator.get(key)]
        if odd or not re.fullmatch(r"(monai\.[\w.]+\.)?SupervisedEvaluator", kind):
            raise InputError(
                f"{self.config_file}: medtta cannot repeat what its {' and '.join(odd) or kind} "
                "does. If that only applies one network to the image, give the network's `class` "
                "and `args` under `model`."
            )

    def transforms(self, key: str) -> list[Transform]:
        """Each transform's plain name and arguments. Those that need code stay as written."""
        return list(self._steps(self.written(key)))

    def written(self, key: str) -> Any:
        """The section that the evaluator is handed, or else the one of that name."""
        loader = self._section("val_data_loader", self._section("evaluator"))
        dataset = self._section("dataset", loader) or self._section("dataset")
        handed = (
            dataset.get("transform")
            if key == "preprocessing"
            else self._section("evaluator").get(key)
        )
        return linked(self.config.get(key) if handed is None else handed, self.config)

    def _section(self, key: str, within: dict[str, Any] | None = None) -> dict[str, Any]:
        found = linked((self.config if within is None else within).get(key), self.config)
        return found if isinstance(found, dict) else {}

    def _steps(self, chain: Any) -> Iterator[Transform]:
        chain = linked(chain, self.config)
        if isinstance(chain, list):
            for step in chain:
                yield from self._steps(step)
        elif isinstance(chain, dict) and "transforms" in chain and _is_compose(chain):
            yield from self._steps(chain["transforms"])
        elif isinstance(chain, dict):
            arguments = dict(chain)
            for argument, written in chain.items():
                with suppress(NeedsCode):
                    arguments[argument] = plain(written, self.config, self.config_file)
            if str(arguments.get("_disabled_")).lower() != "true":
                yield re.sub(r".*\.|(d|D|Dict)$", "", str(chain.get("_target_"))), arguments
        elif chain is not None:
            yield "an expression", {EXPRESSION: chain}

    def value(self, key: str, written: Any, alternative: str) -> Any:
        """`alternative` says what else the user may do, if this needs `trust`."""
        with suppress(NeedsCode):
            value = plain(written, self.config, self.config_file)
            if "_target_" not in str(value):
                return value
        return self.evaluated(key, written, alternative)

    def evaluated(self, key: str, written: Any, alternative: str) -> Any:
        if not self.spec.trust:
            raise InputError(
                f"{self.config_file}: reading `{key}` would run Python from the bundle. Under "
                f"`model`, set `trust: true` if you trust its origin, or {alternative}."
            )
        from monai.bundle import ConfigParser

        try:
            with importing_beside(self.spec.path / "scripts"):
                parser = ConfigParser(deepcopy(self.config))
                parser[_ASKED] = written  # not under `key`, to which it may refer
                return parser.get_parsed_content(_ASKED)
        except Exception as error:
            raise InputError(
                f"{self.config_file}: MONAI cannot evaluate `{key}` ({error.__cause__ or error}). "
                f"Install what the bundle requires or, under `model`, {alternative}."
            ) from error


def _is_compose(chain: dict[str, Any]) -> bool:
    return (
        re.fullmatch(r"(monai\.[\w.]+\.)?Compose", str(chain.get("_target_", "Compose")))
        is not None
    )

"""A bundle's files, its network, its window and its transforms."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from torch import nn

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.building import build_network
from medtta.models.bundles.values import NeedsCode, linked, plain
from medtta.models.loaded import read_description
from medtta.user_code import importing_beside

log = logging.getLogger(__name__)

METADATA = Path("configs", "metadata.json")
LIBRARIES = ("monai.networks.", "segmentation_models_pytorch.")
_TAKERS = ("evaluator", "dataset")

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
        named = [self.spec.path / METADATA, self.weights, self.config_file, self.spec.class_file]
        return (*filter(None, named), *code)

    @cached_property
    def weights(self) -> Path:
        """The file in models/ that the config loads. wholeBody has one for each resolution."""
        usual = self.spec.path / "models" / "model.pt"
        for name, arguments in self._steps(self.config.get("handlers")):
            if name == "CheckpointLoader" and str(arguments.get("load_path"))[0] not in "$%@":
                named = usual.parent / Path(str(arguments.get("load_path"))).name
                if named.is_file():
                    return named
                if usual.is_file():
                    log.warning("%s: is missing, so model.pt is loaded in its place.", named)
        exports = [file for file in map(usual.with_suffix, (".ts", ".onnx")) if file.is_file()]
        return exports[0] if exports and not usual.is_file() else usual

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
        key = next((key for key in ("network_def", "network") if key in self.config), None)
        if key is None:
            raise InputError(
                f"{self.spec.path}: has no configs/inference.json or .yaml with a `network_def`. "
                "Give the network's `class` and `args` under `model`."
            )
        alternative = "give the network's `class` and `args`"
        definition = linked(self.config[key], self.config)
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
            argument: self._value(f"{key}::{argument}", written, alternative)
            for argument, written in definition.items()
            if not argument.startswith("_") and argument not in self.spec.args
        }
        changes = {"class_name": name, "args": arguments | self.spec.args}
        return build_network(self.spec.model_copy(update=changes))

    def patch(self) -> tuple[int, ...] | None:
        """The sliding window: medtta's, else the inferer's, else, without one, the metadata's."""
        if self.spec.patch:
            return self.spec.patch
        inferer = linked(self.config.get("inferer"), self.config)
        if inferer is None and (image := self.described("inputs")).get("is_patch_data") is True:
            size = image.get("spatial_shape")
            return tuple(size) if _is_window(size) else None
        if not (isinstance(inferer, dict) and "roi_size" in inferer):
            return None
        alternative = "give the window size as `patch`"
        size = self._value("inferer::roi_size", inferer["roi_size"], alternative)
        if not _is_window(size):
            raise InputError(
                f"{self.config_file}: `roi_size` is {size}, which does not give every side of "
                "the window. Set `patch` under `model`."
            )
        return tuple(size)

    def inferer(self) -> dict[str, Any]:
        """Its `_target_` and arguments; empty if the bundle has none."""
        return next((own for _, own in self._steps(self.config.get("inferer"))), {})

    def transforms(self, key: str) -> list[Transform]:
        """Each transform's plain name and arguments. Those that need code stay as written."""
        return list(self._steps(self.written(key)))

    def written(self, key: str) -> Any:
        """Some bundles define their transforms only where they hand them on."""
        evaluator, dataset = (linked(self.config.get(k), self.config) for k in _TAKERS)
        taker, name = (dataset, "transform") if key == "preprocessing" else (evaluator, key)
        return self.config.get(key, taker.get(name) if isinstance(taker, dict) else None)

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
            yield "an expression", {}

    def _value(self, key: str, written: Any, alternative: str) -> Any:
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
                parser[key] = written
                return parser.get_parsed_content(key)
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


def _is_window(size: Any) -> TypeGuard[Sequence[int]]:
    is_list = isinstance(size, list | tuple) and len(size) in (2, 3)
    return is_list and all(isinstance(side, int) and side > 0 for side in size)

"""MONAI bundles. Their configs can hold Python, which runs only with `trust: true`."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.building import build_network
from medtta.models.loaded import read_description
from medtta.user_code import importing_beside

METADATA = Path("configs", "metadata.json")
MOST_VALUES = 10_000
LIBRARIES = ("monai.networks.", "segmentation_models_pytorch.")


class NeedsCode(Exception):
    """Reading this part of the config would run an expression, a macro or the bundle's code."""


class Bundle:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.weights = spec.path / "models" / "model.pt"
        configs = [spec.path / "configs" / f"inference.{kind}" for kind in ("json", "yaml", "yml")]
        self.config_file = next((file for file in configs if file.is_file()), None)
        self.config = read_description(self.config_file) if self.config_file else {}

    @property
    def files(self) -> tuple[Path, ...]:
        code = sorted(self.spec.path.glob("scripts/**/*.py")) if self.spec.trust else []
        named = [self.spec.path / METADATA, self.weights, self.config_file, self.spec.class_file]
        return (*filter(None, named), *code)

    def network(self) -> nn.Module:
        """The untrained network. A `class` in medtta's config takes the place of the bundle's."""
        if self.spec.class_name:
            return build_network(self.spec)
        key = next((key for key in ("network_def", "network") if key in self.config), None)
        if key is None:
            raise InputError(
                f"{self.spec.path}: has no configs/inference.json or .yaml with a `network_def`. "
                "Give the network's `class` and `args` under `model`."
            )
        try:
            definition = self.plain(self.config[key])
            name = definition.pop("_target_", "") if isinstance(definition, dict) else ""
            name = f"monai.networks.nets.{name}" if name.isidentifier() else name
            if not name.startswith(LIBRARIES) or "_target_" in str(definition):
                raise NeedsCode
        except NeedsCode:
            return self._evaluated(key, "give the network's `class` and `args`")
        arguments = {key: value for key, value in definition.items() if not key.startswith("_")}
        return build_network(self.spec.model_copy(update={"class_name": name, "args": arguments}))

    def options(self) -> dict[str, Any]:
        """The window size and output kind, where medtta's config leaves them to the bundle."""
        options: dict[str, Any] = {}
        inferer = self.config.get("inferer")
        if self.spec.patch is None and isinstance(inferer, dict) and "roi_size" in inferer:
            options["patch"] = self._patch(inferer["roi_size"])
        for name, arguments in self.transforms("postprocessing"):
            if name == "Activations" and arguments.get("sigmoid") is True:
                options["output"] = "sigmoid"
        return options

    def classes(self, output: str) -> dict[int, str] | None:
        """The names under `channel_def`. Sigmoid channel c is label c + 1."""
        formats = read_description(self.spec.path / METADATA).get("network_data_format", {})
        described: dict[str, Any] = next(iter(formats.get("outputs", {}).values()), {})
        channels = described.get("channel_def")
        if not isinstance(channels, dict) or not all(key.isdecimal() for key in channels):
            return None
        # Some bundles list the mask's values there, and not the output's channels.
        by_channel = len(channels) == described.get("num_channels")
        shift = int(by_channel and (output == "sigmoid" or len(channels) == 1))
        names = {int(key) + shift: str(name) for key, name in channels.items()}
        return {value: name for value, name in names.items() if value} or None

    def transforms(self, key: str) -> list[tuple[str, dict[str, Any]]]:
        """Each transform's plain name and arguments, where they can be read without code."""
        chain = self.config.get(key)
        steps = chain.get("transforms") if isinstance(chain, dict) else None
        found = []
        for step in steps if isinstance(steps, list) else []:
            if isinstance(step, dict) and isinstance(step.get("_target_"), str):
                name = re.sub(r".*\.|(d|D|Dict)$", "", step["_target_"])
                try:
                    found.append((name, self.plain(step)))
                except NeedsCode:
                    found.append((name, step))
        return found

    def plain(self, value: Any) -> Any:
        """The value with its `@` references followed."""
        budget = iter(range(MOST_VALUES))

        def follow(value: Any) -> Any:
            next(budget)
            if isinstance(value, dict):
                return {key: follow(item) for key, item in value.items()}
            if isinstance(value, list):
                return [follow(item) for item in value]
            if isinstance(value, str) and value.startswith(("$", "%")):
                raise NeedsCode
            return follow(self._referenced(value)) if str(value).startswith("@") else value

        try:
            return follow(value)
        except (StopIteration, RecursionError):
            raise InputError(
                f"{self.config_file}: its references loop, or expand to over {MOST_VALUES:,} "
                "values. Repair the bundle's config."
            ) from None

    def _referenced(self, reference: str) -> Any:
        value: Any = self.config
        try:
            for part in re.split("::|#", reference[1:]):
                value = value[int(part) if isinstance(value, list) else part]
        except (LookupError, TypeError, ValueError):
            raise NeedsCode from None  # Relative references are left to MONAI's parser.
        return value

    def _patch(self, written: Any) -> tuple[int, ...]:
        try:
            size = self.plain(written)
        except NeedsCode:
            size = self._evaluated("inferer::roi_size", "give the window size as `patch`")
        if not (isinstance(size, list | tuple) and len(size) in (2, 3) and min(size) > 0):
            raise InputError(
                f"{self.config_file}: `roi_size` is {size}, which does not give every side of "
                "the window. Set `patch` under `model`."
            )
        return tuple(size)

    def _evaluated(self, key: str, alternative: str) -> Any:
        if not self.spec.trust:
            raise InputError(
                f"{self.config_file}: reading `{key}` would run Python from the bundle. Under "
                f"`model`, set `trust: true` if you trust its origin, or {alternative}."
            )
        from monai.bundle import ConfigParser

        try:
            with importing_beside(self.spec.path / "scripts"):
                parser = ConfigParser(self.config | {"bundle_root": str(self.spec.path)})
                return parser.get_parsed_content(key)
        except Exception as error:
            raise InputError(
                f"{self.config_file}: MONAI cannot evaluate `{key}` ({error.__cause__ or error}). "
                f"Install what the bundle requires or, under `model`, {alternative}."
            ) from error

"""The checkpoint that a bundle's config loads."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from medtta.errors import InputError
from medtta.models.bundles.values import parsed, unparsed

_ALTERNATIVE = "let `path` name the checkpoint itself, with its `class` and `args`"
_SETS_WEIGHTS = re.compile(r"(?s)\$.*(load_state_dict|copy_model_state)")


class Weights(NamedTuple):
    file: Path
    key: str | None = None
    """The entry of the file that the config takes, if the file has one of that name."""


def named_weights(
    root: Path, config: dict[str, Any], value: Callable[[str, Any, str], Any]
) -> Weights:
    """`value` works out an entry of the config. With none named, it is models/model.pt."""
    usual = root / "models" / "model.pt"
    held = list(usual.parent.glob("*"))
    # A commissioned folder holds only the weights that were chosen, whatever its config names.
    if (root.parent / "commission.json").is_file() and len(held) == 1:
        return Weights(held[0])
    found: dict[Path, str | None] = {}
    for loader in _loaders(config, config):
        if "load_path" not in loader:
            raise InputError(
                f"{root}: medtta cannot tell which checkpoint its config loads. Under `model`, "
                f"{_ALTERNATIVE}."
            )
        # One that is skipped only where its file is missing would leave the network untrained.
        switch = None if "exists(" in str(loader.get("_disabled_")) else loader.get("_disabled_")
        if str(value("_disabled_", switch, _ALTERNATIVE)).lower() != "true":
            path = Path(str(value("load_path", loader["load_path"], _ALTERNATIVE)))
            found[_located(path, root)] = _network_key(loader.get("load_dict"))
    if len(found) > 1:
        raise InputError(
            f"{root}: its config loads {' and '.join(file.name for file in found)}, and medtta "
            f"runs one network from one checkpoint. Under `model`, {_ALTERNATIVE}."
        )
    if found:
        return Weights(*found.popitem())
    exports = [file for file in map(usual.with_suffix, (".ts", ".onnx")) if file.is_file()]
    return Weights(exports[0] if exports and not usual.is_file() else usual)


def _loaders(written: Any, config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every CheckpointLoader, and every `load_state_dict(torch.load(...))` in the form of one."""
    if isinstance(written, dict) and str(written.get("_target_")).endswith("CheckpointLoader"):
        yield written
    elif isinstance(written, dict | list):
        for part in written.values() if isinstance(written, dict) else written:
            yield from _loaders(part, config)
    elif isinstance(written, str) and _SETS_WEIGHTS.match(written):
        # The file may be read in an entry of its own.
        parts = [written, *(str(config.get(name)) for name in re.findall(r"@(\w+)", written))]
        yield next(filter(None, map(_file_read_by, parts)), {})


def _file_read_by(expression: str) -> dict[str, Any]:
    key = None
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(parsed(expression)):  # outer nodes first
            match node:
                case ast.Subscript(slice=ast.Constant(str(entry))):
                    key = key or entry
                case ast.Call(ast.Attribute(attr="load" | "load_file"), [path, *_]):
                    return {"load_path": unparsed(path), "load_dict": {key: ""}}
    return {}


def _network_key(targets: Any) -> str | None:
    if not isinstance(targets, dict):
        return None
    networks = [key for key, target in targets.items() if "net" in str(target) or len(targets) == 1]
    return networks[0] if len(networks) == 1 else None


def _located(path: Path, root: Path) -> Path:
    """A config may still name the place where its author kept the bundle."""
    path = path if path.is_relative_to(root) else root / path
    if path.is_file() or path.is_relative_to(root) or "models" not in path.parts:
        return path
    inside = path.parts[::-1].index("models")
    return root.joinpath(*path.parts[-inside - 1 :])

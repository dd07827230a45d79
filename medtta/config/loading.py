"""From a config file and the command line's overrides to a checked Config."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from medtta.config.study import Config, label_of
from medtta.config.sweeps import grid_of, points_of
from medtta.config.validation import as_list, validated
from medtta.config.yaml_text import read_yaml
from medtta.errors import InputError

ConfigSource = str | Path | Mapping[str, Any]

# What a bare word stands for in each of these sections' entries.
_SHORTHANDS = {"methods": "name", "sites": "path", "source": "path"}
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def load_config(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    methods: Sequence[str] | None = None,
) -> Config:
    """Read a config file, or a dict whose relative paths start from the working directory.

    `overrides` maps dotted keys to values. `methods` picks entries of the config by label, with
    their settings, and takes any other word as a method's name.
    """
    if isinstance(config, Mapping):
        origin, folder, name, content = "config", Path.cwd(), "study", config
    else:
        path = Path(config).expanduser()
        origin, folder, name = str(path), path.absolute().parent, path.stem
        content = read_yaml(path)
    if not isinstance(content, Mapping):
        raise InputError(
            f"{origin}: a config holds the keys model, preprocess and sites, each followed by a "
            "colon and a space. `medtta init` writes one."
        )
    data = {"out": f"runs/{name}", **_copied(content)}
    if methods:
        listed = {label_of(entry): entry for entry in as_list(data.get("methods") or [])}
        for label, entry in list(listed.items()):
            # A faulty grid is reported if its sweep is chosen.
            with suppress(ValueError):
                listed = (points_of(entry, label) if grid_of(entry) else {}) | listed
        data["methods"] = [listed.get(label, label) for label in methods]
    for key, value in (overrides or {}).items():
        _assign(data, key, _copied(value))
    return validated(Config, _copied(data, partial(_expanded, origin)), origin, folder)


def _copied(value: Any, text: Callable[[str], str] = lambda text: text) -> Any:
    """A copy in which no two keys share a value, as YAML's aliases do."""
    if isinstance(value, Mapping):
        return {key: _copied(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item, text) for item in value]
    return text(value) if isinstance(value, str) else value


def _expanded(origin: str, value: str) -> str:
    for variable in _VARIABLE.findall(value):
        if not os.environ.get(variable):
            raise InputError(
                f"{origin}: {value} needs the environment variable {variable}, which is not set. "
                "Set it, or write the value in full."
            )
    return _VARIABLE.sub(lambda match: os.environ[match[1]], value)


def _assign(data: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = data
    for depth, step in enumerate(parents):
        place = _place(node, step, key)
        if node[place] is None:
            node[place] = {}
        elif depth == 0 and step == "methods":
            node[place] = as_list(node[place])
        elif depth == 1 and parents[0] in _SHORTHANDS and isinstance(node[place], str | Path):
            node[place] = {_SHORTHANDS[parents[0]]: node[place]}
        node = node[place]
    node[_place(node, last, key)] = value


def _place(node: Any, step: str, key: str) -> str | int:
    """Where `step` lies in `node`: a key, or a list's entry by its position or its label."""
    if isinstance(node, dict):
        node.setdefault(step, None)
        return step
    if isinstance(node, list):
        for index, entry in enumerate(node):
            if step in (str(index), label_of(entry)):
                return index
    raise InputError(
        f"--set {key}: the config holds {node!r} there, which has no entry {step!r}. "
        "Name an entry that exists, or set the whole value."
    )

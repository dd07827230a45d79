"""Writing a MONAI bundle with only what prediction reads. Its config may list the data set."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from medtta.commissioning.export.code_files import copy_modules
from medtta.models.bundles.bundle import METADATA, Bundle
from medtta.models.checkpoints import write_checkpoint
from medtta.models.loaded import read_description
from medtta.user_code import importing_beside, sources

_READ = ("network_def", "network", "preprocessing", "postprocessing", "inferer", "imports")
_REFERENCE = re.compile(r"[@%](\w+)")
# A class, an import, or an expression's use of the bundle's scripts.
_CODE = re.compile(
    r'(?:"_target_": "|\$import |\$from |\b(?=scripts\.))([\w.]+)(?: import ([\w, ]+))?'
)


def write_bundle(bundle: Bundle, network: nn.Module, folder: Path) -> None:
    (folder / METADATA).parent.mkdir(parents=True)
    metadata = read_description(bundle.spec.path / METADATA)
    formats = {key: metadata[key] for key in metadata.keys() & {"network_data_format"}}
    (folder / METADATA).write_text(json.dumps(formats, indent=2))
    write_checkpoint(network, folder / "models" / "model.pt")
    if bundle.config_file is None:
        return
    config = _needed(bundle)
    is_json = bundle.config_file.suffix == ".json"
    text = json.dumps(config, indent=2) if is_json else yaml.safe_dump(config, sort_keys=False)
    (folder / "configs" / bundle.config_file.name).write_text(text)
    if bundle.spec.trust:
        copy_modules(_scripts(bundle, json.dumps(config)), folder, bundle.spec.path.resolve())


def _needed(bundle: Bundle) -> dict[str, Any]:
    """The sections that medtta reads, and whatever they refer to."""
    written = read_description(bundle.config_file) if bundle.config_file else {}
    found = {key: bundle.written(key) for key in _READ}
    config = {key: value for key, value in found.items() if value is not None}
    keys = list(config)
    for key in keys:  # which grows meanwhile
        for name in _REFERENCE.findall(repr(config[key])):
            if name in written and name not in config and name != "bundle_root":
                config[name] = written[name]
                keys.append(name)
    return config


def _scripts(bundle: Bundle, config: str) -> list[Path]:
    """The user's own modules that the config names, and those that they import."""
    files: list[Path] = []
    with importing_beside(bundle.spec.path / "scripts"):
        for module, names in _CODE.findall(config):
            for name in re.split("[, ]+", names):
                files += sources(f"{module}.{name}".rstrip("."), as_script=False)
    return list(dict.fromkeys(files))

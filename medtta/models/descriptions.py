"""The JSON and YAML files that describe a saved model."""

import json
from pathlib import Path
from typing import Any

import yaml

from medtta.errors import InputError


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

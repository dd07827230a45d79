"""Paths in a config, which start from the config's folder."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo


def anchored(path: Path, info: ValidationInfo) -> Path:
    """Start a relative path from `context={"folder": ...}`, or from the working directory."""
    return Path((info.context or {}).get("folder", ""), path.expanduser()).absolute()


ConfigPath = Annotated[Path, AfterValidator(anchored)]

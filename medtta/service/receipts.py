"""What a folder of masks keeps about each case: its row, its files, and how they were made."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from medtta.atomic import write_text
from medtta.errors import InputError


class OutputSettings(BaseModel):
    """What shows in a case's row and files, though a state can carry on when it changes."""

    extras: list[str] = []
    """What `save` asked for."""
    classes: dict[int, str] | None = None
    """The names that the config or the model gave. None in 0.2.0's receipts."""
    label: str | None = None
    """The method's."""
    others: str | None = None
    """A digest of `reset`, the user's code, and the calibration that rated the mask."""


class Receipt(OutputSettings):
    """What the folder holds of one case."""

    format: Literal[1] = 1
    number: int
    """Its place in cases.csv."""
    inputs: dict[str, str]
    """A digest of each thing that decided the mask."""
    checksums: dict[str, str]
    """Of its files, by their paths within the folder."""
    row: dict[str, Any]
    failed_repeat: str = ""
    """Why a later try left this mask as it was."""

    @property
    def cells(self) -> dict[str, Any]:
        return self.row | {"error": f"{self.row['error']} {self.failed_repeat}".strip()}

    def follows(self, recipe: OutputSettings) -> bool:
        return (
            (self.extras, self.row["method"]) == (recipe.extras, recipe.label)
            and self.others in (None, recipe.others)
            and self.names_classes_as(recipe.classes or {})
        )

    def names_classes_as(self, classes: dict[int, str]) -> bool:
        if self.classes is not None:
            return self.classes == classes
        # 0.2.0 kept the names only in its columns, in the order of their labels.
        volumes = [key for key in self.row if key.startswith("volume_") and key != "volume_unit"]
        if not classes:
            return all(re.fullmatch(r"volume_class\d+", key) for key in volumes)
        return volumes == [f"volume_{classes[value]}" for value in sorted(classes)]

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self.model_dump()))


def read_receipt(path: Path) -> Receipt:
    try:
        return Receipt.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot be read, or was written by a newer medtta. Upgrade medtta, or "
            "delete this file and that case's mask."
        ) from error


def receipts_in(folder: Path) -> dict[str, Receipt]:
    """By the case's name, in lower case."""
    return {path.name.removesuffix(".json"): read_receipt(path) for path in folder.glob("*.json")}

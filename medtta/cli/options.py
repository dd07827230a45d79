"""Arguments and exit statuses that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

SOME_CASES_FAILED = 1
UNUSABLE_INPUT = 2

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The study's YAML config.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Change one config value. Repeatable."),
]


def method_names(option: str | None) -> list[str] | None:
    return option.replace(",", " ").split() if option else None

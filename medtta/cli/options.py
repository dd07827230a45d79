"""Arguments and exit statuses that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from medtta.errors import InputError

SOME_CASES_FAILED = 1
UNUSABLE_INPUT = 2

SiteFolders = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=DIR", help="Use instead of the config's sites. Repeatable."),
]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The study's YAML config.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Change one config value. Repeatable."),
]


def method_names(option: str | None) -> list[str] | None:
    return option.replace(",", " ").split() if option else None


def parse_sites(arguments: list[str]) -> dict[str, str]:
    sites = {}
    for argument in arguments:
        name, _, folder = argument.partition("=")
        if not (name and folder):
            raise InputError(f"--site {argument}: write NAME=DIR, such as milan=scans/milan.")
        if name in sites:
            raise InputError(f"--site {argument}: {name!r} is given twice. Rename one.")
        sites[name] = folder
    return sites

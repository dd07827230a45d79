from pathlib import Path
from typing import Annotated

import typer

from medtta.cli import run


def command(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The demo's folder.")] = Path(
        "medtta-demo"
    ),
    small: Annotated[
        bool, typer.Option("--small", help="Fewer scans and a weaker model, for a quick trial.")
    ] = False,
) -> None:
    """Simulate scans from four scanners, train a model, adapt it and compare. No download."""
    from medtta.demo import prepare_demo

    config = prepare_demo(out, small=small)
    run.command(config)
    typer.echo(f"\nThese scans are simulated. To try more: medtta run {config} --methods note,ttn")

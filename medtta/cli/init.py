from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="A checkpoint, or an smp, nnU-Net or bundle folder."),
    ],
    scans: Annotated[
        Path, typer.Argument(metavar="SCANS", help="A site's folder, a folder of sites, or a CSV.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new config.")] = Path(
        "config.yaml"
    ),
) -> None:
    """Write a commented config for a model and a folder of scans."""
    from medtta.checks.starter import PLACEHOLDER, write_starter

    unknown = write_starter(model, scans, out)
    typer.echo(f"Wrote {out}.")
    if unknown:
        typer.echo(f"The model's files do not state {', '.join(unknown)}: replace {PLACEHOLDER}.")
    typer.echo(f"Next: medtta check {out} --masks FOLDER_OF_YOUR_OWN_MASKS")

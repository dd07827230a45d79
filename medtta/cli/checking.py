"""Before a run: `init` and `check`."""

from pathlib import Path
from typing import Annotated

import typer

from medtta.cli.options import Assignments, ConfigFile
from medtta.errors import InputError


def init(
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


def check(
    config: ConfigFile,
    masks: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A few masks from your own pipeline, to reproduce."),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Report every problem with the model, scans, labels and methods, without adapting."""
    from medtta.config.loading import load_config, parse_assignments

    study = load_config(config, parse_assignments(assignments or []))

    from medtta.checks.study import check

    findings = check(study, masks)
    typer.echo(findings)
    if findings.texts("problem"):
        raise InputError(f"{config}: mend the problems above, then check again.")

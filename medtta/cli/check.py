from pathlib import Path
from typing import Annotated

import typer

from medtta.cli.options import Assignments, ConfigFile
from medtta.errors import InputError


def command(
    config: ConfigFile,
    masks: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A few masks from your own pipeline, to reproduce."),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Report every problem with the model, scans, labels and methods, without adapting."""
    from medtta.runs.loading import load_config
    from medtta.runs.yaml_text import parse_assignments

    study = load_config(config, parse_assignments(assignments or []))

    from medtta.checks.study import check

    findings = check(study, masks)
    typer.echo(findings)
    if findings.texts("problem"):
        raise InputError(f"{config}: mend the problems above, then check again.")

from pathlib import Path
from typing import Annotated

import typer

from medtta.cli.options import Assignments, ConfigFile


def command(
    config: ConfigFile,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Default: <model>.calibration.safetensors, beside the model."
        ),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Measure the model on its source scans, into one small file that travels with it."""
    from medtta.runs.calibrating import write_calibration
    from medtta.runs.loading import load_config
    from medtta.runs.yaml_text import parse_assignments

    path = write_calibration(load_config(config, parse_assignments(assignments or [])), out)
    typer.echo(f"Wrote {path}. Name it as `calibration:` in the config of any other site.")

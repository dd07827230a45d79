from pathlib import Path
from typing import Annotated

import typer

from medtta.cli.options import Assignments, ConfigFile, method_names


def command(
    config: ConfigFile,
    methods: Annotated[
        str | None, typer.Option(metavar="A,B", help="Tune these instead of the config's methods.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: <config>.tuned.yaml, beside it.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    assignments: Assignments = None,
) -> None:
    """Choose each method's settings on source.val under simulated shifts, into a new config."""
    from medtta.runs.loading import load_config
    from medtta.runs.yaml_text import parse_assignments

    study = load_config(config, parse_assignments(assignments or []), method_names(methods))

    from medtta.runs.tuning import tune

    out = out or config.with_suffix(".tuned.yaml")
    trials = tune(study, out, overwrite=overwrite)
    trials["chosen"] = trials["chosen"].map({True: "*", False: ""})
    typer.echo("Dice on source.val under each simulated shift")
    typer.echo(trials.to_string(index=False, float_format=lambda dice: f"{100 * dice:.1f}"))
    typer.echo(f"Wrote {out}.")

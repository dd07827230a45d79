"""Where the training scans are: `train`, `calibrate` and `tune`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from medtta.cli.options import Assignments, ConfigFile, method_names


def train(
    config: ConfigFile,
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps.")] = 2000,
    batch_size: Annotated[int, typer.Option(min=1, help="Slices or patches per step.")] = 16,
    lr: Annotated[float, typer.Option(min=1e-8, max=1, help="The peak learning rate.")] = 3e-3,
    flips: Annotated[
        bool, typer.Option("--flips", help="Mirror the columns. Not for left and right labels.")
    ] = False,
    augment: Annotated[
        Literal["plain", "robust"],
        typer.Option(help="`robust` adds random shading and contrast, as of other scanners."),
    ] = "plain",
    iabn: Annotated[
        bool, typer.Option("--iabn", help="Train with IABN in place of batch norm, as NOTE does.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the checkpoint at model.path.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Train the config's network on source.train, and save it at model.path."""
    from medtta.config.loading import load_config, parse_assignments

    study = load_config(config, parse_assignments(assignments or []))

    from medtta.runs.training import train_model
    from medtta.training.fitting import Recipe

    recipe = Recipe(steps, batch_size, lr, flips, study.seeds[0])
    dice = train_model(study, recipe, augment=augment, iabn=iabn, overwrite=overwrite)
    if dice is not None:
        typer.echo(f"Dice on source.val: {100 * dice:.1f}")


def calibrate(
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
    from medtta.config.loading import load_config, parse_assignments
    from medtta.runs.calibrating import write_calibration

    path = write_calibration(load_config(config, parse_assignments(assignments or [])), out)
    typer.echo(f"Wrote {path}. Name it as `calibration:` in the config of any other site.")


def tune(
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
    from medtta.config.loading import load_config, parse_assignments

    study = load_config(config, parse_assignments(assignments or []), method_names(methods))

    from medtta.runs.tuning import tune

    out = out or config.with_suffix(".tuned.yaml")
    trials = tune(study, out, overwrite=overwrite)
    trials["chosen"] = trials["chosen"].map({True: "*", False: ""})
    typer.echo("Dice on source.val under each simulated shift")
    typer.echo(trials.to_string(index=False, float_format=lambda dice: f"{100 * dice:.1f}"))
    typer.echo(f"Wrote {out}.")

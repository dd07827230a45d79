from typing import Annotated

import typer

from medtta.cli.options import Assignments, ConfigFile


def command(
    config: ConfigFile,
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps.")] = 2000,
    batch_size: Annotated[int, typer.Option(min=1, help="Slices or patches per step.")] = 16,
    lr: Annotated[float, typer.Option(min=1e-8, max=1, help="The peak learning rate.")] = 3e-3,
    flips: Annotated[
        bool, typer.Option("--flips", help="Mirror the columns. Not for left and right labels.")
    ] = False,
    iabn: Annotated[
        bool, typer.Option("--iabn", help="Train with IABN in place of batch norm, as NOTE does.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the checkpoint at model.path.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Train the config's network on source.train, and save it at model.path."""
    from medtta.runs.loading import load_config
    from medtta.runs.yaml_text import parse_assignments

    study = load_config(config, parse_assignments(assignments or []))

    from medtta.runs.training import train_model
    from medtta.source.training import Recipe

    recipe = Recipe(steps, batch_size, lr, flips, study.seeds[0])
    dice = train_model(study, recipe, iabn=iabn, overwrite=overwrite)
    if dice is not None:
        typer.echo(f"Dice on source.val: {100 * dice:.1f}")

"""Studying methods: `run`, `methods`, and the ready-made studies `demo` and `cord`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from medtta.cli.options import (
    SOME_CASES_FAILED,
    Assignments,
    ConfigFile,
    SiteFolders,
    method_names,
    parse_sites,
)


def run(
    config: ConfigFile,
    methods: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Run these, and source, instead of the config's methods."),
    ] = None,
    site: SiteFolders = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder.")] = None,
    assignments: Assignments = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, help="Local processes; they share out the GPUs.")
    ] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace results whose inputs have changed.")
    ] = False,
) -> None:
    """Adapt to each site and compare the methods. Run it again to resume."""
    from medtta.config.loading import parse_assignments
    from medtta.runs.study import run

    results = run(
        config,
        methods=method_names(methods),
        sites=parse_sites(site or []),
        out=out,
        overrides=parse_assignments(assignments or []),
        workers=workers,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    typer.echo(f"{results}\n\nReport: {results.folder.resolve() / 'report.html'}")
    if (results.cases["status"] != "ok").any():
        raise typer.Exit(SOME_CASES_FAILED)


def methods(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A method, or your own as file.py:Class.")
    ] = None,
) -> None:
    """List the adaptation methods, or one method's settings."""
    from medtta.adapter.registry import method_class, method_names

    for listed in [name] if name else method_names():
        typer.echo(f"{listed:<9}  {method_class(listed).summary}")
    for key, field in method_class(name).Settings.model_fields.items() if name else ():
        typer.echo(f"\n  {key} (default: {field.default})\n      {field.description or ''}")


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The demo's folder.")] = Path(
        "medtta-demo"
    ),
    small: Annotated[
        bool, typer.Option("--small", help="Fewer scans and a weaker model, for a quick trial.")
    ] = False,
) -> None:
    """Simulate scans from four scanners, then train, adapt and commission a model. No download."""
    from medtta.demo import prepare_demo
    from medtta.demo.commissioning import SITE, commission_demo

    config = prepare_demo(out, small=small)
    run(config)
    typer.echo(f"\nCommissioning the model for {SITE}, with one labelled scan.\n")
    typer.echo(commission_demo(config, steps=20 if small else 100))
    typer.echo(f"\nThese scans are simulated. To try more: medtta run {config} --methods note,ttn")


def cord(
    download: Annotated[Path, typer.Argument(help="A download of sct-pipeline/gm-challenge-data.")],
    out: Annotated[Path, typer.Option(help="The study's folder.")] = Path("cord-study"),
) -> None:
    """Turn the public spinal cord data into a cross-site study."""
    from medtta.data.cohorts.cord import prepare_cord

    config = shlex.quote(str(prepare_cord(download, out)))
    typer.echo(f"The study is ready. Next:\n  medtta train {config} --flips\n  medtta run {config}")

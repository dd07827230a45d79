from pathlib import Path
from typing import Annotated

import typer

from medtta.cli.options import Assignments, ConfigFile, method_names
from medtta.errors import InputError

SOME_CASES_FAILED = 1


def command(
    config: ConfigFile,
    methods: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Run these, and source, instead of the config's methods."),
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DIR", help="Use instead of the config's sites. Repeatable."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder.")] = None,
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
    from medtta.runs.study import run
    from medtta.runs.yaml_text import parse_assignments

    results = run(
        config,
        methods=method_names(methods),
        sites=_parse_sites(site) if site else None,
        out=out,
        overrides=parse_assignments(assignments or []),
        workers=workers,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    typer.echo(f"{results}\n\nReport: {results.folder.resolve() / 'report.html'}")
    if (results.cases["status"] != "ok").any():
        raise typer.Exit(SOME_CASES_FAILED)


def _parse_sites(arguments: list[str]) -> dict[str, str]:
    sites = {}
    for argument in arguments:
        name, _, folder = argument.partition("=")
        if not (name and folder):
            raise InputError(f"--site {argument}: write NAME=DIR, such as milan=scans/milan.")
        if name in sites:
            raise InputError(f"--site {argument}: {name!r} is given twice. Rename one.")
        sites[name] = folder
    return sites

from pathlib import Path
from typing import Annotated

import typer


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder that `run` wrote.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, not to RUN/report.html.")
    ] = None,
    pictures: Annotated[
        bool | None,
        typer.Option(help="Show scans, or leave them out for sharing. Default: as in the config."),
    ] = None,
    export: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Save the statistics as .csv, .md or .tex. Repeatable."),
    ] = None,
    metric: Annotated[
        str, typer.Option(metavar="NAME", help="The metric to export, such as hd95_mm.")
    ] = "dice",
) -> None:
    """Write a run's HTML report, and export its statistics."""
    from medtta.report.page import write_report
    from medtta.report.results import load_results

    results = load_results(run)
    for path in export or []:
        results.export(path, metric)
    if pictures is None:
        pictures = results.record["config"]["report"]["pictures"]
    page = write_report(results, pictures, out)
    typer.echo(f"{results}\n\nReport: {page}")

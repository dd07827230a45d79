"""Daily use: `segment`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from medtta.cli.options import SOME_CASES_FAILED, ConfigFile


def segment(
    config: ConfigFile,
    scans: Annotated[
        list[str],
        typer.Argument(metavar="SCAN...", help="Files, DICOM series' folders or folders of scans."),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for masks and cases.csv.")],
    method: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="By default, the config's first other than source."),
    ] = None,
) -> None:
    """Segment scans with one method, and estimate each mask's Dice."""
    from medtta.service.batch import segment_scans

    rows = segment_scans(config, scans, out, method, on_row=_show)
    made = sum(row["status"] != "failed" for row in rows)
    typer.echo(
        f"Segmented {made} of {len(rows)} scan(s) with {rows[0]['method']}. "
        f"Details: {Path(out, 'cases.csv')}"
    )
    if any(row["status"] != "ok" for row in rows):
        raise typer.Exit(SOME_CASES_FAILED)


def _show(row: dict[str, Any]) -> None:
    case = row["case"]
    if row["status"] != "failed":
        dice = "unknown" if row["estimated_dice"] is None else f"{row['estimated_dice']:.2f}"
        typer.echo(f"{case}: estimated Dice {dice}, decision: {row['decision']}")
    if row["unsuitable"]:
        typer.echo(f"{case} (unsuitable): {row['unsuitable']} Do not rely on its mask.", err=True)
    if row["error"]:
        typer.echo(f"{case} ({row['status']}): {row['error']}", err=True)

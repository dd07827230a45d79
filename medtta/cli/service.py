"""A model at one site: `commission` prepares it, `segment` and `serve` use it."""

import logging
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from medtta.cli.options import SOME_CASES_FAILED, ConfigFile, SiteFolders, parse_sites
from medtta.errors import InputError

MethodLabel = Annotated[
    str | None,
    typer.Option(metavar="LABEL", help="By default, the config's first other than source."),
]


def commission(
    config: ConfigFile,
    out: Annotated[str, typer.Option(metavar="DIR", help="Gets <site>/ and <site>-review/.")],
    site: SiteFolders = None,
    minutes: Annotated[
        float, typer.Option(metavar="N", help="The time for all sites. Less means fewer steps.")
    ] = 240,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Of fine-tuning.")] = 300,
    keep_aside: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="Labelled patients for a final test. By default 9, if there are 12 or more.",
        ),
    ] = None,
    trust_labels: Annotated[
        bool,
        typer.Option("--trust-labels", help="Use labels that seem swapped, mirrored or misplaced."),
    ] = False,
) -> None:
    """Choose and fine-tune a model for each site, with a few labels or none."""
    from medtta.commissioning.command import commission

    sites = parse_sites(site or [])
    results = commission(
        config,
        out=out,
        sites=sites,
        minutes=minutes,
        steps=steps,
        keep_aside=keep_aside,
        trust_labels=trust_labels,
    ).values()
    typer.echo("\n\n".join(map(str, results)))
    if any(result.problems for result in results):
        raise typer.Exit(SOME_CASES_FAILED)


def segment(
    config: ConfigFile,
    scans: Annotated[
        list[str],
        typer.Argument(metavar="SCAN...", help="Files, DICOM series' folders or folders of scans."),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for masks and cases.csv.")],
    method: MethodLabel = None,
    state: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Carries what the method learns from call to call."),
    ] = None,
    series: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="A DICOM series' description or number. Repeat it for each channel, in order.",
        ),
    ] = None,
) -> None:
    """Segment scans with one method, and estimate each mask's Dice."""
    from medtta.service.batch import segment_scans

    rows = segment_scans(config, scans, out, method, on_row=_show, state=state, series=series or ())
    made = sum(row["status"] != "failed" for row in rows)
    typer.echo(
        f"Segmented {made} of {len(rows)} scan(s) with {rows[0]['method']}. "
        f"Details: {Path(out, 'cases.csv')}"
    )
    if any(row["status"] != "ok" for row in rows):
        raise typer.Exit(SOME_CASES_FAILED)


def serve(
    config: ConfigFile,
    out: Annotated[str, typer.Option(metavar="DIR", help="Gets the masks and status.html.")],
    watch: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder in which scans arrive.")
    ] = None,
    dicom_port: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=65535, help="Receive scans as a DICOM node."),
    ] = None,
    send: Annotated[
        str | None,
        typer.Option(metavar="AET@HOST:PORT", help="The archive that gets each SEG and RTSTRUCT."),
    ] = None,
    method: MethodLabel = None,
) -> None:
    """Segment scans as they arrive, until stopped."""
    if not all(map(find_spec, ("pynetdicom", "watchfiles", "highdicom"))):
        raise InputError('`medtta serve` needs an extra. Run: pip install "medtta[serve]"')
    from medtta.service.node.privacy import without_text
    from medtta.service.node.server import serve

    # A log that runs for months needs the time, and every repeat of a message.
    log = logging.StreamHandler()
    log.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("medtta").handlers = [log]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # While a mask is written, a sender's thread waits this long for each of its many short turns.
    sys.setswitchinterval(0.0005)
    try:
        serve(config, out, watch=watch, dicom_port=dicom_port, send=send, method=method)
    except KeyboardInterrupt:
        pass  # stopping anywhere is as safe as a kill
    except InputError:
        raise
    except Exception as error:
        raise SystemExit(f"The node has stopped. {without_text(error)}") from None


def retry(
    out: Annotated[str, typer.Option(metavar="DIR", help="The --out of `medtta serve`.")],
    cases: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE...", help="As on status.html. By default, all that failed."),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="They are whole scans, whatever the node made of them.")
    ] = False,
    discard: Annotated[
        bool, typer.Option("--discard", help="Give them up, and delete the node's copies.")
    ] = False,
) -> None:
    """Have `medtta serve` try its failed scans again, now or at its next start."""
    from medtta.service.node.retrying import retry
    from medtta.service.scans import path_argument

    names = retry(path_argument(out, "--out"), cases or [], whole=whole, discard=discard)
    typer.echo(f"{len(names)} scan(s) will be {'discarded' if discard else 'tried again'}.")


def _show(row: dict[str, Any]) -> None:
    case = row["case"]
    if row["status"] != "failed":
        dice = "unknown" if row["estimated_dice"] is None else f"{row['estimated_dice']:.2f}"
        typer.echo(f"{case}: estimated Dice {dice}, decision: {row['decision']}")
    if row["unsuitable"]:
        typer.echo(f"{case} (unsuitable): {row['unsuitable']} Do not rely on its mask.", err=True)
    if row["error"]:
        typer.echo(f"{case} ({row['status']}): {row['error']}", err=True)

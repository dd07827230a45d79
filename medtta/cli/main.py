"""The `medtta` command."""

import logging
import sys
from typing import Annotated

import typer

from medtta import __version__
from medtta.cli import (
    calibrate,
    check,
    cord,
    demo,
    evaluate,
    init,
    methods,
    report,
    run,
    train,
    tune,
)
from medtta.errors import InputError

UNUSABLE_INPUT = 2

# Rich's formatting would double the time that --help takes, and its tracebacks print local values.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.command)
app.command("init")(init.command)
app.command("check")(check.command)
app.command("run")(run.command)
app.command("evaluate")(evaluate.command)
app.command("report")(report.command)
app.command("methods")(methods.command)
app.command("calibrate")(calibrate.command)
app.command("tune")(tune.command)
app.command("train")(train.command)
app.command("cord")(cord.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"medtta {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Adapt a trained segmentation network to another hospital's scans, without labels.

    Exit status: 0 all done, 1 some cases failed, 2 unusable input.
    """


class _Notices(logging.Handler):
    """Prints each notice once, though every method reads the same scans, above any progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = record.getMessage()
        if message not in self._shown:
            self._shown.add(message)
            tqdm.write(message, file=sys.stderr)


def main() -> None:
    logging.getLogger("medtta").addHandler(_Notices())
    logging.getLogger("medtta").setLevel(logging.INFO)
    try:
        app(prog_name="medtta")
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(UNUSABLE_INPUT)

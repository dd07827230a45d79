"""The `medtta` command."""

import logging
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from medtta import __version__
from medtta.cli.checking import check, init
from medtta.cli.options import UNUSABLE_INPUT
from medtta.cli.scoring import compare, evaluate, report
from medtta.cli.service import commission, retry, segment, serve
from medtta.cli.source import calibrate, train, tune
from medtta.cli.studies import cord, demo, methods, run
from medtta.errors import InputError

# Rich's formatting would double the time that --help takes, and its tracebacks print local values.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(demo, init, check, run, commission, segment, serve, retry, evaluate, report, compare),
    *(methods, calibrate, tune, train, cord),
):
    app.command()(command)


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
    if isinstance(sys.stdout, TextIOWrapper):  # a console may lack letters that names have
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("medtta").addHandler(_Notices())
    logging.getLogger("medtta").setLevel(logging.INFO)
    try:
        app(prog_name="medtta")
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(UNUSABLE_INPUT)

import shlex
from pathlib import Path
from typing import Annotated

import typer


def command(
    download: Annotated[Path, typer.Argument(help="A download of sct-pipeline/gm-challenge-data.")],
    out: Annotated[Path, typer.Option(help="The study's folder.")] = Path("cord-study"),
) -> None:
    """Turn the public spinal cord data into a cross-site study."""
    from medtta.data.cord import prepare_cord

    config = shlex.quote(str(prepare_cord(download, out)))
    typer.echo(f"The study is ready. Next:\n  medtta train {config} --flips\n  medtta run {config}")

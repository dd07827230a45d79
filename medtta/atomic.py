"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from medtta.errors import InputError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def written_whole(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path of the same name, and move what was written there to `path`.

    Files written beside the scratch path, such as a header's voxel data, move first.
    """
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as scratch:
            yield Path(scratch, path.name)
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Check the folder's permissions and free space, then try again."
        ) from error


def write_text(path: Path, text: str) -> None:
    with written_whole(path) as scratch:
        # A path that the locale could not decode must not cost the file.
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")

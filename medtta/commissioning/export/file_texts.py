"""The text that a file holds, whatever its encoding. Weights are not text."""

import io
import pickletools
import re
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NARROW, _WIDE = ("utf-8", "cp1252"), ("utf-16-le", "utf-16-be", "utf-32-le")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|[nrt])")


def text_of(file: Path) -> str:
    """Every reading of the file, one after another. Wrong ones are gibberish, and do no harm."""
    text = "\n".join(_readings(file))
    return _ESCAPE.sub(lambda found: chr(int("".join(found.groups("")) or "20", 16)), text)


def _readings(file: Path) -> Iterator[str]:
    # Megabytes of random numbers would spell any short name.
    if file.suffix == ".safetensors":
        with file.open("rb") as stream:
            yield stream.read(int.from_bytes(stream.read(8), "little")).decode(errors="replace")
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.endswith(".pkl"):
                    yield from _pickled(archive.read(name))
                elif not re.search(r"/data/\d+$", name):
                    yield from _decoded(archive.read(name))
    elif file.suffix == ".pkl":
        yield from _pickled(file.read_bytes())
    else:
        yield from _decoded(file.read_bytes())


def _pickled(data: bytes) -> Iterator[str]:
    for _, value, _ in pickletools.genops(data):
        if isinstance(value, str) and "\0" in value:  # how NumPy's arrays of text are kept
            value = value.encode("latin-1", "replace")
        if isinstance(value, bytes):
            yield from (f'"{text}"' for text in _decoded(value))
        elif isinstance(value, str | int):
            yield f'"{value}"'


def _decoded(data: bytes) -> Iterator[str]:
    declared = "utf-8"
    with suppress(SyntaxError):
        declared, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    for encoding in dict.fromkeys([declared, *_NARROW, *(_WIDE if b"\0" in data else ())]):
        yield data.decode(encoding, "replace")

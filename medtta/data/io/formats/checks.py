"""What every reader refuses."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from medtta.errors import InputError

MOST_VALUES = 2**31
"""Voxels times channels in one scan: 8 GB as float32."""


def check_size(path: Path, shape: Iterable[int]) -> None:
    """Refuse a header's claim before any memory is set aside for it."""
    sizes = [int(size) for size in shape]
    if min(sizes) < 1 or math.prod(sizes) > MOST_VALUES:
        raise InputError(
            f"{path}: a size of {'×'.join(map(str, sizes))} is outside the limit of 1 to "
            f"{MOST_VALUES:,} values. If the header is damaged, export the scan again; "
            "otherwise crop it."
        )


def damaged(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path}: cannot be read as {kind}. The file is truncated, damaged or of another "
        "format; copy or export it again."
    )


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Report a library's failure without its words, which may quote a patient's header."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"{path}: cannot be opened ({error.strerror or 'no access'}). "
            "Check the path and its permissions."
        ) from None
    except Exception:
        raise damaged(path, kind) from None

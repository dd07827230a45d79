"""Opening DICOM files without letting their contents into a log."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from medtta.data.io.formats.checks import parsing
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset


class _Silence:
    """Threads share warning filters and loggers, so the last to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._users, self._restore = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(warnings.catch_warnings())
                for logger in map(logging.getLogger, ("pydicom", "highdicom")):
                    self._restore.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL)
            warnings.filterwarnings("ignore", module="pydicom|highdicom")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


_SILENCE = _Silence()


def require_extra(path: Path, package: str = "pydicom") -> None:
    if find_spec(package) is None:
        raise InputError(f'{path}: DICOM needs an extra. Run: pip install "medtta[dicom]"')


@contextmanager
def discreetly(path: Path) -> Iterator[None]:
    """Silence pydicom and highdicom, whose complaints quote values such as the patient's name."""
    require_extra(path)
    import pydicom  # noqa: F401 (sets its logger's level on first import)

    with _SILENCE, parsing(path, "DICOM"):
        yield


def read_dataset(path: Path | BytesIO, *, pixels: bool = True) -> "Dataset":
    """Call this, and use its result, inside `discreetly`: values are parsed on first use."""
    from pydicom import dcmread
    from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

    dataset = dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        )
    return dataset


def texts(dataset: "Dataset", keyword: str) -> list[str]:
    """An attribute's values, whether it has none, one or several."""
    from pydicom.multival import MultiValue

    try:
        value = dataset.get(keyword)
    except (ValueError, OverflowError):  # such as a word where a number belongs
        return []
    values = value if isinstance(value, MultiValue | list) else [value]
    return [] if value is None or value == "" else [str(one).strip() for one in values]


def text(dataset: "Dataset", keyword: str) -> str:
    return "\\".join(texts(dataset, keyword))


def integer(dataset: "Dataset", keyword: str) -> int | None:
    """None where anonymisers have removed it, or put something else in its place."""
    try:
        return int(float(text(dataset, keyword)))
    except (ValueError, OverflowError):
        return None

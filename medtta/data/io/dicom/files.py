"""Opening DICOM files without letting their contents into a log."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING

from medtta.data.io.formats.checks import parsing
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset

_SILENCE = RLock()  # warning filters and loggers are shared between threads


def require_extra(path: Path, package: str = "pydicom") -> None:
    if find_spec(package) is None:
        raise InputError(f'{path}: DICOM needs an extra. Run: pip install "medtta[dicom]"')


@contextmanager
def discreetly(path: Path) -> Iterator[None]:
    """Silence pydicom and highdicom, whose complaints quote values such as the patient's name."""
    require_extra(path)
    import pydicom  # noqa: F401 (sets its logger's level on first import)

    loggers = [logging.getLogger(name) for name in ("pydicom", "highdicom")]
    with _SILENCE, warnings.catch_warnings(), parsing(path, "DICOM"):
        warnings.filterwarnings("ignore", module="pydicom|highdicom")
        levels = [logger.level for logger in loggers]
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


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

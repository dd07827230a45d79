"""Turning whatever goes wrong with one case into a message that its owner can act on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from medtta.data.cohorts.case import Case
from medtta.data.io.files import ImageSource
from medtta.errors import InputError

logger = logging.getLogger(__name__)

_LESS_MEMORY = (
    "Lower the method's batch size, as in {name: tsd, batch_size: 2}, or set `model.patch` so "
    "that the network sees one window at a time"
)


def _explain(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"The GPU ran out of memory. {_LESS_MEMORY}, or set `device: cpu`."
    # Torch reports a failed allocation on the CPU as a plain RuntimeError.
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"The computer ran out of memory. {_LESS_MEMORY}, or use fewer --workers."
    logger.debug("Unexpected failure", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}"


@contextmanager
def blamed_on(case: Case) -> Iterator[None]:
    """Name the scan in errors from code that sees only tensors."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{case.images[0]}: {_explain(error)}") from error


@contextmanager
def reading(image: ImageSource) -> Iterator[None]:
    """Leaves out the text of an unforeseen error, which could quote a patient's header."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{image}: does not fit in memory. Crop it, or free some.") from error
    except Exception as error:
        raise InputError(
            f"{image}: cannot be read ({type(error).__name__}). Check that a viewer opens it, "
            "and export it again."
        ) from error


@contextmanager
def memory_explained() -> Iterator[None]:
    """For work that belongs to no one case, such as loading or calibrating the model."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise InputError(_explain(error)) from error

"""Test-time adaptation for medical image segmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medtta.errors import InputError

if TYPE_CHECKING:
    from medtta.adaptation import adapt
    from medtta.data.preprocess import Preprocess
    from medtta.report.results import load_results
    from medtta.runs.study import run
    from medtta.segmentation import segment

__version__ = "0.2.0.dev0"
__all__ = ["InputError", "Preprocess", "adapt", "load_results", "run", "segment"]

# Imported on first use, so that the command line and scoring never wait for torch.
_HOMES = {
    "Preprocess": "medtta.data.preprocess",
    "adapt": "medtta.adaptation",
    "load_results": "medtta.report.results",
    "run": "medtta.runs.study",
    "segment": "medtta.segmentation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'medtta' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

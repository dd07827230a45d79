"""Test-time adaptation for medical image segmentation."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from medtta.errors import InputError
from medtta.moved import MovedModules, submodules_of
from medtta.version import __version__ as __version__

if TYPE_CHECKING:
    from medtta.adapter.registry import adapt
    from medtta.checks.contract import check_adapter
    from medtta.commissioning.command import commission
    from medtta.data.preprocessing.preprocess import Preprocess
    from medtta.report.paper.comparison import compare
    from medtta.report.results import load_results
    from medtta.runs.study import run
    from medtta.segmentation import segment

__all__ = [
    "InputError",
    "Preprocess",
    "adapt",
    "check_adapter",
    "commission",
    "compare",
    "load_results",
    "run",
    "segment",
]

# Imported on first use, so that the command line and scoring never wait for torch.
_HOMES = {
    "Preprocess": "medtta.data.preprocessing.preprocess",
    "adapt": "medtta.adapter.registry",
    "check_adapter": "medtta.checks.contract",
    "commission": "medtta.commissioning.command",
    "compare": "medtta.report.paper.comparison",
    "load_results": "medtta.report.results",
    "run": "medtta.runs.study",
    "segment": "medtta.segmentation",
}

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return submodules_of(__name__)(name)
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

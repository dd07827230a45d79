"""Import paths of earlier releases, and attributes that are imported on first use."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# From an old package to a new one: the modules that moved, as `name` or as `old:new`.
_MOVES = {
    ("data", "config"): "site_spec:sites",
    ("data", "data.cohorts"): "bids case cord folders manifest pairing sites",
    ("data", "data.io"): "grid:volume labels mask reading volume writing",
    ("data", "data.preprocessing"): "prepared preprocess",
    ("dense", "dense"): "case:tensor_case",
    ("evaluation", "config"): "settings:evaluation",
    ("methods", "adapter"): "base calibration frozen:base gradient registry settings",
    ("methods", "safety"): "outcome:guard",
    ("models", "config"): "spec:model",
    ("runs", "config"): "config:study loading",
}
_HOMES = {
    f"medtta.{old}.{name.partition(':')[0]}": f"medtta.{new}.{name.rpartition(':')[2]}"
    for (old, new), names in _MOVES.items()
    for name in names.split()
}
_RENAMED = {"medtta.dense.case": {"Case": "TensorCase"}}


class MovedModules:
    """An import hook that gives the very same module under its old name."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, old: ModuleType) -> None:
        home = sys.modules[old.__name__] = import_module(_HOMES[old.__name__])
        for then, now in _RENAMED.get(old.__name__, {}).items():
            setattr(home, then, getattr(home, now))


def submodules_of(package: str) -> Callable[[str], ModuleType]:
    """A package's `__getattr__`, so that `import medtta` is enough to reach what it documents."""

    def submodule(name: str) -> ModuleType:
        if not name.isidentifier() or find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return submodule

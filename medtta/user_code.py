"""Importing the code that a config names, as `file.py:name` or `package.module:name`."""

import hashlib
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any


def file_of(reference: str | None) -> Path | None:
    file = (reference or "").rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def resolve(reference: str) -> Any:
    """What the reference names. A file is run again whenever its content has changed."""
    if file := file_of(reference):
        return getattr(_imported(file.resolve()), reference.rpartition(":")[2])
    return pkgutil.resolve_name(reference)


@contextmanager
def importing_beside(file: Path | None) -> Iterator[None]:
    """Let a user's code import this file's neighbours, as it could when it ran as a script."""
    folders = [str(file.absolute().parent)] if file else []
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def _imported(file: Path) -> ModuleType:
    """Inside a private package, so that relative imports work and names never clash."""
    code = file.read_bytes()
    package = f"_medtta_user_{hashlib.sha256(bytes(file.parent) + code).hexdigest()[:12]}"
    name = f"{package}.{file.stem}"
    if name not in sys.modules:
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(file.parent)]
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = str(file), package
        try:
            with importing_beside(file):
                exec(compile(code, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

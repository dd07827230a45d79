"""Copying the user's code, so that it runs wherever the commissioned folder goes."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from medtta.errors import InputError
from medtta.user_code import file_of, module_path, sources

ENTRY = "medtta_entry.py"


def copy_code(reference: str, folder: Path, role: str) -> str:
    """Copy what a reference names and imports, and return the reference to that copy.

    Installed packages stay where they are.
    """
    file, needed = file_of(reference), sources(reference, as_script=False)
    target = folder / "code" / role
    if file:
        copy_modules(needed, target, file.resolve().parent)
        return f"code/{role}/{file.resolve().name}:{reference.rpartition(':')[2]}"
    module, _, name = reference.rpartition(":" if ":" in reference else ".")
    refuse_main(module, reference)
    if not needed:
        return reference
    # A file beside the copied package lets the package import itself by its own name.
    copy_modules(needed, target)
    outer, *inner = name.split(".")
    lines = [f"from {module} import {outer}", *(f"{inner[-1]} = {name}" for _ in inner[:1])]
    (target / ENTRY).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return f"code/{role}/{ENTRY}:{name.rpartition('.')[2]}"


def copy_modules(files: Iterable[Path], target: Path, beside: Path | None = None) -> None:
    """Those under `beside` keep their place there, and the others the names they are known by."""
    for file in files:
        near = beside and file.is_relative_to(beside)
        copy_file(
            file, target / (file.relative_to(beside) if beside and near else module_path(file))
        )


def copy_file(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)


def refuse_main(module: str, name: str) -> None:
    if module == "__main__":
        raise InputError(
            f"{name} is defined in the running script or notebook, so it cannot be stored in a "
            "folder. Move it to a file of its own, and name it as file.py:name."
        )

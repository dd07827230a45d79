"""Digests of functions and classes that no file stands for: a lambda, or a notebook's class."""

import copyreg
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from pydantic import BaseModel

from medtta.user_code import is_own_module


def digest_live(value: object, seen: dict[int, tuple[object, str]] | None = None) -> str:
    """Follows the user's code, with its defaults and the variables that it reads.

    Installed code counts by name. Line numbers, comments and addresses do not count.
    """
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = value, "itself"  # held, so that no later object gets this id
        parts = [digest_live(part, seen) for part in _parts(value)]
        if isinstance(value, set | frozenset):
            parts.sort()
        seen[id(value)] = value, digest_live(repr([type(value).__name__, parts]).encode())
    return seen[id(value)][1]


def _parts(value: Any) -> list[object]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), value.detach().cpu().to(torch.complex128).numpy()]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    # What would be pickled: the content of an array, a partial, a bound method or an instance.
    with suppress(Exception):
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return [type(value), getattr(value, "__dict__", None)]


def _function_parts(function: FunctionType) -> list[object]:
    enclosed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            enclosed.append(cell.cell_contents)
    if not is_own_module(function.__globals__.get("__name__", "")):
        return [function.__module__, function.__qualname__, enclosed]
    names = sorted(_names_in(function.__code__))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in (*used, *enclosed):
        if isinstance(module, ModuleType) and is_own_module(module.__name__):
            used += [vars(module)[name] for name in names if name in vars(module)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, used]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _class_parts(kind: type) -> list[object]:
    if not is_own_module(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    members = {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith("__") or isinstance(member, FunctionType)
    }
    if issubclass(kind, BaseModel):
        members |= {name: field.default for name, field in kind.model_fields.items()}
    return [kind.__bases__, members]

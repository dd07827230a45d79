"""A bundle config's values, worked out without running any of its code."""

import ast
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from medtta.errors import InputError

MOST_VALUES = 10_000

_REFERENCE = re.compile(r"@\w+(?:(?:::|#)\w+)*")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": len,
    "list": list,
    "tuple": list,
    "int": int,
    "float": float,
}


class NeedsCode(Exception):
    """Reading this part of the config would run Python, a macro or the bundle's code."""


def plain(value: Any, config: dict[str, Any], file: Path | None) -> Any:
    """The value with its `@` references followed, and its `$` arithmetic and choices made."""
    try:
        return _Reader(config).value(value)
    except (OverflowError, RecursionError):
        raise InputError(
            f"{file}: its references loop, or expand to over {MOST_VALUES:,} values. "
            "Repair the bundle's config."
        ) from None
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):
        raise NeedsCode from None  # Relative references, too, are left to MONAI's parser.


class _Reader:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._left = MOST_VALUES

    def value(self, written: Any) -> Any:
        self._spend(1)
        match written:
            case dict():
                return {key: self.value(item) for key, item in written.items()}
            case list():
                return [self.value(item) for item in written]
            case str() if written.startswith("%"):
                raise NeedsCode
            case str() if written.startswith("@"):
                return self.value(referenced(written, self._config))
            case str() if written.startswith("$"):
                source = _REFERENCE.sub(lambda found: f"_at({found[0]!r})", written[1:].strip())
                return self._result(ast.parse(source, mode="eval").body)
        return written

    def _result(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return [self._result(item) for item in items]
            case ast.IfExp(test, body, otherwise):
                return self._result(body if self._result(test) else otherwise)
            case ast.Subscript(whole, index):
                return self._result(whole)[self._result(index)]
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._result(operand))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                first, second = self._result(left), self._result(right)
                for repeated, times in ((first, second), (second, first)):
                    if isinstance(sign, ast.Mult) and isinstance(repeated, list | str | bytes):
                        self._spend(len(repeated) * abs(times))
                return _OPERATORS[type(sign)](first, second)
            case ast.Call(ast.Name("_at"), [ast.Constant(reference)]):
                return self.value(reference)
            case ast.Call(ast.Name(name), [argument], []):
                return _FUNCTIONS[name](self._result(argument))
        raise NeedsCode

    def _spend(self, values: int) -> None:
        self._left -= values
        if self._left < 0:
            raise OverflowError


def referenced(reference: str, config: dict[str, Any]) -> Any:
    """What `@name::part` points to, as it is written."""
    value: Any = config
    for part in re.split("::|#", reference[1:]):
        value = value[int(part) if isinstance(value, list) else part]
    return value


def linked(value: Any, config: dict[str, Any]) -> Any:
    """Follows `@a` and `$@a + @b` only, so that a list's other expressions can stay unread."""
    names = [part.strip() for part in str(value).removeprefix("$").split("+")]
    if not (isinstance(value, str) and all(map(_REFERENCE.fullmatch, names))):
        return value
    try:
        first, *others = (linked(referenced(name, config), config) for name in names)
        return sum(others, first)
    except (LookupError, RecursionError, TypeError, ValueError):
        return value

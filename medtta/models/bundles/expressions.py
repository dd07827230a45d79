"""A bundle config's references, expressions and lambdas, worked out without running its code."""

import ast
import operator
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from medtta.errors import InputError

MOST_VALUES = 10_000

_REFERENCE = re.compile(r"@\w+(?:(?:::|#)\w+)*")
_ENCODED = re.compile(r"_at_([0-9a-f]+)")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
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
    "str": str,
    "os.path.join": os.path.join,
}
_OF_TORCH = {"where", "sigmoid", "softmax", "argmax", "clamp", "logical_and", "logical_or"}
_METHODS = {"float", "long", "int", "byte", "bool", "sigmoid", "softmax", "argmax", "clamp"}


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


def function_of(written: Any, config: dict[str, Any]) -> Callable[[Any], Any]:
    """Raises NeedsCode for anything else."""
    with suppress(SyntaxError, ValueError):
        match parsed(written) if isinstance(written, str) and written.startswith("$") else None:
            case ast.Lambda(ast.arguments([], [ast.arg(name)], None, [], [], None, []), body):

                def function(image: Any) -> Any:
                    return _Evaluator(config, name, image).result(body)

                # Other errors may come of this trial's shape, and show when it is run in earnest.
                with suppress(ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
                    function(torch.zeros(256, 2, 2, 2))
                return function
    raise NeedsCode


def linked(value: Any, config: dict[str, Any]) -> Any:
    """Follows `@a` and `$@a + @b` only, so that a list's other expressions can stay unread."""
    bare = re.sub(r"^\$(?:monai\.transforms\.)?Compose\((.*)\)$", r"\1", str(value))
    names = [part.strip() for part in bare.removeprefix("$").split("+")]
    if not (isinstance(value, str) and all(map(_REFERENCE.fullmatch, names))):
        return value
    try:
        first, *others = (linked(_referenced(name, config), config) for name in names)
        return sum(others, first)
    except (LookupError, RecursionError, TypeError, ValueError):
        return value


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
                return self.value(_referenced(written, self._config))
            case str() if written.startswith("$"):
                return self.result(parsed(written))
        return written

    def result(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return _decoded(value) if isinstance(value, str) else value
            case ast.List(items) | ast.Tuple(items):
                return [self.result(item) for item in items]
            case ast.IfExp(test, body, otherwise):
                return self.result(body if self.result(test) else otherwise)
            case ast.Subscript(whole, index):
                return self.result(whole)[self.result(index)]
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self.result(operand))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                first, second = self.result(left), self.result(right)
                for repeated, times in ((first, second), (second, first)):
                    if isinstance(sign, ast.Mult) and isinstance(repeated, list | str | bytes):
                        self._spend(len(repeated) * abs(times))
                return _OPERATORS[type(sign)](first, second)
            case ast.Name(name) if _ENCODED.fullmatch(name):
                return self.value(_decoded(name))
            case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
                return _FUNCTIONS[ast.unparse(function)](*map(self.result, arguments))
            case ast.Slice(start, stop, step):
                return slice(*(end and self.result(end) for end in (start, stop, step)))
            case ast.JoinedStr(parts):
                return "".join(str(self.result(part)) for part in parts)
            case ast.FormattedValue(part, -1, None):
                return self.result(part)
            case ast.Attribute(owner, name) if ast.unparse(owner).endswith("CommonKeys"):
                return name.lower()
        raise NeedsCode

    def _spend(self, values: int) -> None:
        self._left -= values
        if self._left < 0:
            raise OverflowError


class _Evaluator(_Reader):
    def __init__(self, config: dict[str, Any], name: str, image: Any) -> None:
        super().__init__(config)
        self._name, self._image = name, image

    def result(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name == self._name:
                return self._image
            case ast.Subscript(whole, ast.Tuple(indices)):
                return self.result(whole)[tuple(map(self.result, indices))]
            case ast.Call(ast.Attribute(ast.Name("torch"), name)) if name in _OF_TORCH:
                return self._called(getattr(torch, name), node)
            case ast.Call(ast.Attribute(owner, name)) if name in _METHODS:
                return self._called(getattr(torch.as_tensor(self.result(owner)), name), node)
        return super().result(node)

    def _called(self, function: Callable[..., Any], call: ast.Call) -> Any:
        options = {str(keyword.arg): self.result(keyword.value) for keyword in call.keywords}
        return function(*map(self.result, call.args), **options)


def parsed(expression: str) -> ast.expr:
    """A `$` expression, with each reference spelt as a name, which an f-string can hold too."""
    source = _REFERENCE.sub(lambda found: f"_at_{found[0].encode().hex()}", expression[1:].strip())
    return ast.parse(source, mode="eval").body


def unparsed(node: ast.expr) -> str:
    return "$" + _decoded(ast.unparse(node))


def _decoded(source: str) -> str:
    return _ENCODED.sub(lambda found: bytes.fromhex(found[1]).decode(), source)


def _referenced(reference: str, config: dict[str, Any]) -> Any:
    """What `@name::part` points to, as it is written."""
    value: Any = config
    for part in re.split("::|#", reference[1:]):
        value = value[int(part) if isinstance(value, list) else part]
    return value

"""A config's `$lambda x: ...` that only indexes, compares and chooses, without running its code."""

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from medtta.models.bundles.values import NeedsCode, Reader, parsed

_OF_TORCH = {"where", "sigmoid", "softmax", "argmax", "clamp", "logical_and", "logical_or"}
_METHODS = {"float", "long", "int", "byte", "bool", "sigmoid", "softmax", "argmax", "clamp"}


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


class _Evaluator(Reader):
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

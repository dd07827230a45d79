"""The precision in which networks compute: float32 in full, unless bfloat16 is asked for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._contextlib import context_decorator

F = TypeVar("F", bound=Callable[..., Any])

# torch's switches belong to the process, so the last thread to finish puts them back.
_lock = threading.Lock()
_undo = ExitStack()
_depth = 0


@contextmanager
def full_float32() -> Iterator[None]:
    """Keep torch from rounding float32 to TF32 or bfloat16, as it does by default on CUDA."""
    global _depth
    with _lock:
        if not _depth:
            _turn_off_rounding()
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
            if not _depth:
                _undo.close()


def in_full_float32(function: F) -> F:
    """As a decorator. Between a generator's items, its caller's own settings hold."""
    decorated: F = context_decorator(full_float32, function)
    return decorated


def _turn_off_rounding() -> None:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        _undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        _undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        return
    operations = [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
    if torch.cuda.is_available():
        operations += [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    if all(operation.fp32_precision in ("none", "ieee") for operation in operations):
        return
    # A switch that was never set shows its parent's value, and would not follow it again once
    # set. From the top down, only those that were set still differ when their turn comes.
    for switch in (backends, backends.cudnn, *operations):
        if switch.fp32_precision != "ieee":
            _undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"

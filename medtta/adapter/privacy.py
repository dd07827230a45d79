"""Keeping patients' scans out of saved states, which get copied and shared."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from medtta.adapter.state import State, restore


def empty_declared(owner: Any, initial: State) -> None:
    """Put each attribute that the method lists in `holds_scans` back as it was at the start."""
    for name in owner.holds_scans:
        if f".{name}" in initial.entries:
            setattr(owner, name, restore(initial, f".{name}"))
        else:
            vars(owner).pop(name, None)


def pictures_in(state: State, initial: State) -> Iterator[str]:
    """Where a user's method keeps something in the shape of a slice, be it flattened or logits.

    The built-in methods declare theirs, and their tables could have that shape by chance.
    """
    owner = state.objects[""]
    if type(owner).__module__.startswith("medtta."):
        return
    patch = owner.conditions.patch
    sizes = owner.scan_sizes | ({tuple(patch[-2:])} if patch else set())
    sizes |= {(math.prod(size),) for size in sizes}
    optimisers = tuple(
        f"{place}."
        for place, value in state.objects.items()
        if isinstance(value, torch.optim.Optimizer)
    )
    for place, tensor in state.tensors.items():
        trained = getattr(state.objects[place], "requires_grad", False) and place in initial.tensors
        if tensor is initial.tensors.get(place) or trained or place.startswith(optimisers):
            continue
        if not place.startswith(".network.") and sizes & {tensor.shape[-2:], tensor.shape[-1:]}:
            yield place

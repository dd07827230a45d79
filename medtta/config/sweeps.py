"""A method's `grid`, which stands for one method for each combination of its values."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from medtta.config.validation import as_list
from medtta.names import file_safe

MOST_POINTS = 256


def grid_of(entry: Any) -> dict[str, Sequence[Any]]:
    """Empty for an ordinary method. A `grid` that is no mapping is a setting of the method."""
    grid = entry.get("grid") if isinstance(entry, Mapping) else None
    return {key: as_list(grid[key]) for key in grid} if isinstance(grid, Mapping) else {}


def points_of(entry: Mapping[str, Any], label: str) -> dict[str, dict[str, Any]]:
    """Each combination's label and its entry of `methods`."""
    grid = grid_of(entry)
    if not grid:
        return {label: dict(entry)}
    for key, values in grid.items():
        if key in ("name", "label") or entry.get(key) is not None:
            raise ValueError(f"{label}: `{key}` is given outside its `grid` too. Keep one of them.")
        if not values or len(set(map(as_text, values))) < len(values):
            raise ValueError(f"{label}: list each value of `{key}` once in its `grid`.")
    if (count := prod(map(len, grid.values()))) > MOST_POINTS:
        raise ValueError(f"{label}: its `grid` has {count:,} points; the limit is {MOST_POINTS}.")
    fixed = {key: value for key, value in entry.items() if key != "grid"}
    points = {}
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        own = "_".join([label, *(f"{key}={as_text(value)}" for key, value in point.items())])
        points[own] = fixed | point | {"label": own}
    return points


def as_text(value: Any) -> str:
    """Without commas, which separate the labels of `--methods`."""
    if isinstance(value, list | tuple):
        return "+".join(map(as_text, value))
    return file_safe(str(value).lower() if isinstance(value, bool) else str(value))

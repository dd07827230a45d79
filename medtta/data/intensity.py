"""Intensity steps. Each changes a float32 (channels, slices, rows, columns) array in place."""

import pkgutil
import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from medtta.data.paths import anchored
from medtta.errors import InputError

Name = Literal["zscore", "zscore_nonzero", "minmax", "none"]
Function = Callable[[np.ndarray], Any]


def as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class Window(BaseModel):
    """By name, since [40, 400] could as well be a range."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    level: float
    width: float = Field(gt=0)


class Step(BaseModel):
    """One change of intensities, of each channel over the whole scan."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Name | None = None
    percentiles: tuple[float, float] | None = None
    range: tuple[float, float] | None = None
    window: Window | None = None
    clip: tuple[float, float] | None = None
    mean: Annotated[tuple[float, ...], BeforeValidator(as_list)] | None = None
    std: Annotated[tuple[float, ...], BeforeValidator(as_list)] | None = None
    function: str | Function | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: object) -> object:
        if callable(value):
            return {"function": value}
        if isinstance(value, dict | Step):
            return value
        if value not in get_args(Name):
            raise ValueError(
                f"{value!r} is not one of {', '.join(get_args(Name))}, nor a mapping with "
                "percentiles, range, window, clip, mean and std, or function"
            )
        return {"name": value}

    @field_validator("function")
    @classmethod
    def _anchor_file(cls, function: str | Function | None, info: ValidationInfo) -> object:
        if not isinstance(function, str):
            return function
        file, _, name = function.rpartition(":")
        return f"{anchored(Path(file), info)}:{name}" if file.endswith(".py") else function

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = {key for key, value in self if value is not None}
        if given != {"mean", "std"} and (len(given) != 1 or given & {"mean", "std"}):
            raise ValueError("a step is one key, or mean with std; write several steps as a list")
        for bounds in (self.percentiles, self.range, self.clip):
            if bounds and bounds[0] >= bounds[1]:
                raise ValueError(f"{list(bounds)} must be [lower, higher]")
        if self.percentiles and not (self.percentiles[0] >= 0 and self.percentiles[1] <= 100):
            raise ValueError("percentiles lie between 0 and 100")
        if self.std and min(self.std) <= 0:
            raise ValueError("std must be above 0")
        return self

    @model_serializer
    def _as_written(self) -> object:
        if callable(self.function):
            name = getattr(self.function, "__qualname__", repr(self.function))
            return {"function": f"{self.function.__module__}:{name}"}
        return self.name or {key: value for key, value in self if value is not None}

    def apply(self, channels: np.ndarray) -> None:
        if self.function:
            _call(self.function, channels)
        elif self.mean and self.std:
            channels -= _per_channel(self.mean, channels)
            channels /= _per_channel(self.std, channels)
        elif self.clip:
            np.clip(channels, *self.clip, out=channels)
        elif self.name in ("zscore", "zscore_nonzero"):
            for channel in channels:
                _standardise(channel, channel != 0 if self.name == "zscore_nonzero" else np.True_)
        elif self.name != "none":
            for channel in channels:
                _to_unit_range(channel, *self._bounds(channel))

    def _bounds(self, channel: np.ndarray) -> tuple[float, float]:
        if self.window:
            half = self.window.width / 2
            return self.window.level - half, self.window.level + half
        if self.percentiles:
            low, high = np.percentile(channel, self.percentiles)
            return float(low), float(high)
        return self.range or (float(channel.min()), float(channel.max()))


def _standardise(channel: np.ndarray, where: np.ndarray | np.bool_) -> None:
    count = np.count_nonzero(where) if where.ndim else channel.size
    if not count:
        return
    mean = float(channel.sum(dtype=np.float64)) / count
    np.subtract(channel, mean, out=channel, where=where)
    # Slice by slice: numpy's std would copy a large scan at double precision.
    squares = sum(np.square(plane, dtype=np.float64).sum() for plane in channel)
    channel /= float(np.sqrt(squares / count)) or 1.0


def _to_unit_range(channel: np.ndarray, low: float, high: float) -> None:
    np.clip(channel, low, high, out=channel)
    channel -= low
    channel /= (high - low) or 1.0


def _per_channel(values: tuple[float, ...], channels: np.ndarray) -> np.ndarray:
    if len(values) not in (1, len(channels)):
        raise InputError(
            f"the scan has {len(channels)} channel(s), but preprocess.intensity gives "
            f"{len(values)} values. Give one value, or one for each channel."
        )
    return np.array(values, np.float32).reshape(-1, 1, 1, 1)


def _call(function: str | Function, channels: np.ndarray) -> None:
    try:
        result = np.asarray((function if callable(function) else _imported(function))(channels))
    except Exception as error:
        raise InputError(
            f"the intensity function {function} failed with {error!r}. It is named as "
            "file.py:name or module:name, and gets a (channels, slices, rows, columns) array."
        ) from error
    if result.shape != channels.shape:
        raise InputError(
            f"the intensity function {function} returned shape {result.shape} for "
            f"{channels.shape}. Return an array of the shape that it was given."
        )
    channels[...] = result


@cache
def _imported(reference: str) -> Function:
    file, _, name = reference.rpartition(":")
    return runpy.run_path(file)[name] if file.endswith(".py") else pkgutil.resolve_name(reference)

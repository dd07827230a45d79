"""Intensity steps. Each changes a float32 (channels, slices, rows, columns) array in place."""

import numpy as np

from medtta.config.model import Function, Step
from medtta.errors import InputError
from medtta.user_code import resolve

# Values that are, on average, this many times a window's furthest end are in other units.
_FAR_BEYOND = 20
_SAMPLE = 100_003


def apply(step: Step, channels: np.ndarray) -> None:
    if step.range or step.window or step.clip:
        _check_units(channels, *step.clip or _bounds(step, channels))
    if step.function:
        _call(step.function, channels)
    elif step.mean and step.std:
        channels -= _per_channel(step.mean, channels)
        channels /= _per_channel(step.std, channels)
    elif step.clip:
        np.clip(channels, *step.clip, out=channels)
    elif step.name in ("zscore", "zscore_nonzero"):
        for channel in channels:
            _standardise(channel, channel != 0 if step.name == "zscore_nonzero" else np.True_)
    elif step.name != "none":
        for channel in channels:
            _to_unit_range(channel, *_bounds(step, channel))


def _bounds(step: Step, channel: np.ndarray) -> tuple[float, float]:
    if step.window:
        half = step.window.width / 2
        return step.window.level - half, step.window.level + half
    if step.percentiles:
        low, high = np.percentile(channel, step.percentiles)
        return float(low), float(high)
    return step.range or (float(channel.min()), float(channel.max()))


def _check_units(channels: np.ndarray, low: float, high: float) -> None:
    """Most formats state no units, and PET in Bq/ml would be clipped to an outline of the body."""
    for channel in channels:
        sample = channel.flat[:: channel.size // _SAMPLE | 1]
        above = sample[sample > low]
        if high > 0 and above.size and above.mean() > _FAR_BEYOND * max(-low, high):
            raise InputError(
                f"preprocess.intensity clips to [{low:g}, {high:g}], but the values above {low:g} "
                f"average {above.mean():.4g}, so they are in other units. Convert the scan to the "
                "training scans' units, or give the range in its own."
            )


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
        result = np.asarray((function if callable(function) else resolve(function))(channels))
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

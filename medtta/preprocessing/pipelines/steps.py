"""Running a Compose one transform at a time, keeping track of where each takes the voxels."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np
from monai import transforms as monai
from monai.data import MetaTensor

from medtta.data.io.files import MOST_VALUES
from medtta.data.io.volume import Volume
from medtta.errors import InputError
from medtta.preprocessing.pipelines.keys import (
    NO_KEY,
    channels_by_key,
    input_key,
    without_labels,
)
from medtta.preprocessing.pipelines.loading import StandIn, among
from medtta.preprocessing.pipelines.moves import Rearrangement, in_three_axes, name_of
from medtta.preprocessing.pipelines.tracing import Images, Trail, applied, traced
from medtta.user_code import resolve

_CHOOSERS = (monai.OneOf, monai.RandomOrder, monai.SomeOf)


class Result(NamedTuple):
    """The network's input as the pipeline leaves it."""

    image: Any
    trail: Trail
    reader: StandIn


def steps_of(pipeline: Any) -> Iterator[Any]:
    if isinstance(pipeline, _CHOOSERS) or (
        isinstance(pipeline, monai.RandomizableTrait) and not isinstance(pipeline, monai.Compose)
    ):
        raise InputError(
            f"The pipeline's {name_of(pipeline)} is random, so a scan would get another mask each "
            "time. Give the transforms that you use for validation."
        )
    if isinstance(pipeline, monai.Compose):
        for step in pipeline.transforms:
            yield from steps_of(step)
    else:
        yield pipeline


def named_by(reference: str) -> Any:
    """The transforms that `file.py:name` holds, lists, or returns when it is called."""
    try:
        found = resolve(reference)
        found = found() if isfunction(found) else found
    except Exception as error:  # the user's own code
        raise InputError(
            f"`preprocess.monai`: {reference} cannot be loaded ({type(error).__name__}: {error}). "
            "Name a Compose, as in pipeline.py:transforms."
        ) from error
    if not isinstance(found, monai.Transform | list | tuple):
        raise InputError(f"`preprocess.monai`: {reference} is {found!r:.60}. Name a Compose.")
    return found if isinstance(found, monai.Transform) else monai.Compose(found)


def run(compose: Any, volume: Volume, key: str | None = None) -> Result:
    """`key` is the one that the network takes, where that is known."""
    result = _run(compose, volume, key, channels_last=False)
    # Channels that come out misplaced were loaded last in training, as those of one file are.
    if result.trail.channel_axis not in (None, 0):
        with suppress(InputError):
            other = _run(compose, volume, key, channels_last=True)
            return other if other.trail.channel_axis == 0 else result
    return result


def _run(compose: Any, volume: Volume, key: str | None, channels_last: bool) -> Result:
    # A transform changes its own attributes while it inverts, and scans are read on two threads.
    steps = deepcopy(list(steps_of(compose)))
    shares = channels_by_key(steps, len(volume.array))
    readers = {key: StandIn(steps, key, volume, shares[key], channels_last) for key in shares}
    loaders = among(steps, "LoadImage")
    start = {} if loaders else {key: one.without_loader(steps) for key, one in readers.items()}
    data, trails = deepcopy(start), {key: _first_trail(readers[key], volume) for key in start}
    for number, step in enumerate(steps):
        if isinstance(step, monai.LazyTrait):
            step.lazy = False
        if step in loaders:
            data = _loaded(step, readers, volume, data)
            new = data.keys() & readers.keys() - trails.keys()
            trails |= {key: _first_trail(readers[key], volume) for key in readers if key in new}
            continue
        if isinstance(step, monai.MapTransform):
            without_labels(step, data)
        for name in trails.keys() & getattr(step, "keys", [NO_KEY]):
            _check_size(step, data[name])
        data, trails = traced(step, number, data, trails)
    if key not in trails:
        changes = {name: trail.changes for name, trail in trails.items()}
        channels = {
            name: len(in_three_axes(data[name], trails[name].channel_axis)) for name in trails
        }
        key = input_key(steps, readers, changes, channels)
    if fault := trails[key].fault:
        raise fault
    if getattr(compose, "lazy", False) is not False:
        data = _lazily(compose, start, readers, volume, data[key].shape, key)
    return Result(data[key], trails[key], next(iter(readers.values())))


def _first_trail(reader: StandIn, volume: Volume) -> Trail:
    return Trail(reader.channel_axis, (Rearrangement.turning(reader.axes, volume.grid.shape),))


def _loaded(step: Any, readers: dict[str, StandIn], volume: Volume, data: Images) -> Images:
    if NO_KEY in readers:
        image = step(volume.path, readers[NO_KEY])
        return {NO_KEY: image if step.image_only else image[0]}
    step.allow_missing_keys = True
    for key in (key for key in step.keys if key in readers):
        data = data | step({key: volume.path}, readers[key])
    return data


def _lazily(
    compose: Any, start: Images, readers: dict[str, StandIn], volume: Volume, shape: Any, key: str
) -> Images:
    """A lazy Compose resamples once for several transforms, onto the same grid but more sharply."""
    steps = deepcopy(list(steps_of(compose)))
    loaders, data = among(steps, "LoadImage"), start
    for loader in loaders:
        data = _loaded(loader, readers, volume, data)
    rest = [step for step in steps if step not in loaders]
    for step in rest:
        if isinstance(step, monai.MapTransform):
            step.allow_missing_keys = True
    data = applied(monai.Compose(rest, lazy=compose.lazy, overrides=compose.overrides), data)
    if data[key].shape != shape:
        raise InputError("the pipeline gives another size when it is lazy. Remove `lazy`.")
    return data


def _check_size(step: Any, image: Any) -> None:
    spacing = getattr(step, "spacing_transform", step)
    if isinstance(spacing, monai.Spacing) and isinstance(image, MetaTensor):
        steps = np.array([float(step) for step in image.pixdim])
        wanted = np.resize(spacing.pixdim, len(steps))
        if image.numel() * np.prod(steps / np.where(wanted > 0, wanted, steps)) > MOST_VALUES:
            raise InputError(
                f"the pipeline's Spacing would give over {MOST_VALUES:,} voxels, the limit. "
                "Check the header's units."
            )

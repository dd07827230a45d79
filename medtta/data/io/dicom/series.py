"""Reading a DICOM series as a volume."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from medtta.data.io.dicom.colours import PALETTE, from_palette
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.dicom.pet import activities
from medtta.data.io.dicom.pixels import as_displayed, decoded
from medtta.data.io.dicom.sorting import sort_series
from medtta.data.io.dicom.stacking import Stack
from medtta.data.io.formats.checks import check_size
from medtta.data.io.sources import Series
from medtta.data.io.volume import Volume
from medtta.errors import InputError


def read_series(series: Series, *, indices: bool = False) -> Volume:
    """Rescaled float32 values, brighter where a viewer shows them brighter.

    With `indices`, a palette image gives its indices instead of colours.
    """
    stack = stack_of(series)
    frames, grid = stack.frames, stack.grid
    places = defaultdict(list)
    for place, frame in enumerate(frames):
        places[frame.path].append(place)
    slices = np.zeros(0, np.float32)
    for path, own in places.items():
        with discreetly(path):
            dataset = read_dataset(path)
            pixels = decoded(path, dataset)
            palette = dataset.PhotometricInterpretation == PALETTE
            if palette and not indices:
                pixels = from_palette(pixels, dataset)
            if not slices.size:
                slices = np.empty((len(frames), *pixels.shape[1:]), np.float32)
            if pixels.shape[-1] != slices.shape[-1]:
                raise InputError(
                    f"{series}: holds both grey and colour images. Keep the files of one kind "
                    "in a folder of their own."
                )
            is_grey = pixels.shape[-1] == 1 and not palette
            for place in own:
                stored = pixels[frames[place].index]
                slices[place] = as_displayed(stored, frames[place]) if is_grey else stored
    path, colour = Path(str(series)), slices.shape[-1] == 3
    with discreetly(path):
        pet = () if colour else activities([frame.dataset for frame in frames])
    array = stack.spread(slices.T, outside=slices.min())
    return Volume(array, grid, path, pictures=not grid.oriented, colour=colour, activities=pet)


def stack_of(series: Series) -> Stack:
    """The series' slices and their grid, or an error that says why they make no volume."""
    found = sort_series(series.files, vouched=series.sorted)
    if found.state != "whole":
        raise InputError(f"{found.culprit or series}: {found.cause}")
    with discreetly(Path(str(series))):
        stack = Stack.of(found.frames)
    check_size(Path(str(series)), stack.grid.shape)
    return stack

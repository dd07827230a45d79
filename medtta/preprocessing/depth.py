"""Matching a picture's bit depth to the fixed values that its preprocessing states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medtta.config.model import Step
from medtta.data.io.volume import Volume
from medtta.errors import InputError

_EIGHT_BITS, _SIXTEEN_BITS = 255, 65535
_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_FAR_DEVIATIONS = 4


def in_stated_depth(volume: Volume, steps: Sequence[Step]) -> Volume:
    """The volume in the depth that the first intensity step expects of a picture, if any."""
    step = next((step for step in steps if step.name != "none"), Step(name="none"))
    low, high = step.range or step.clip or (None, None)
    if low == 0 and high in _WHITES:
        return in_depth(volume, int(high))
    if step.mean and step.std and min(step.std) > 1 and max(step.mean + step.std) < _EIGHT_BITS:
        # A dim picture of more bits has such constants too, but then its values lie near them.
        far = max(_EIGHT_BITS, max(step.mean) + _FAR_DEVIATIONS * max(step.std))
        if _is_picture(volume) and volume.array.mean() > far:
            return in_depth(volume, _EIGHT_BITS)
    return volume


def in_depth(volume: Volume, white: int) -> Volume:
    """A picture with `white` as its highest possible value. Any other scan stays as it is."""
    if not _is_picture(volume):
        return volume
    own = _white_of(volume)
    brightest = float(volume.array.max())
    if own is None and brightest > white:
        raise InputError(
            f"this picture's values reach {brightest:g}, but the preprocessing expects 0 to "
            f"{white}, and the file does not say how many bits are in use. Export it in the "
            "training pictures' depth, or let `preprocess.intensity` start with its own range, "
            "such as {range: [0, 4095]} for 12 bits."
        )
    if own in (None, white):
        return volume
    return replace(volume, array=np.rint(volume.array * np.float32(white / own)))


def _is_picture(volume: Volume) -> bool:
    return volume.pictures or volume.colour


def _white_of(volume: Volume) -> int | None:
    """Cameras and scanners often fill only some of 16 bits, so the number type does not tell."""
    array = volume.array
    low, high = float(array.min()), float(array.max())
    if array.dtype == np.uint8 or (volume.colour and 1 < high <= _EIGHT_BITS):
        return _EIGHT_BITS
    if array.dtype.kind == "f" and low >= 0 and high <= 1:
        return 1
    if low < 0 or not _EIGHT_BITS < high <= _SIXTEEN_BITS:
        return None
    if not (array % 256).any():  # 8 bits, shifted
        return _EIGHT_BITS * 256
    # A few hot pixels do not make a picture of 12 bits one of 16.
    spans_half = np.percentile(array, 99) - low > _SIXTEEN_BITS / 2
    return _SIXTEEN_BITS if spans_half or not (array % 257).any() else None

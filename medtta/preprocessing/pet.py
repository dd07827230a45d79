"""PET that is not in standardised uptake values (SUV)."""

from dataclasses import replace

import numpy as np

from medtta.data.io.volume import Volume
from medtta.errors import InputError


def in_units(
    volume: Volume, pet: str | None, section: str = "preprocess", *, scale_free: bool = False
) -> Volume:
    """As the key `pet` of this config section asks.

    It may be unset if the preprocessing is `scale_free`, and so the same in any units.
    """
    if pet is None and volume.activities and not scale_free:
        raise InputError(
            f"this PET is in {volume.activities[0].units}, and nothing says which units the "
            f"network takes. Under `{section}`, set `pet: suv` if it was trained on standardised "
            "uptake values (SUV) by body weight, as most are, or `pet: stored` if on these units."
        )
    return replace(volume, array=_in_suv(volume), activities=()) if pet == "suv" else volume


def _in_suv(volume: Volume) -> np.ndarray:
    array = volume.array.astype(np.float32) if volume.activities else volume.array
    for channel, units, factor in volume.activities:
        if factor is None:
            raise InputError(
                f"`pet: suv` cannot convert this PET, which is in {units}. It needs Bq/ml that are "
                "corrected for decay, and a header with a plausible weight, dose, half-life and "
                "times of injection and scan. Convert the series to SUV first."
            )
        array[channel] *= factor
    return array

"""PET that is not in standardised uptake values (SUV)."""

import logging
from dataclasses import replace

import numpy as np

from medtta.data.io.volume import Volume
from medtta.errors import InputError

log = logging.getLogger(__name__)


def warn_unless_suv(volume: Volume, remedy: str) -> None:
    for activity in volume.activities:
        log.warning(
            "%s: this PET is in %s, not in the standardised uptake values (SUV) on which most "
            "networks are trained. %s",
            volume.path,
            activity.units,
            remedy,
        )


def in_units(volume: Volume, pet: str | None) -> Volume:
    """As `preprocess.pet` asks."""
    if pet is None:
        remedy = "Under `preprocess`, set `pet: suv` to convert it, or `pet: stored` to keep it."
        warn_unless_suv(volume, remedy)
    return replace(volume, array=_in_suv(volume)) if pet == "suv" else volume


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

"""PET in the units in which an nnU-Net was trained, which its plans' statistics give away."""

from dataclasses import replace

from medtta.data.io.volume import Volume
from medtta.data.preprocessing.pet import in_units
from medtta.errors import InputError

_SCALE_FREE = ("ZScoreNormalization", "RescaleTo01Normalization")
# A tissue's mean uptake is a few standardised uptake values (SUV), or thousands of Bq/ml.
_HIGHEST_MEAN_SUV, _LOWEST_MEAN_BQ = 100, 500


def in_training_units(volume: Volume, schemes: list[str], statistics: dict[str, dict]) -> Volume:
    """Only DICOM states its units. Other files go in as they are, as in nnU-Net."""
    to_convert = []
    for activity in volume.activities:
        if schemes[activity.channel] in _SCALE_FREE:
            continue
        mean = statistics.get(str(activity.channel), {}).get("mean", 0)
        if 0 < mean < _HIGHEST_MEAN_SUV:
            to_convert.append(activity)
        elif mean < _LOWEST_MEAN_BQ or activity.units != "Bq/ml":
            raise InputError(
                f"{volume.path}: this PET is in {activity.units}, and the nnU-Net's plans do not "
                "show that its training scans were, or that they were in standardised uptake "
                "values (SUV). Convert it to NIfTI in the training scans' units."
            )
    return in_units(replace(volume, activities=tuple(to_convert)), "suv") if to_convert else volume

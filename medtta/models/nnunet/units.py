"""PET in the units in which an nnU-Net was trained, which its plans' statistics give away."""

from dataclasses import replace

from medtta.data.io.volume import Activity, Volume
from medtta.errors import InputError
from medtta.preprocessing.pet import in_units

_SCALE_FREE = ("ZScoreNormalization", "RescaleTo01Normalization")
# A tissue's mean uptake is a few standardised uptake values (SUV), or thousands of Bq/ml.
_HIGHEST_MEAN_SUV, _LOWEST_MEAN_BQ = 100, 500


def in_training_units(
    volume: Volume, pet: str | None, schemes: list[str], statistics: dict[str, dict]
) -> Volume:
    """Only DICOM states its units. Other files go in as they are, as in nnU-Net."""
    for activity in volume.activities:
        mean = statistics.get(str(activity.channel), {}).get("mean", 0)
        units = pet or _by_plans(activity, schemes[activity.channel], mean)
        try:
            volume = in_units(replace(volume, activities=(activity,)), units, "model")
        except InputError as error:
            raise InputError(f"{volume.path}: {error}") from error
    return volume


def _by_plans(activity: Activity, scheme: str, mean: float) -> str | None:
    if scheme in _SCALE_FREE or (mean > _LOWEST_MEAN_BQ and activity.units == "Bq/ml"):
        return "stored"
    return "suv" if 0 < mean < _HIGHEST_MEAN_SUV else None

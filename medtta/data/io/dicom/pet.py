"""The units of a PET series, and the way from them to standardised uptake values (SUV)."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from medtta.data.io.volume import Activity

if TYPE_CHECKING:
    from pydicom import Dataset

_UNITS = {
    "BQML": "Bq/ml",
    "CNTS": "counts",
    "CPS": "counts per second",
    "CM2ML": "SUV by body surface area",
    "GML": "SUV by lean or ideal body mass",
}
_PHILIPS_SUV_FACTOR = (0x7053, 0x00, "Philips PET Private Group")
_DAY = 24 * 3600
_SHORT_HALF_LIFE = 3 * 3600  # such a tracer is scanned within a day
# Beyond these, the header holds megabecquerels, grams or centimetres, against the standard.
_LEAST_BECQUERELS, _MOST_KILOGRAMS, _MOST_METRES = 1e5, 1000, 3


def activities(headers: Sequence["Dataset"]) -> tuple[Activity, ...]:
    """One for a PET series that is not in SUV by body weight; none for any other."""
    first = headers[0]
    by_weight = first.get("Units") == "GML" and (first.get("SUVType") or "BW") == "BW"
    if first.get("Modality") != "PT" or by_weight:
        return ()
    try:
        factors = {_suv_factor(header) for header in headers}
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        factors = {None}  # anonymisers remove or blank the weight and the times
    units = _UNITS.get(first.get("Units"), "other or unstated units")
    return (Activity(0, units, factors.pop() if len(factors) == 1 else None),)


def _suv_factor(header: "Dataset") -> float | None:
    if header.Units == "CNTS":
        group, element, creator = _PHILIPS_SUV_FACTOR
        return float(header.private_block(group, creator)[element].value) or None
    if header.Units == "CM2ML":
        weight, height = float(header.PatientWeight), float(header.PatientSize)
        if not (0 < weight < _MOST_KILOGRAMS and 0 < height < _MOST_METRES):
            return None
        area_cm2 = 71.84 * weight**0.425 * (100 * height) ** 0.725  # Du Bois's formula
        return 1000 * weight / area_cm2
    return _per_becquerel(header)


def _per_becquerel(header: "Dataset") -> float | None:
    """Body weight in grams over the dose left at the time to which the values are corrected."""
    tracer = header.RadiopharmaceuticalInformationSequence[0]
    weight, dose = float(header.PatientWeight), float(tracer.RadionuclideTotalDose)
    if header.Units != "BQML" or not 0 < weight < _MOST_KILOGRAMS or dose < _LEAST_BECQUERELS:
        return None
    if header.DecayCorrection == "ADMIN":
        return 1000 * weight / dose
    half_life = float(tracer.RadionuclideHalfLife)
    start = _moment(header.SeriesDate + header.SeriesTime)
    acquired = header.get("AcquisitionTime")
    # A series that was processed later carries the time of the processing.
    reprocessed = acquired and start > _moment(
        (header.get("AcquisitionDate") or header.SeriesDate) + acquired
    )
    if header.DecayCorrection != "START" or reprocessed:
        return None
    injected = tracer.get("RadiopharmaceuticalStartDateTime")
    if half_life > _SHORT_HALF_LIFE:
        elapsed = (start - _moment(injected)).total_seconds()
    else:  # by the time of day, since anonymisers shift some dates and not others
        injected = injected or header.SeriesDate + tracer.RadiopharmaceuticalStartTime
        elapsed = (start - _moment(injected)).total_seconds() % _DAY
    half_lives = elapsed / half_life
    return 1000 * weight / dose * 2**half_lives if 0 <= half_lives < 6 else None


def _moment(text: str) -> datetime:
    from pydicom.valuerep import DT

    if len(text) < len("YYYYMMDDHHMM"):
        raise ValueError("no time of day")
    moment = DT(text)
    return datetime.combine(moment.date(), moment.time())

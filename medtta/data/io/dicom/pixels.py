"""The values of a DICOM series: decoded, rescaled or coloured, and for PET with their units."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtta.data.io.dicom.frames import Frame, Stack
from medtta.data.io.dicom.headers import discreetly, read_dataset
from medtta.data.io.files import Series, parsing
from medtta.data.io.pictures import decode_jpeg, eight_bit_palette, rgb_from_ycbcr
from medtta.data.io.volume import Activity, Volume
from medtta.errors import InputError

if TYPE_CHECKING:
    from pydicom import Dataset


_PALETTE = "PALETTE COLOR"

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


def read_series(series: Series, stack: Stack, *, indices: bool = False) -> Volume:
    """Rescaled float32 values, brighter where a viewer shows them brighter.

    With `indices`, a palette image gives its indices instead of colours.
    """
    frames, grid = stack.frames, stack.grid
    places = defaultdict(list)
    for place, frame in enumerate(frames):
        places[frame.path].append(place)
    slices = np.zeros(0, np.float32)
    for path, own in places.items():
        with discreetly(path):
            dataset = read_dataset(path)
            pixels = decoded(path, dataset)
            palette = dataset.PhotometricInterpretation == _PALETTE
            if palette and not indices:
                pixels = _from_palette(pixels, dataset)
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
        pet = () if colour else _activities([frame.dataset for frame in frames])
    array = stack.spread(slices.T, outside=slices.min())
    return Volume(array, grid, path, pictures=not grid.oriented, colour=colour, activities=pet)


def decoded(path: Path, dataset: "Dataset") -> np.ndarray:
    """Stored values, palette indices or RGB, as (frames, rows, columns, channels)."""
    from pydicom.uid import JPEGBaseline8Bit, JPEGExtended12Bit

    syntax = dataset.file_meta.TransferSyntaxUID
    count = int(dataset.get("NumberOfFrames") or 1)
    with parsing(path, f"DICOM in {syntax.name}" if syntax.is_transfer_syntax else "DICOM"):
        if syntax in (JPEGBaseline8Bit, JPEGExtended12Bit) and dataset.BitsStored > 8:
            pixels = _deep_jpeg_frames(path, dataset, count)
        else:
            pixels = _pydicom_frames(path, dataset)
        return pixels.reshape(count, dataset.Rows, dataset.Columns, -1)


def _pydicom_frames(path: Path, dataset: "Dataset") -> np.ndarray:
    from pydicom.pixels import get_decoder

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        decoder = None
    if decoder is None or not decoder.is_available:
        raise InputError(
            f"{path}: no decoder is installed for its compression, {syntax.name}. "
            'Export the series uncompressed; pip install "medtta[dicom]" adds the usual decoders.'
        )
    pixels, found = decoder.as_array(dataset, raw=True)
    if found["samples_per_pixel"] == 1:
        return pixels
    return _as_rgb(pixels, str(found["photometric_interpretation"]), dataset.BitsStored, path)


def _deep_jpeg_frames(path: Path, dataset: "Dataset", count: int) -> np.ndarray:
    from pydicom.encaps import generate_frames

    colours = {"RGB": "RGB", "YBR": "YCbCr"}.get(dataset.PhotometricInterpretation[:3])
    streams = generate_frames(dataset.PixelData, number_of_frames=count)
    pixels = np.stack([decode_jpeg(one, path, colours, count) for one in streams]).astype(np.uint16)
    if not dataset.PixelRepresentation:
        return pixels
    unused = 16 - dataset.BitsStored
    return (pixels << unused).view(np.int16) >> unused


def as_displayed(stored: np.ndarray, frame: Frame) -> np.ndarray:
    """Rescaled grey values, brighter where a viewer shows them brighter."""
    values = _rescaled(stored, frame)
    if frame.dataset.PhotometricInterpretation != "MONOCHROME1":
        return values
    levels = 2 ** int(frame.dataset.BitsStored)
    lowest = -levels // 2 if frame.dataset.PixelRepresentation else 0
    return _rescaled(np.array([lowest, lowest + levels - 1]), frame).sum() - values


def _rescaled(stored: np.ndarray, frame: Frame) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    if frame.dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, frame.dataset).astype(float)
    slope = frame.get("PixelValueTransformationSequence", "RescaleSlope")
    intercept = frame.get("PixelValueTransformationSequence", "RescaleIntercept")
    return stored * float(slope or 1) + float(intercept or 0)


def _as_rgb(pixels: np.ndarray, stored_as: str, bits: int, path: Path) -> np.ndarray:
    """pydicom's own conversion takes only 8 bits, and passes over the spaces it does not know."""
    if stored_as in ("YBR_FULL", "YBR_FULL_422"):
        return rgb_from_ycbcr(pixels, bits)
    if stored_as in ("RGB", "YBR_ICT", "YBR_RCT"):  # JPEG 2000 decoders undo the last two
        return pixels
    raise InputError(
        f"{path}: medtta reads colours that are stored as RGB, YBR_FULL or a palette, and these "
        "are not. Export the series as RGB."
    )


def _from_palette(indices: np.ndarray, dataset: "Dataset") -> np.ndarray:
    """(..., 1) indices as (..., 3) colours of 8 bits, as an export to RGB has them."""
    from pydicom.pixels import apply_color_lut

    count, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    count = count or 2**16
    tables = [dataset.get(f"{hue}PaletteColorLookupTableData") for hue in ("Red", "Green", "Blue")]
    if all(tables):
        # apply_color_lut wraps indices above 255 in an 8-bit palette, and ignores byte order.
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        entry = f"{order}u{len(tables[0]) // count}"
        palette = np.stack([np.frombuffer(table, entry, count) for table in tables], axis=1)
    else:
        palette = apply_color_lut(np.arange(first, first + count), dataset)[:, :3]
    places = indices[..., 0].astype(np.int32) - first
    return eight_bit_palette(palette).take(places, axis=0, mode="clip")


def _activities(headers: Sequence["Dataset"]) -> tuple[Activity, ...]:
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

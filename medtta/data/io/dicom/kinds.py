"""Telling a scan from the localisers, projections and screen captures that come with it."""

import re
from typing import TYPE_CHECKING

from medtta.data.io.dicom.files import text, texts

if TYPE_CHECKING:
    from pydicom import Dataset

MODEL_NAME = "medtta (research use only)"
"""By which medtta knows its own results."""
LOCALISER = "It is a localiser."
PROJECTION = "It is a projection or a rendering of a scan."
CAPTURE = "It is a screen capture."

_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
_TOMOGRAPHY = ("CT", "MR", "PT")
_TYPES = {
    LOCALISER: r"locali[sz]er|scout|topogram",
    PROJECTION: r"\b(mips?|minip|pjn|collapse|vrt|volren|projection image)\b",
    CAPTURE: r"screen ?(save|shot|capture)|\b(vxtl state|dose (report|info)|som5 prot)\b",
}
_DESCRIPTIONS = {
    LOCALISER: r"locali[sz]er|localisateur|localizador|scout|topogram|scanogram|surview"
    r"|smart ?brain|\b(3|three|tri) ?(pl|plane|planes|pilot)\b",
    PROJECTION: r"\b(mips?|minip|vrt)\b",
    CAPTURE: r"screen ?(save|shot|capture)|\b(dose (report|info|record)|patient protocol)\b",
}
# These are also said of real scans, as in a "trauma survey".
_SHORT_NAMES = r"\b(survey|loc|locs|locator|scano|topo)\b"


def why_not_a_scan(header: "Dataset") -> str:
    """A sentence that says what the file is instead, or "". Call it inside `discreetly`."""
    modality, kind = text(header, "Modality"), _words(text(header, "ImageType"))
    if text(header, "ManufacturerModelName") == MODEL_NAME:
        return "It is one of medtta's own results."
    if modality in ("SEG", "RTSTRUCT", "RTDOSE") or "Rows" not in header:
        return "It is not a scan, but a segmentation, a report or the like."
    description = _words(text(header, "SeriesDescription"))
    for patterns, words in ((_TYPES, kind), (_DESCRIPTIONS, description)):
        for reason, pattern in patterns.items():
            if re.search(pattern, words):
                return reason
    is_ct_slice = modality == "CT" and "AXIAL" in texts(header, "ImageType")
    if modality in _TOMOGRAPHY and not is_ct_slice and re.search(_SHORT_NAMES, description):
        return LOCALISER
    # Converters also store radiographs, photographs and placed slices as secondary captures.
    if is_secondary_capture(header) and modality in (*_TOMOGRAPHY, "OT", "SC", ""):
        return "" if has_position(header) else CAPTURE
    return ""


def is_secondary_capture(header: "Dataset") -> bool:
    return f"{text(header, 'SOPClassUID')}.".startswith(f"{_SECONDARY_CAPTURE}.")


def has_position(header: "Dataset") -> bool:
    return any(map(header.get, ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")))


def _words(value: str) -> str:
    return re.sub(r"[\W_]+", " ", value.casefold())

"""The patient and study that a SEG or RTSTRUCT takes from its series, as valid DICOM."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from medtta.data.io.dicom.files import text

if TYPE_CHECKING:
    from pydicom import DataElement, Dataset

# The standard wants these even if they are empty.
_ALWAYS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyInstanceUID", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_IF_STATED = (
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "TypeOfPatientID"),
    *("OtherPatientIDs", "OtherPatientIDsSequence", "OtherPatientNames", "QualityControlSubject"),
    *("PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight"),
    *("IssuerOfAccessionNumberSequence", "StudyDescription"),
    *("AdmissionID", "IssuerOfAdmissionIDSequence"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
# An archive files by these, so they are repeated even where they break the standard's rules.
_KEYS = ("PatientID", "IssuerOfPatientID", "StudyInstanceUID", "AccessionNumber", "PatientName")
_CHOICES = {
    "PatientSex": ("M", "F", "O"),
    "PatientIdentityRemoved": ("YES", "NO"),
    "QualityControlSubject": ("YES", "NO"),
}
_LONGEST = {"LO": 64, "SH": 16}
_LATIN, _UTF8 = "ISO_IR 100", "ISO_IR 192"
_SINGLE_BYTE = [f"ISO_IR {number}" for number in (100, 101, 109, 110, 126, 127, 138, 144, 148)]


def identity_of(source: "Dataset", other_text: str) -> "Dataset":
    """In a character set that holds `other_text` too. Call it inside `discreetly`."""
    from pydicom import Dataset

    identity = Dataset()
    for keyword in _ALWAYS:
        setattr(identity, keyword, None)
    for keyword in (*_ALWAYS, *_IF_STATED):
        with suppress(KeyError, ValueError):
            if element := _valid(source[keyword], source):
                identity.add(element)
    described = "DeidentificationMethod" in identity or (
        "DeidentificationMethodCodeSequence" in identity
    )
    if identity.get("PatientIdentityRemoved") == "YES" and not described:
        identity.DeidentificationMethod = "Not stated in the source images"
    values = (str(element.value) for element in identity.iterall() if element.VR != "SQ")
    identity.SpecificCharacterSet = _character_set(source, "".join([*values, other_text]))
    return identity


def _character_set(source: "Dataset", content: str) -> str:
    """Older archives and planning systems know no UTF-8, so it is used only where it is needed."""
    from pydicom.charset import python_encoding

    own = text(source, "SpecificCharacterSet") or _LATIN
    with suppress(UnicodeError):
        if own in _SINGLE_BYTE:
            content.encode(python_encoding[own])
            return own
    return _UTF8


def fitted(value: str, longest: int = _LONGEST["LO"]) -> str:
    """As one value of a short text. Many readers count its length in bytes."""
    plain = re.sub(r"[\x00-\x1f\x7f]", " ", value.replace("\\", "/"))
    return plain.encode(errors="replace")[:longest].decode(errors="ignore")


def _valid(element: "DataElement", holder: "Dataset") -> "DataElement | None":
    """A copy, mended where that is safe; None if it is empty or cannot be made valid."""
    from pydicom import DataElement, Dataset, config
    from pydicom.datadict import dictionary_VM
    from pydicom.valuerep import validate_value

    keyword, kind = element.keyword, element.VR
    if element.is_empty or element.is_private or not keyword:
        return None
    if kind == "SQ":
        items = [
            Dataset({copy.tag: copy for one in old if (copy := _valid(one, old))})
            for old in element.value
        ]
        return DataElement(element.tag, kind, items) if all(items) else None
    value = text(holder, keyword)
    if keyword in _KEYS:
        return DataElement(element.tag, kind, value)
    if kind in ("DA", "TM"):  # the standard's predecessor had 2001.02.03 and 04:05:06
        value = re.sub(r"[.\-/]" if kind == "DA" else ":", "", value)
    elif kind in _LONGEST:
        parts = [value] if dictionary_VM(element.tag) == "1" else value.split("\\")
        value = "\\".join(fitted(part, _LONGEST[kind]) for part in parts)
    elif keyword == "PatientSex":
        value = {"MALE": "M", "FEMALE": "F"}.get(value.upper(), value.upper())
    try:
        for one in value.split("\\"):
            validate_value(kind, one, config.RAISE)
    except ValueError:
        return None
    allowed = value in _CHOICES.get(keyword, (value,))
    return DataElement(element.tag, kind, value) if allowed else None

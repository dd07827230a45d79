"""What the node reads from a DICOM header: the series, the scanner, and whether it is wanted."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from pydicom import Dataset

from medtta.config.serve import ServeSpec
from medtta.data.io.dicom.derived import MODEL_NAME
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.errors import InputError
from medtta.names import folded
from medtta.runs.plan.fingerprints import digest

# The software's version is left out: an upgrade should show as drift, not as another scanner.
_SCANNER = (
    *("Modality", "Manufacturer", "ManufacturerModelName", "DeviceSerialNumber"),
    *("StationName", "InstitutionName"),
)
_LOCALISERS = {"localizer", "localiser", "scout", "survey", "topogram", "surview"}


@dataclass(frozen=True)
class Instance:
    """Identifiers are kept only as digests, which are also safe as file names."""

    series: str
    name: str
    scanner: str
    scanner_name: str
    software: str
    unwanted: str
    """Why it is not one to segment; empty if it is."""


def describe(content: bytes, settings: ServeSpec) -> Instance:
    with discreetly(Path("The file")):
        header = read_dataset(BytesIO(content), pixels=False)
        if not (header.get("SeriesInstanceUID") and header.get("SOPInstanceUID")):
            raise InputError("The file lacks the UID of its series, or its own. Export it again.")
        make = " ".join(filter(None, _texts(header, "Manufacturer", "ManufacturerModelName")))
        scanner = digest(_texts(header, *_SCANNER))[:8]
        return Instance(
            # With the patient, since careless anonymisers give every series the same UID.
            digest(_texts(header, "PatientID", "StudyInstanceUID", "SeriesInstanceUID"))[:16],
            digest(_texts(header, "SOPInstanceUID")),
            scanner,
            f"{make[:64]} {scanner}".strip(),
            _texts(header, "SoftwareVersions")[0][:64],
            _unwanted(header, settings),
        )


def _texts(header: Dataset, *keywords: str) -> list[str]:
    values: list[Any] = [header.get(keyword) or "" for keyword in keywords]
    return ["".join(filter(str.isprintable, str(value))).strip() for value in values]


def _unwanted(header: Dataset, settings: ServeSpec) -> str:
    modality, description, model, kind = _texts(
        header, "Modality", "SeriesDescription", "ManufacturerModelName", "ImageType"
    )
    if model == MODEL_NAME:
        return "It is one of medtta's own results."
    if modality in ("SEG", "RTSTRUCT", "RTDOSE") or "Rows" not in header:
        return "It is not a scan, but a segmentation, a report or the like."
    if "LOCALIZER" in kind or _LOCALISERS.intersection(folded(description).split("_")):
        return "It is a localiser."
    if settings.modality and folded(modality) not in map(folded, settings.modality):
        return "Its modality is not among `serve.modality`."
    if settings.description and not any(
        folded(part) in folded(description) for part in settings.description
    ):
        return "Its description holds none of `serve.description`."
    return ""

"""Format 1, which 0.1.0 and 0.2.0 stored, as the present format. Nothing else knows of it.

Format 1 keyed its digests by the phrases of its messages, and `segment` and `serve` stored each
row as its finished cells. Records are converted as they are read, so reading changes no file.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from medtta.engine.fingerprints import Fingerprint, digest

_INPUTS = {
    "model": "the model",
    "preprocess": "`preprocess`",
    "largest_component": "`largest_component`",
    "settings": "the method's settings",
    "seed": "the seed",
    "precision": "`precision`",
    "calibration": "the calibration",
    "scan": "the scan",
}
_SHARED_CODE = {
    "network_code": "the network's code",
    "preprocess_code": "a function of `preprocess`",
}
_CODE = _SHARED_CODE | {
    "method_code": "the method's code",
    "given_settings": "which settings were given",
}
_PRECISIONS = {digest(word): word for word in ("auto", "fp32", "bf16")}

UNRECORDED_PROVENANCE: dict[str, Any] = {
    "versions": {"medtta": "0.2.0"},
    "config": {"report": {"pictures": False}},
    "checkpoint_hash": "",
    "notes": {},
}
"""Stands for the run.json that `segment` and `serve` did not write."""


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A result's record or a state's, of any format."""
    if stored["format"] != 1:
        return stored
    digests = stored["inputs"] | stored.get("code", {})
    fields = {name: digests.get(phrase) for name, phrase in (_INPUTS | _CODE).items()}
    fields["precision"] = _PRECISIONS[fields["precision"]]
    return (
        stored | {"format": 2, "fingerprint": fields} | (_listed(stored) if "row" in stored else {})
    )


def _listed(stored: dict[str, Any]) -> dict[str, Any]:
    """Named classes lost their labels but not their order, so they are numbered in that order."""
    cells = stored["row"]
    volumes = [key for key in cells if key.startswith("volume_") and key != "volume_unit"]
    names = [key.removeprefix("volume_") for key in volumes]
    unnamed = all(re.fullmatch(r"class\d+", name) for name in names)
    classes = {int(name[5:]) if unnamed else n: name for n, name in enumerate(names, 1)}
    columns = dict(cells)
    for field, prefix in (("volumes", "volume"), ("estimates", "estimated_dice")):
        figures = {label: cells[f"{prefix}_{name}"] for label, name in classes.items()}
        columns[field] = {label: value for label, value in figures.items() if value is not None}
    return {
        "version": cells["version"],
        "slot": (cells["method"], cells["site"], cells["case"]),
        "error" if cells["status"] == "failed" else "extras_error": cells["error"],
        "mask": cells["mask"],
        "files": tuple(stored["checksums"]),
        "classes": classes,
        "columns": columns,
        "row": cells | {"classes": classes},
    }


def renamed_histories(learnt: Sequence[Fingerprint], states: Path) -> dict[str, str]:
    """Each history along a stream of these scans, by its former digest. Renames the saved state."""
    former, history, renamed = "", "", {}
    for fingerprint in learnt:
        inputs = _by_phrase(fingerprint, _INPUTS)
        former = digest(former, inputs | {"`precision`": digest(fingerprint.precision)})
        renamed[former] = history = fingerprint.added_to(history)
        for file in states.glob(f"{_with_code(former, fingerprint, _CODE)}.*"):
            file.replace(file.with_name(f"{history}.{file.name.partition('.')[2]}"))
    return renamed


def rename_calibration(cache: Path, measured_on: str, fingerprint: Fingerprint) -> None:
    """Move what is cached under the former name of this folder."""
    former = cache.with_name(_with_code(measured_on, fingerprint, _SHARED_CODE))
    if former.is_dir() and not cache.exists():
        former.replace(cache)


def _with_code(key: str, fingerprint: Fingerprint, phrases: dict[str, str]) -> str:
    code = _by_phrase(fingerprint, phrases)
    return digest(key, code) if any(code.values()) else key


def _by_phrase(fingerprint: Fingerprint, phrases: dict[str, str]) -> dict[str, Any]:
    return {phrase: getattr(fingerprint, name) for name, phrase in phrases.items()}

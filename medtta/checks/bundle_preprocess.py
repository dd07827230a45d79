"""A MONAI bundle's preprocessing as a config's `preprocess`, as far as the two correspond."""

from typing import Any

from pydantic import ValidationError

from medtta.data.preprocessing.preprocess import Preprocess
from medtta.models.bundles import Bundle

PLUMBING = {"LoadImage", "EnsureChannelFirst", "AddChannel", "EnsureType", "ToTensor", "ToDevice"}


def translate_preprocessing(bundle: Bundle) -> tuple[dict[str, Any], list[str]]:
    """The settings, with None for those unknown, and remarks on what was not carried over."""
    transforms = bundle.transforms("preprocessing")
    if not transforms:
        return dict.fromkeys(["orientation", "layout", "intensity"]), []
    # MONAI keeps a volume's x, y, z in order. How a 2D bundle slices it is up to its inferer.
    is_3d = len(bundle.options().get("patch", ())) == 3
    values: dict[str, Any] = {"orientation": "native", "layout": "xyz" if is_3d else None}
    steps, skipped = [], []
    for name, arguments in transforms:
        setting = _setting(name, arguments)
        if setting and _is_valid(setting):
            steps += setting.pop("intensity", [])
            values |= setting
        elif name not in PLUMBING:
            skipped.append(name)
    unknown = {"orientation": None} if "Orientation" in skipped else {}
    # An untranslated transform may be the one that scales intensities.
    values |= unknown | {"intensity": None if skipped else steps or "none"}
    if not skipped:
        return values, []
    return values, [
        f"Not carried over from the bundle: {', '.join(skipped)}.",
        *([f"Its other intensity steps are {steps}."] if steps else []),
    ]


def _setting(name: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
    match name, arguments:
        case "Orientation", {"axcodes": str(code)}:
            return {"orientation": code}
        case "Spacing", {"pixdim": [_, _, _] as spacing}:
            return {"spacing": spacing}
        case "ScaleIntensityRange", {"a_min": a, "a_max": b, "b_min": 0, "b_max": 1, "clip": True}:
            return {"intensity": [{"range": [a, b]}]}
        case "NormalizeIntensity", {"channel_wise": True} if _measures_each_scan(arguments):
            return {"intensity": ["zscore_nonzero" if arguments.get("nonzero") else "zscore"]}
    return None


def _measures_each_scan(arguments: dict[str, Any]) -> bool:
    return arguments.get("subtrahend") is None and arguments.get("divisor") is None


def _is_valid(setting: dict[str, Any]) -> bool:
    try:
        Preprocess.model_validate({"intensity": "none"} | setting)
    except ValidationError:
        return False
    return True

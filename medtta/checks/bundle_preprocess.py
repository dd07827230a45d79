"""A MONAI bundle's preprocessing as a config's `preprocess`, as far as the two correspond."""

import json
from typing import Any

from pydantic import ValidationError

from medtta.data.preprocessing.preprocess import Preprocess
from medtta.errors import InputError
from medtta.models.bundles.bundle import Bundle

PLUMBING = {"LoadImage", "EnsureChannelFirst", "AddChannel", "EnsureType", "ToTensor", "ToDevice"}
# What an untranslated transform leaves for the user to fill in. Any other may scale intensities.
UNKNOWN_AFTER = {"Orientation": "orientation", "Spacing": "spacing", "Resize": "size"}


def translate_preprocessing(bundle: Bundle, pictures: bool) -> tuple[dict[str, Any], list[str]]:
    """The settings, with None for those unknown, and remarks on what was not carried over."""
    transforms = bundle.transforms("preprocessing")
    image = bundle.described("inputs")
    channels = image.get("channel_def")
    several = isinstance(channels, dict) and len(channels) > 1
    remarks = [f"Give the channels in the bundle's order: {json.dumps(channels)}."] * several
    if not transforms:
        return dict.fromkeys(["orientation", "layout", "intensity"]), remarks
    # MONAI keeps a volume's x, y, z in order. How a 2D bundle slices it is up to its inferer.
    values: dict[str, Any] = {"orientation": "native", "layout": "xyz" if _is_3d(bundle) else None}
    if pictures:
        values = {"transpose_pictures": _transposes(dict(transforms).get("LoadImage"))}
    steps, skipped = [], []
    for name, arguments in transforms:
        one_channel = {"channel_wise": True} if image.get("num_channels") == 1 else {}
        setting = _setting(name, arguments | one_channel, 2 if pictures else 3)
        if setting and _is_valid(setting):
            steps += setting.pop("intensity", [])
            values |= setting
        elif name not in PLUMBING:
            skipped.append(name)
    values["intensity"] = steps or "none"
    values |= dict.fromkeys(UNKNOWN_AFTER.get(name, "intensity") for name in skipped)
    if skipped:
        remarks.append(f"Not carried over from the bundle: {', '.join(skipped)}.")
    if steps and values["intensity"] is None:
        remarks.append(f"Its other intensity steps are {steps}.")
    return values, remarks


def _transposes(loading: dict[str, Any] | None) -> bool | None:
    """Pillow's reader does unless told not to. What another reader does is left to the user."""
    if loading is None or loading.get("reader") not in (None, "PILReader", "pilreader"):
        return None
    return bool(loading.get("reverse_indexing", True))


def _is_3d(bundle: Bundle) -> bool:
    try:
        return len(bundle.patch() or ()) == 3
    except InputError:  # Loading the model will say what the window needs.
        return False


def _setting(name: str, arguments: dict[str, Any], dims: int) -> dict[str, Any] | None:
    match name, arguments:
        case "Orientation", {"axcodes": str(code)}:
            return {"orientation": code}
        case "Spacing", {"pixdim": [_, _, _] as spacing}:
            return {"spacing": spacing}
        case "Resize", {"spatial_size": list(size)} if len(size) == dims:
            return {"size": size}
        case "ScaleIntensityRange", {"a_min": a, "a_max": b, "b_min": c, "b_max": d, "clip": True}:
            return _stretched({"range": [a, b]}, c, d)
        case "ScaleIntensity", {"channel_wise": True} if arguments.get("factor") is None:
            return _stretched("minmax", arguments.get("minv", 0), arguments.get("maxv", 1))
        case "NormalizeIntensity", {"channel_wise": True} if _measures_each_scan(arguments):
            return {"intensity": ["zscore_nonzero" if arguments.get("nonzero") else "zscore"]}
    return None


def _stretched(step: Any, low: Any, high: Any) -> dict[str, Any] | None:
    """A step that gives 0 to 1, and then what takes that to `low` and `high`."""
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        return None
    stretch = {"mean": -low / (high - low), "std": 1 / (high - low)}
    return {"intensity": [step] if (low, high) == (0, 1) else [step, stretch]}


def _measures_each_scan(arguments: dict[str, Any]) -> bool:
    return arguments.get("subtrahend") is None and arguments.get("divisor") is None


def _is_valid(setting: dict[str, Any]) -> bool:
    try:
        Preprocess.model_validate({"intensity": "none"} | setting)
    except ValidationError:
        return False
    return True

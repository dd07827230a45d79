"""Which keys of a dictionary pipeline the scan's channels go in under, and which one comes out."""

from collections.abc import Collection, Mapping
from typing import Any

from monai import transforms as monai

from medtta.errors import InputError
from medtta.names import folded

NO_KEY = ""  # what the image of an array pipeline is filed under
_IMAGE = "image"
_INPUTS = ("input", "inputs", "net_input", "network_input", "model_input")
_LABEL_WORDS = {"label", "labels", "lbl", "seg", "segmentation", "mask", "masks", "gt", "target"}


def channels_by_key(steps: list[Any], channels: int) -> dict[str, slice]:
    """One key takes all of the scan's channels. Several take one each, in their order."""
    keyed = [step for step in steps if isinstance(step, monai.MapTransform)]
    if not keyed:
        return {NO_KEY: slice(None)}
    loaders = [step for step in keyed if isinstance(step, monai.LoadImaged)] or keyed[:1]
    loaded: list[Any] = list(dict.fromkeys(key for step in loaders for key in step.keys))
    joins: list[Any] = [step.keys for step in keyed if isinstance(step, monai.ConcatItemsd)]
    # A mask that is joined to an image is one of the network's channels.
    joined = [key for keys in joins if not all(map(_is_label, keys)) for key in keys]
    joined = [key for key in dict.fromkeys(joined) if key in loaded]
    keys = [key for key in loaded if key in joined or not _is_label(key)]
    if len(keys) != channels and (joined or _IMAGE in keys):
        keys = [key for key in keys if key in (joined or [_IMAGE])]  # the rest are labels
    if len(keys) == 1:
        return {keys[0]: slice(None)}
    if len(keys) != channels:
        raise InputError(
            f"the pipeline loads {_listed(keys or loaded)}, but the scan has {channels} "
            "channel(s). Give one file for each of those keys, in that order, and name a label's "
            'key "label".'
        )
    if joined != [key for key in keys if key in joined]:
        raise InputError(
            f"the pipeline loads {_listed(keys)} but joins {_listed(joined)}, so the scan's "
            "channels might be in either order. List the keys in the order of its files in both."
        )
    return {key: slice(number, number + 1) for number, key in enumerate(keys)}


def input_key(
    steps: list[Any],
    loaded: Collection[str],
    changes: Mapping[str, frozenset[int]],
    channels: Mapping[str, int],
) -> str:
    """The key of the network's input: the one that is named so, or else the furthest processed.

    `changes` has the numbers of the steps that each key's image has been through.
    """
    built = [key for key in changes if key not in loaded]
    if named := [key for key in (*_INPUTS, _IMAGE) if key in built]:
        return named[0]
    aids = {getattr(step, name, None) for step in steps for name in ("source_key", "mask_key")}
    keys = [key for key in changes if key in loaded or not (_is_label(key) or key in aids)]
    keys = keys or list(changes)
    furthest = [key for key in keys if not any(changes[key] < changes[other] for other in keys)]
    if _IMAGE in furthest:
        return _IMAGE
    # Of keys that have been through the same steps, the built ones are mere copies.
    key, *rivals = [key for key in furthest if key in loaded] or furthest
    joined = {step.name for step in steps if isinstance(step, monai.ConcatItemsd)}
    outranks_image = _IMAGE not in keys or key in joined or channels[key] > channels[_IMAGE]
    unjoined = key in loaded and channels[key] == 1 and len(set(loaded) & set(keys)) > 1
    alike = all(changes[one] == changes[key] for one in furthest)
    if rivals or unjoined or not (outranks_image and alike):
        raise InputError(
            f"the pipeline ends with {_listed(keys)}, and medtta cannot tell which the network "
            "takes. End it with SelectItemsd for that key, after ConcatItemsd if it takes several."
        )
    return key


def without_labels(step: Any, data: Mapping[str, Any]) -> None:
    """Let a transform pass over the keys that a scan without a label lacks."""
    step.allow_missing_keys = True
    # A user's own transform may just loop over its keys. Its arguments may go by their order.
    while (
        not type(step).__module__.startswith("monai.") and step.keys and step.keys[-1] not in data
    ):
        step.keys = step.keys[:-1]


def _is_label(key: Any) -> bool:
    return not _LABEL_WORDS.isdisjoint(word.rstrip("0123456789") for word in folded(key).split("_"))


def _listed(keys: list[str]) -> str:
    return ", ".join(map(str, keys))

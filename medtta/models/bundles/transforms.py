"""Building a bundle's transforms. Without `trust`, only MONAI's harmless ones are built."""

import re
from typing import Any

from monai import transforms as monai

from medtta.errors import InputError
from medtta.models.bundles.bundle import EXPRESSION, Bundle
from medtta.models.bundles.lambdas import function_of
from medtta.models.bundles.values import NeedsCode, linked
from medtta.preprocessing.pipelines.loading import NamedReader

# They take numbers and words, and neither import what an argument names nor write files.
_HARMLESS_MODULES = tuple(
    f"monai.transforms.{name}." for name in ("spatial", "croppad", "intensity", "post")
)
_HARMLESS = re.compile(
    "(LoadImage|EnsureChannelFirst|AsChannelLast|EnsureType|ToTensor|ToNumpy|CastToType|Identity"
    "|RepeatChannel|Transpose|SqueezeDim|SplitDim|Lambda|MapLabelValue|LabelToMask"
    "|CopyItems|ConcatItems|DeleteItems|SelectItems)d?"
)
_READERS = ("ITKReader", "NibabelReader", "NrrdReader", "PydicomReader", "PILReader")


def preprocessing_of(bundle: Bundle) -> monai.Compose:
    alternative = "give the config a `preprocess`"
    written = linked(bundle.written("preprocessing"), bundle.config)
    if re.search("@(#|::)", repr(written)):  # relative references hold only in their own place
        whole = bundle.evaluated("preprocessing", written, alternative)
        return monai.Compose(whole) if isinstance(whole, list) else whole
    steps = [
        step
        for name, arguments in bundle.transforms("preprocessing")
        if name != "ToDevice"
        for step in built(bundle, "preprocessing", arguments, alternative)
    ]
    stated = written.keys() & {"lazy", "overrides"} if isinstance(written, dict) else ()
    settings = {key: bundle.value("preprocessing", written[key], alternative) for key in stated}
    return monai.Compose(steps, **settings)


def built(bundle: Bundle, section: str, step: dict[str, Any], alternative: str) -> list[Any]:
    """The transforms that one entry stands for: none if it is disabled, many if it is a list."""
    try:
        return [_harmless(step, bundle)]
    except NeedsCode:
        alternative += f" to do without its {step.get('_target_', 'expression')}"
        found = bundle.evaluated(section, step.get(EXPRESSION, step), alternative)
    return [one for one in (found if isinstance(found, list | tuple) else [found]) if one]


def monai_class(step: dict[str, Any]) -> type | None:
    kind = getattr(
        monai, re.sub(r"^monai\.transforms\.(\w+\.)*", "", str(step.get("_target_"))), None
    )
    return kind if isinstance(kind, type) else None


def _harmless(step: dict[str, Any], bundle: Bundle) -> Any:
    kind = monai_class(step)
    if kind is None or not (
        kind.__module__.startswith(_HARMLESS_MODULES) or _HARMLESS.fullmatch(kind.__name__)
    ):
        raise NeedsCode
    arguments = {key: step[key] for key in step if not key.startswith("_") and key != "device"}
    if "dtype" in arguments:
        arguments["dtype"] = _number_type(arguments["dtype"])
    if arguments.get("reader"):
        arguments["reader"] = _reader(arguments)
    for key in arguments.keys() & {"func", "select_fn", "other"}:
        arguments[key] = arguments[key] and function_of(arguments[key], bundle.config)
    options = getattr(arguments.get("reader"), "kwargs", None)
    if re.search(r"""['"]([$@%]|_target_)""", repr([arguments, options, step.get("_disabled_")])):
        raise NeedsCode
    try:
        return kind(**arguments)
    except Exception as error:
        raise InputError(
            f"{bundle.config_file}: this MONAI cannot build its {step['_target_']} ({error}). "
            "Install the version that the bundle names, or repair its config."
        ) from error


def _reader(arguments: dict[str, Any]) -> NamedReader:
    """A reader that is given by name gets the loader's other arguments."""
    given = arguments["reader"]
    options = given if isinstance(given, dict) else arguments | {"_target_": given}
    stated = re.sub(r"^monai\.data\.(\w+\.)*", "", str(options.get("_target_"))).lower()
    for name in _READERS:
        if name.lower() == stated:
            return NamedReader(
                name, {k: options[k] for k in options.keys() - {"_target_", "reader"}}
            )
    raise NeedsCode


def _number_type(written: Any) -> Any:
    if isinstance(written, str):
        return re.sub(r"^\$(?:torch|np|numpy)\.((?:u?int|float)\d+)$", r"\1", written)
    return written

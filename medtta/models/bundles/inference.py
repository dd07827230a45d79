"""A bundle's own transforms and window. Without `trust`, only MONAI's harmless ones are built."""

import logging
import re
from typing import Any

from monai import transforms as monai

from medtta.data.preprocessing.pipelines.pipeline import Pipeline
from medtta.errors import InputError
from medtta.models.bundles.bundle import Bundle
from medtta.models.bundles.meaning import Meaning
from medtta.models.bundles.values import NeedsCode

log = logging.getLogger(__name__)

# They take numbers and words, and neither import what an argument names nor write files.
_HARMLESS_MODULES = tuple(f"monai.transforms.{m}." for m in ("spatial", "croppad", "intensity"))
_HARMLESS = re.compile(
    "(LoadImage|EnsureChannelFirst|EnsureType|ToTensor|ToNumpy|CastToType|RepeatChannel|Transpose"
    "|SqueezeDim|Identity|CopyItems|DeleteItems|SelectItems)d?"
)
_ALIKE_READERS = {"itkreader", "nibabelreader", "nrrdreader", "pydicomreader", "pilreader"}
_LAYOUTS = ("xyz", "yxz", "zxy")


def pipeline_of(bundle: Bundle, meaning: Meaning, spatial_dims: int) -> Pipeline:
    try:
        steps = [own for name, own in bundle.transforms("preprocessing") if name != "ToDevice"]
        compose = monai.Compose([_built(step, bundle) for step in steps])
    except NeedsCode as need:
        alternative = f"give the config a `preprocess` in place of {need}"
        compose = bundle.evaluated("preprocessing", bundle.written("preprocessing"), alternative)
        compose = monai.Compose(compose) if isinstance(compose, list) else compose
    if tidying := meaning.unrepeated():
        log.warning(
            "%s: medtta does not repeat its %s, so masks may differ from the bundle's own. "
            "`largest_component: true` keeps each class's largest piece.",
            *(bundle.spec.path, " or ".join(tidying)),
        )
    inferer, layout = bundle.inferer(), None
    if str(inferer.get("_target_")).endswith("SliceInferer"):
        layout = dict(enumerate(_LAYOUTS)).get(inferer.get("spatial_dim", 0))
    return Pipeline(compose, spatial_dims, layout, interpolated=meaning.interpolated())


def window_of(bundle: Bundle) -> dict[str, Any]:
    """The inferer's `overlap` and `blend`, whose defaults are MONAI's."""
    inferer, spec = bundle.inferer(), bundle.spec
    if "roi_size" not in inferer:
        return {}
    overlap = inferer.get("overlap", 0.25) if spec.overlap is None else spec.overlap
    blend = spec.blend or inferer.get("mode", "constant")
    if not isinstance(overlap, int | float) or blend not in ("gaussian", "constant"):
        raise InputError(
            f"{bundle.config_file}: its windows have the overlap {overlap} and the mode {blend}. "
            "Under `model`, set `overlap` to one number, and `blend` to gaussian or constant."
        )
    return {"overlap": overlap, "blend": blend}


def _built(step: dict[str, Any], bundle: Bundle) -> Any:
    target = str(step.get("_target_", "its expression"))
    kind: Any = getattr(monai, re.sub(r"^monai\.transforms\.(\w+\.)*", "", target), None)
    if not isinstance(kind, type) or not (
        kind.__module__.startswith(_HARMLESS_MODULES) or _HARMLESS.fullmatch(kind.__name__)
    ):
        raise NeedsCode(f"its {target}")
    arguments = {key: step[key] for key in step if not key.startswith("_") and key != "device"}
    if "dtype" in arguments:
        arguments["dtype"] = _number_type(arguments["dtype"])
    # medtta's reader stands in for these, so their libraries need not be installed.
    reader = str(arguments.get("reader")).lower()
    if reader in _ALIKE_READERS and "reverse_indexing" not in arguments:
        del arguments["reader"]
    names_code = arguments.get("reader") and reader not in _ALIKE_READERS
    if names_code or re.search(r"""['"]([$@%]|_target_)""", repr(arguments)):
        raise NeedsCode(f"its {target}")
    try:
        return kind(**arguments)
    except Exception as error:
        raise InputError(
            f"{bundle.config_file}: this MONAI cannot build its {target} ({error}). "
            "Install the version that the bundle names, or give the config a `preprocess`."
        ) from error


def _number_type(written: Any) -> Any:
    if isinstance(written, str):
        return re.sub(r"^\$(?:torch|np|numpy)\.((?:u?int|float)\d+)$", r"\1", written)
    return written

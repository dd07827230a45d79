"""A bundle's inferer, as options of `medtta.adapt`."""

from typing import Any, NamedTuple

from medtta.config.model import SLIDING_OPTIONS
from medtta.errors import InputError
from medtta.models.bundles.bundle import EXPRESSION, Bundle

_SLIDING = ("SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer")
_LAYOUTS = ("xyz", "yxz", "zxy")  # by SliceInferer's `spatial_dim`
_MONAI_DEFAULTS = {"overlap": 0.25, "blend": "constant"}


class Inferer(NamedTuple):
    options: dict[str, Any]
    layout: str | None = None


def inferer_of(bundle: Bundle, spatial_dims: int) -> Inferer:
    """Keys under `model` take precedence, so what they replace is not even read."""
    spec, steps = bundle.spec, bundle.transforms("inferer")
    if not steps:
        image = bundle.described("inputs")
        size = image.get("spatial_shape") if image.get("is_patch_data") is True else None
        whole = isinstance(size, list) and all(isinstance(n, int) and n > 0 for n in size)
        return Inferer({"patch": tuple(size)} if size and whole and len(size) in (2, 3) else {})
    target, settings = _settings(bundle, steps[0][1])
    name = target.rpartition(".")[2] if target.startswith("monai.") else target
    if name not in _SLIDING:
        if name == "SimpleInferer" or spec.patch:
            return Inferer({})
        raise InputError(
            f"{bundle.config_file}: medtta cannot repeat its inferer, {target}. If that is only a "
            "sliding window, give `patch`, `overlap` and `blend` under `model`."
        )

    def read(key: str, option: str) -> Any:
        return bundle.value(f"inferer::{key}", settings[key], f"give `{option}`")

    options: dict[str, Any] = dict(_MONAI_DEFAULTS)
    for option in sorted(SLIDING_OPTIONS):
        key = "mode" if option == "blend" else option
        if key in settings and getattr(spec, option) is None:
            value = read(key, option)
            options[option] = value.lower() if isinstance(value, str) else value
    if not spec.patch and (patch := _patch(bundle, read("roi_size", "patch"), spatial_dims)):
        options["patch"] = patch
    if name != "SliceInferer":
        return Inferer(options)
    return Inferer(
        options, _LAYOUTS[read("spatial_dim", "patch") if "spatial_dim" in settings else 0]
    )


def _settings(bundle: Bundle, written: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if EXPRESSION not in written:
        return str(written.get("_target_")), {"roi_size": None} | written
    if bundle.spec.patch and not bundle.spec.trust:
        return "an expression", {}
    made = bundle.evaluated("inferer", written[EXPRESSION], "give the window size as `patch`")
    return f"{type(made).__module__}.{type(made).__name__}", vars(made)


def _patch(bundle: Bundle, size: Any, spatial_dims: int) -> tuple[int, ...] | None:
    """To MONAI, a side that is not positive is the whole of the scan's."""
    sides = list(size) if isinstance(size, list | tuple) else [size] * spatial_dims
    if size is None or not all(isinstance(side, int | None) for side in sides):
        raise InputError(
            f"{bundle.config_file}: `roi_size` is {size}, which is not the size of a window. "
            "Set `patch` under `model`."
        )
    patch = tuple(side if side and side > 0 else -1 for side in sides)
    return patch if max(patch) > 0 else None

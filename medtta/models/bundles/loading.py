"""A bundle as a model, with everything that its own inference does around the network."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from monai import transforms as monai
from torch import nn

from medtta.config.model import SLIDING_OPTIONS
from medtta.errors import InputError
from medtta.models.bundles.bundle import EXPRESSION, Bundle
from medtta.models.bundles.postprocessing import BundlePostprocessing, effect_of
from medtta.models.bundles.transforms import (
    BundleStep,
    Chain,
    chain_of,
    preprocessing_of,
    unrepeatable,
)
from medtta.models.checkpoints import load_weights, read_checkpoint
from medtta.models.loaded import LoadedModel
from medtta.models.probing import spatial_dims
from medtta.preprocessing.channel_labels import ChannelLabels, names_background, names_regions
from medtta.preprocessing.pipeline import MonaiPipeline
from medtta.preprocessing.prepared import Interpolated

_SLIDING = ("SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer")
_LAYOUTS = ("xyz", "yxz", "zxy")  # by SliceInferer's `spatial_dim`
_MONAI_DEFAULTS = {"overlap": 0.25, "blend": "constant"}


def load_bundle(bundle: Bundle, own_preprocess: bool) -> LoadedModel:
    spec, network = bundle.spec, bundle.network()
    checkpoint = read_checkpoint(bundle.weights.file, trust=spec.trust)
    entries = checkpoint.content if isinstance(checkpoint.content, Mapping) else {}
    named = bundle.weights.key if isinstance(entries.get(bundle.weights.key), Mapping) else None
    load_weights(network, checkpoint, spec.weights_key or named)
    try:
        meaning = _Meaning(bundle, _last_channels(network))
    except InputError as error:
        located = str(error).startswith(str(spec.path))
        raise error if located else InputError(f"{bundle.config_file}: {error}") from None
    dims = spatial_dims(network)
    options, layout = _inferer_of(bundle, dims)
    options |= {"output": meaning.output} if meaning.output else {}
    pipeline = None
    if own_preprocess and bundle.transforms("preprocessing"):
        compose, back = preprocessing_of(bundle), meaning.interpolated()
        pipeline = MonaiPipeline(
            compose, dims, layout, spec.pet, back, key="image", section="model"
        )
    channel_labels = meaning.channel_labels if meaning.channel_labels != ChannelLabels() else None
    classes = meaning.classes() or None
    return LoadedModel(
        network, bundle.files, options, pipeline, classes, channel_labels, meaning.postprocessing()
    )


def _last_channels(network: nn.Module) -> int:
    """Without running the network, which may need a large input."""
    stated = (getattr(network, name, None) for name in ("out_channels", "num_classes"))
    layers = (getattr(layer, "out_channels", None) for layer in reversed(list(network.modules())))
    return next((count for count in (*stated, *layers) if isinstance(count, int)), 1)


class _Meaning:
    """`channels` is how many the network's last layer has."""

    def __init__(self, bundle: Bundle, channels: int) -> None:
        self._path, self._described = bundle.spec.path, bundle.described("outputs")
        self._labels = bundle.spec.output_labels
        chain = chain_of(bundle)
        plain = chain.only_decides or not bundle.spec.postprocessing
        self._chain = chain if plain else _deciding(chain)
        self._effect = None if plain else effect_of(self._chain, channels)
        self.output = self._effect.kind if self._effect else _output_of(chain)
        """`softmax`, `sigmoid`, or None if the bundle does not say."""
        self._kind = bundle.spec.adapter_options().get("output", self.output)
        if self._effect and self._kind != self.output:
            raise unrepeatable(f"it is for a {self.output}, and the config asks for a {self._kind}")
        self._channel_names = self._by_channel()
        self.channel_labels = replace(self._numbering(), **self._threshold())

    def classes(self) -> dict[int, str]:
        names, drawn, by_channel = self._names(), self.channel_labels.drawn, self._channel_names
        if by_channel and len(by_channel) == len(drawn):
            regions = self.channel_labels.covered
            # As for nnU-Net, a label keeps a channel's name only where they cover the same.
            names = {}
            for label, region, name in zip(drawn, regions, by_channel, strict=True):
                names[label] = name if len(region) == drawn.count(label) == 1 else f"label_{label}"
        elif by_channel:
            first = int(self._kind == "sigmoid" or len(by_channel) == 1)
            names = dict(enumerate(by_channel, first))
        elif self._effect and drawn and not set(names) <= {0, *drawn}:
            names = {}  # they name values that the mask does not hold
        return {label: names[label] for label in sorted(names) if label}

    def postprocessing(self) -> BundlePostprocessing | None:
        return self._effect and BundlePostprocessing(self._chain, self._effect, self.channel_labels)

    def interpolated(self) -> Interpolated:
        """What is resampled on the way back to the scan's grid."""
        chain, effect = self._chain, self._effect
        early, late = Chain(chain.early), Chain(chain.late)
        decided = effect.decided_early if effect else early.has("AsDiscrete")
        if chain.nearest:
            return "nearest"
        if chain.nearest is None and not (effect or (decided and chain.resampled)):
            return "logits"
        # Labels cannot be interpolated, though channels of 0 and 1 that are decided again can.
        if chain.nearest is None or (decided and not (effect and late.has("AsDiscrete"))):
            return "nothing"
        if early.setting("Activations", "sigmoid"):
            return "sigmoid"
        return "softmax" if early.setting("Activations", "softmax") else "logits"

    def _numbering(self) -> ChannelLabels:
        effect, names = self._effect, self._channel_names
        if self._labels:
            return ChannelLabels.of_regions(self._labels)
        if effect and effect.order:
            labels = [effect.drawn[channel] for channel in effect.order]
            covered = {channel: tuple(labels[turn:]) for turn, channel in enumerate(effect.order)}
            regions = tuple(covered.get(channel, (0,)) for channel in range(len(effect.drawn)))
            nested = names_regions(names)
            return ChannelLabels(effect.drawn, regions if nested else (), effect.order)
        first = int(self._kind == "sigmoid")
        if effect and effect.drawn != tuple(range(first, first + len(effect.drawn))):
            return ChannelLabels(effect.drawn)
        backgrounds = [names_background(name) for name in names]
        if any(backgrounds) and len(names) > 1:
            labels = list(range(1, len(names)))
            labels.insert(backgrounds.index(True), 0)
            return ChannelLabels(tuple(labels))
        if len(names) > 1 and self._kind is None:
            raise InputError(
                f"{self._path}: it names no activation, and its first channel, {names[0]!r}, may "
                "not be the background. Under `model`, set `output: sigmoid` if each channel is a "
                "structure, or `output: softmax` if the first is the background."
            )
        # One value for each channel, with gaps between them: those are the labels.
        listed = sorted(self._names())
        gaps = listed and listed[-1] - listed[0] >= len(listed) and listed[-1] < 256
        whole = len(listed) == self._described.get("num_channels")
        are_labels = gaps and whole and (first or listed[0] == 0)
        return ChannelLabels(tuple(listed) if are_labels else ())

    def _threshold(self) -> dict[str, Any]:
        """Without an activation, it cuts whatever the network returns."""
        if not self._kind == self.output == "sigmoid":
            return {}
        value = self._chain.setting("AsDiscrete", "threshold")
        activated = self._chain.setting("Activations", "sigmoid")
        if value is None or (self._effect and not activated):
            exclusive = any(map(names_background, self._channel_names)) and not self._effect
            return {} if exclusive else {"thresholds": (0.0,)}
        if not activated:
            return {"thresholds": (float(value),), "cuts_output": True}
        if not 0 < value < 1:
            raise InputError(f"{self._path}: its threshold, {value}, is not a probability.")
        return {"thresholds": (math.log(value / (1 - value)),)}

    def _names(self) -> dict[int, str]:
        written = self._described.get("channel_def")
        if not isinstance(written, dict) or not all(key.isdecimal() for key in written):
            return {}
        return {int(key): str(name) for key, name in written.items()}

    def _by_channel(self) -> list[str]:
        """The channels' names. Some bundles list the mask's values there instead."""
        names = self._names()
        if not names or sorted(names) != list(range(len(names))):
            return []
        count = self._described.get("num_channels", len(names))
        if count == len(names) or (self._kind == "sigmoid" and not names_background(names[0])):
            return [names[channel] for channel in sorted(names)]
        return []


def _output_of(chain: Chain) -> str | None:
    # The highest channel is the same after any activation.
    if chain.setting("AsDiscrete", "argmax") or chain.setting("Activations", "softmax"):
        return "softmax"
    cut = chain.setting("AsDiscrete", "threshold") is not None
    return "sigmoid" if cut or chain.setting("Activations", "sigmoid") else None


def _deciding(chain: Chain) -> Chain:
    """A bundle that saves probabilities leaves them to be decided in the usual way."""
    kind = _output_of(chain)
    if kind is None or chain.has("AsDiscrete", "Lambda", "own"):
        return chain
    step = monai.AsDiscrete(argmax=True) if kind == "softmax" else monai.AsDiscrete(threshold=0.5)
    return chain._replace(late=(*chain.late, BundleStep(step, "pred")))


def _inferer_of(bundle: Bundle, dims: int) -> tuple[dict[str, Any], str | None]:
    """Options of `medtta.adapt`, and a SliceInferer's layout. Keys under `model` come first."""
    spec, steps = bundle.spec, bundle.transforms("inferer")
    if not steps:
        image = bundle.described("inputs")
        size = image.get("spatial_shape") if image.get("is_patch_data") is True else None
        whole = isinstance(size, list) and all(isinstance(n, int) and n > 0 for n in size)
        return {"patch": tuple(size)} if size and whole and len(size) in (2, 3) else {}, None
    target, settings = _settings(bundle, steps[0][1])
    name = target.rpartition(".")[2] if target.startswith("monai.") else target
    if name not in _SLIDING:
        if name == "SimpleInferer" or spec.patch:
            return {}, None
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
    if not spec.patch and (patch := _patch(bundle, read("roi_size", "patch"), dims)):
        options["patch"] = patch
    axis = read("spatial_dim", "patch") if "spatial_dim" in settings else 0
    return options, _LAYOUTS[axis] if name == "SliceInferer" else None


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

"""What a bundle's postprocessing and metadata say that its network's channels are."""

import ast
import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from medtta.data.preprocessing.legend import Legend, names_background, names_regions
from medtta.data.preprocessing.prepared import Interpolated
from medtta.models.bundles.bundle import Bundle

log = logging.getLogger(__name__)

_OTHER_KEYS = {"image", "label"}
_TIDYING = {"KeepLargestConnectedComponent", "RemoveSmallObjects", "FillHoles", "LabelFilter"}


class Meaning:
    def __init__(self, bundle: Bundle) -> None:
        self._path, self._spec = bundle.spec.path, bundle.spec
        self._described = bundle.described("outputs")
        self._steps = [
            (name, own)
            for name, arguments in bundle.transforms("postprocessing")
            if (own := _for_prediction(arguments)) is not None
        ]
        self._activated = self._setting("Activations", "sigmoid") is True
        # The highest channel is the same after any activation.
        exclusive = self._setting("AsDiscrete", "argmax") is True
        self._softmax = exclusive or self._setting("Activations", "softmax") is True
        self.sigmoid = not self._softmax and (self._activated or self._threshold() is not None)

    def labels(self) -> tuple[Legend | None, dict[int, str] | None]:
        """Which labels the channels stand for, where that is not the usual, and their names."""
        kind = self._spec.adapter_options().get("output", "sigmoid" if self.sigmoid else "auto")
        names = self._names()
        by_channel = self._by_channel(names, kind)
        legend = self._legend(by_channel, kind)
        if kind == "sigmoid" and self.sigmoid and (threshold := self._threshold()) is not None:
            legend = replace(legend, thresholds=(threshold,))
        if by_channel and len(by_channel) == len(legend.drawn):
            regions = legend.regions or [(label,) for label in legend.drawn]
            # As for nnU-Net, a label keeps a region's name only where it is all of that region.
            names = {
                label: name if len(region) == 1 else f"label_{label}"
                for label, region, name in zip(legend.drawn, regions, by_channel, strict=True)
            }
        elif by_channel:
            names = dict(enumerate(by_channel, int(kind == "sigmoid" or len(by_channel) == 1)))
        classes = {label: names[label] for label in sorted(names) if label}
        return (legend if legend != Legend() else None), classes or None

    def interpolated(self) -> Interpolated:
        """What the bundle's Invertd resamples. By default it takes the nearest voxel."""
        names = [name for name, _ in self._steps]
        if "Invert" not in names:
            return "logits"
        turn = names.index("Invert")
        if self._steps[turn][1].get("nearest_interp", True) or "AsDiscrete" in names[:turn]:
            return "nothing"
        if "Activations" not in names[:turn]:
            return "logits"
        return "sigmoid" if self._activated else "softmax"

    def unrepeated(self) -> list[str]:
        """Steps that tidy the bundle's own masks."""
        return [name for name, _ in self._steps if name in _TIDYING]

    def _legend(self, names: list[str], kind: str) -> Legend:
        if self._spec.output_labels:
            return Legend.of_regions(self._spec.output_labels)
        for name, arguments in self._steps:
            if name == "Lambda" and kind == "sigmoid" and (turns := _painting(arguments)):
                return _painted(turns, nested=names_regions(names))
            if name == "MapLabelValue" or (name == "Lambda" and kind == "sigmoid"):
                self._warn(f"its postprocessing has a {name} that medtta does not repeat")
        backgrounds = [names_background(name) for name in names]
        if any(backgrounds) and len(names) > 1:
            labels = list(range(1, len(names)))
            labels.insert(backgrounds.index(True), 0)
            return Legend(tuple(labels))
        if len(names) > 1 and kind == "auto" and not self._softmax:
            self._warn(f"it names no activation, and its first channel is {names[0]!r}")
        # One value for each channel, with gaps between them: those are the labels.
        listed = sorted(self._names())
        gaps = listed and listed[-1] - listed[0] >= len(listed) and listed[-1] < 256
        whole = len(listed) == self._described.get("num_channels")
        if gaps and whole and (kind == "sigmoid" or listed[0] == 0):
            return Legend(tuple(listed))
        return Legend()

    def _names(self) -> dict[int, str]:
        written = self._described.get("channel_def")
        if not isinstance(written, dict) or not all(key.isdecimal() for key in written):
            return {}
        return {int(key): str(name) for key, name in written.items()}

    def _by_channel(self, names: dict[int, str], kind: str) -> list[str]:
        """The channels' names. Some bundles list the mask's values there instead."""
        if not names or sorted(names) != list(range(len(names))):
            return []
        count = self._described.get("num_channels", len(names))
        if count == len(names) or (kind == "sigmoid" and not names_background(names[0])):
            return [names[channel] for channel in sorted(names)]
        return []

    def _threshold(self) -> float | None:
        """As a logit. Without an activation, 0.5 is meant for a network that ends in its own."""
        value = self._setting("AsDiscrete", "threshold")
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        return math.log(value / (1 - value)) if 0 < value < 1 else float(value)

    def _setting(self, transform: str, argument: str) -> Any:
        values = (arguments.get(argument) for name, arguments in self._steps if name == transform)
        return next((value for value in values if value is not None and value is not False), None)

    def _warn(self, doubt: str) -> None:
        log.warning(
            "%s: %s, so its channels may not be the labels that medtta takes them for. Under "
            "`model`, set `output_labels` to the label, or the region, of each channel.",
            self._path,
            doubt,
        )


def _for_prediction(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """A dictionary transform may list several keys, and one value of an argument for each."""
    keys = arguments.get("keys", "pred")
    keys = keys if isinstance(keys, list) else [keys]
    own = [index for index, key in enumerate(keys) if str(key) not in _OTHER_KEYS]
    if not own:
        return None
    return {
        name: value[own[0]] if isinstance(value, list) and len(value) == len(keys) else value
        for name, value in arguments.items()
    }


def _painting(arguments: dict[str, Any]) -> dict[int, int] | None:
    """Each channel's label, lowest layer first, from `where(x[2] > 0, 4, where(x[0] > 0, ...`."""
    turns: dict[int, int] = {}
    with suppress(SyntaxError, ValueError):
        function = ast.parse(str(arguments.get("func")).removeprefix("$"), mode="eval").body
        node = function.body if isinstance(function, ast.Lambda) else None
        while True:
            match node:
                case ast.Constant(0) if sorted(turns) == list(range(len(turns))):
                    return turns
                case ast.Call(ast.Attribute(attr="where"), [test, ast.Constant(int(label)), node]):
                    if not 0 < label < 256:
                        break
                    turns = {_channel_tested(test): label} | turns
                case _:
                    break
    return None


def _channel_tested(test: ast.expr) -> int:
    match test:
        case ast.Compare(plane, [ast.Gt()], [ast.Constant(0 | 0.5)]):
            return _channel_tested(plane)
        case ast.Compare(plane, [ast.Eq()], [ast.Constant(1)]):
            return _channel_tested(plane)
        case ast.Subscript(ast.Name(), ast.Constant(int(c)) | ast.List([ast.Constant(int(c))])):
            return c
    raise ValueError


def _painted(turns: dict[int, int], *, nested: bool) -> Legend:
    labels = list(turns.values())
    covered = {channel: tuple(labels[turn:]) for turn, channel in enumerate(turns)}
    channels = sorted(turns)
    regions = tuple(covered[channel] for channel in channels) if nested else ()
    return Legend(tuple(turns[channel] for channel in channels), regions, tuple(turns))

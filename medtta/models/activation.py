"""Whether a network returns logits, probabilities or their logarithms, on any scan."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from medtta.errors import InputError
from medtta.models.outputs import Output, OutputKind

_MOST_CHANNELS = 256  # masks are uint8
_OVERSHOOT = 0.5  # probabilities that were resized by cubic splines leave 0 to 1
_FEWEST_PIXELS = 256  # fewer could stay in a range by chance, even on noise
_NEAR_ZERO = 1e-3
_ROUNDING = 0.03  # of a sum of probabilities in bfloat16
_WEIGHTED = ("conv1d", "conv2d", "conv3d", "conv_transpose", "linear", "baddbmm")

LABELS = (
    "The network returns labels, and adapting needs its logits or probabilities. Leave out its "
    "last argmax or threshold."
)


class Ending(NamedTuple):
    """What a network does after its last learnt layer."""

    form: Literal["logits", "probabilities", "log-probabilities"] = "logits"
    kind: OutputKind | Literal["part of a softmax"] | None = None
    """None where raw logits leave it open."""

    def logits(self, run: Callable[[], Tensor]) -> Tensor:
        if self.form == "logits" or (self.form, self.kind) == ("log-probabilities", "softmax"):
            return run()
        with ActivationWatch() as watch:
            result = run()
        if made := watch.behind(result):
            return made.logits
        # They were changed afterwards, or made by hand, so invert the activation.
        result = result.float()
        if self.form == "log-probabilities":
            result = result.clamp(-80, -1e-7)
            return result - (-result.expm1()).log()
        return result.clamp_min(1e-12).log() if self.kind == "softmax" else result.logit(1e-7)

    def output(self, channels: int, declared: Any) -> Output:
        """How to read the logits, given what the user `declared`."""
        if channels > _MOST_CHANNELS:
            raise InputError(
                f"The network has {channels} outputs; the limit is {_MOST_CHANNELS}. Wrap it in a "
                "module that keeps the channels that you need."
            )
        if self.kind == "part of a softmax":
            if declared != "sigmoid":
                raise InputError(
                    "The network returns only some of the channels of a softmax. Return them all, "
                    "or set `output: sigmoid` to cut each at a probability of 0.5."
                )
        elif declared == "auto":
            declared = self.kind or ("sigmoid" if channels == 1 else "softmax")
        elif self.kind not in (None, declared) and self.form != "logits":
            raise InputError(f"output is {declared}, but the network ends in a {self.kind}.")
        if declared == "sigmoid" and channels == _MOST_CHANNELS:
            raise InputError(f"The network has {channels} sigmoid outputs; their limit is 255.")
        if declared == "softmax" and channels == 1:
            raise InputError("A softmax over one channel is always 1: set output to sigmoid.")
        return Output(declared, channels)


def find_ending(run: Callable[[Tensor], Tensor], example: Tensor, result: Tensor) -> Ending:
    """Of a network whose `result` for `example` does not come straight from an activation.

    One scan's outputs may stay in a range by chance. So the network runs again with wild values in
    place of those of its learnt layers: a range that still holds is built into it.
    """
    if result.min() < -_OVERSHOOT and result.max() > _NEAR_ZERO:
        return Ending()
    copies = -(-_FEWEST_PIXELS // result[:, 0].numel())
    try:
        with _WildLayers() as wild:
            values = run(wild.like(torch.cat([example] * copies)))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the user's own code may check its values
        return Ending()
    pixels = values.float().cpu().movedim(1, -1).flatten(0, -2)
    pixels = pixels[~(pixels.isnan() | pixels.isposinf()).any(1)]
    if not len(pixels):
        return Ending()
    if pixels.min() >= -_OVERSHOOT and pixels.max() <= 1 + _OVERSHOOT:
        return Ending("probabilities", _kind_of(pixels)) if _varies(pixels) else Ending()
    if pixels.max() <= _NEAR_ZERO:
        kind = _kind_of(pixels.exp())
        both_sure = ((pixels > -_NEAR_ZERO).sum(1) > 1).float().mean() > 0.02
        if kind == "sigmoid" and pixels.shape[1] > 1 and not both_sure:
            return Ending("logits", "softmax")  # distances to each class's prototype
        return Ending("log-probabilities", kind)
    if pixels.min() >= 0 and torch.equal(pixels, pixels.round()):
        raise InputError(LABELS)
    return Ending()


def _varies(pixels: Tensor) -> bool:
    """Zero weights, as in a head that is yet to be trained, give one value whatever comes in."""
    return bool((pixels != pixels[0]).any())


def _kind_of(probabilities: Tensor) -> OutputKind | Literal["part of a softmax"]:
    sums = probabilities.sum(1)
    if probabilities.shape[1] == 1 or sums.max() > 1 + _ROUNDING:
        return "sigmoid"
    # A network may blank whatever lies outside the body.
    whole = ((sums - 1).abs() < _ROUNDING) | (sums == 0)
    return "softmax" if whole.all() else "part of a softmax"


class _WildLayers(TorchFunctionMode):
    """Replaces the result of each convolution and linear layer by noise."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def like(self, maps: Tensor) -> Tensor:
        """From pixel to pixel, its size ranges from 0.1 to 1000."""
        sizes = 10 ** (4 * torch.rand(maps[:, :1].shape, generator=self._generator) - 1)
        noise = sizes * torch.randn(maps.shape, generator=self._generator)
        return torch.empty_like(maps).copy_(noise)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        learnt = getattr(func, "__name__", "").startswith(_WEIGHTED)
        return self.like(result) if learnt and result.dim() > 1 else result


class _Activation(NamedTuple):
    kind: OutputKind
    logits: Tensor
    result: Tensor


class ActivationWatch(TorchFunctionMode):
    """Notes the sigmoids and softmaxes that a forward pass applies, as modules or as functions."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Activation] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name: Any = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place and args:  # which parts an activation's result from its logits
            self._calls = [
                call for call in self._calls if not any(args[0] is one for one in call[1:])
            ]
        if name == "sigmoid_":  # the logits must outlive the call
            self._calls.append(_Activation("sigmoid", args[0].clone(), args[0]))
        result = func(*args, **(kwargs or {}))
        if name in ("sigmoid", "softmax") and args:
            self._calls.append(_Activation(name, args[0], result))
        return result

    def behind(self, output: Tensor) -> _Activation | None:
        """The activation whose very result this is, if any."""
        return next((call for call in reversed(self._calls) if call.result is output), None)

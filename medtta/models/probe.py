"""Learning how an unknown network behaves by running it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from medtta.errors import InputError


class ActivationWatch(TorchFunctionMode):
    """Notes the sigmoids and softmaxes that a forward pass applies, as modules or as functions."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "sigmoid_":  # the logits must outlive the call
            self.calls.append(("sigmoid", args[0].clone(), args[0]))
        result = func(*args, **(kwargs or {}))
        if name in ("sigmoid", "softmax") and args:
            self.calls.append((name, args[0], result))
        return result

    def activation_behind(self, output: Tensor) -> str | None:
        """The activation that made `output` probabilities, if any did."""
        for name, _, result in reversed(self.calls):
            same_classes = result.shape[:2] == output.shape[:2] and result.dim() == output.dim()
            derived = same_classes or result.numel() == output.numel()  # resized, or permuted
            if result is output or (derived and output.min() >= 0 and output.max() <= 1):
                return name
        return None

    def logits_behind(self, output: Tensor, activation: str) -> Tensor:
        for _, logits, result in reversed(self.calls):
            if result is output:
                return logits
        # The probabilities were resized or averaged afterwards, so invert the activation.
        output = output.float()
        return output.logit(1e-7) if activation == "sigmoid" else output.clamp_min(1e-12).log()


def first_convolution(module: nn.Module) -> _ConvNd | None:
    """One that reads an image: channel attention and text encoders have 1D ones."""
    convolutions = (layer for layer in module.modules() if isinstance(layer, _ConvNd))
    return next((layer for layer in convolutions if len(layer.kernel_size) > 1), None)


def spatial_dims(module: nn.Module) -> int:
    first = first_convolution(module)
    return 2 if first is None else len(first.kernel_size)


def find_feature_layer(module: nn.Module, run: Callable[[Tensor], Tensor], example: Tensor) -> str:
    """Name the last convolution on the way to the logits that takes more channels than they have.

    That is the classifier of most networks. It passes over auxiliary heads, and over the
    class-to-class convolutions that end MONAI's UNet.
    """
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, _ConvNd)}
    ran: list[tuple[Any, Tensor]] = []
    with ExitStack() as hooks, torch.enable_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda m, _, y: ran.append((m, y))))
        logits = run(example.clone().requires_grad_())
        for layer, result in reversed(ran):
            if layer.in_channels > logits.shape[1] and _feeds(result, logits):
                return names[layer]
    raise InputError(
        "No feature layer was found in this network: set `features` to the name of the module "
        "whose input is the last feature map."
    )


def _feeds(tensor: Tensor, logits: Tensor) -> bool:
    if not (tensor.requires_grad and logits.requires_grad):
        return False
    (gradient,) = torch.autograd.grad(logits.sum(), tensor, retain_graph=True, allow_unused=True)
    return gradient is not None

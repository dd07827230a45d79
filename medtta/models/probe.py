"""Learning how an unknown network behaves by running it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from medtta.errors import InputError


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

"""Frozen convolutions with very few channels on one side, as at both ends of any network.

A CPU's kernels vectorise over the channels that they write, so these leave most lanes idle. Here
the same products are added up in an arrangement that fills them.
"""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input

Pair = tuple[int, ...]

# By a layer's outputs, how many neighbouring pixels are quickest together. Measured with oneDNN.
_ABREAST = {
    "AVX2": {1: 4, 2: 4, 3: 2, 4: 2},
    "AVX512": {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 6: 2, 8: 2, 24: 2},
}.get(torch.backends.cpu.get_cpu_capability(), {})


def quicken_convolutions(module: nn.Module) -> None:
    layers = [layer for layer in module.modules() if type(layer) is nn.Conv2d]
    for layer in layers:
        narrow = {layer.in_channels, layer.out_channels} & {1, *_ABREAST}
        if layer is layers[-1] or (narrow and layer.kernel_size != (1, 1)):
            layer.__class__ = ThinConv2d  # not a new layer, so that its hooks stay as they are


class ThinConv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        learns = weight.requires_grad or (bias is not None and bias.requires_grad)
        reduced = input.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        fits = input.is_cpu and input.dim() == 4 and input.shape[1] == weight.shape[1]
        if learns or reduced or not (fits and self._is_ordinary(weight.shape[2:])):
            return super()._conv_forward(input, weight, bias)
        return _Rearranged.apply(input, weight, bias, self.stride, self.padding)

    def _is_ordinary(self, kernel: Pair) -> bool:
        """Asked at each call, since a network may set these as it runs."""
        plain = (self.padding_mode, self.groups, self.dilation) == ("zeros", 1, (1, 1))
        pairs = all(type(one) is tuple and len(one) == 2 for one in (self.stride, self.padding))
        return plain and pairs and all(map(operator.lt, self.padding, kernel))


class _Rearranged(torch.autograd.Function):
    generate_vmap_rule = True  # a method may take per-sample gradients with torch.func

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, stride, padding = inputs
        ctx.save_for_backward(weight)
        ctx.geometry = x.shape, stride, padding

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair
    ) -> Tensor:
        if weight.shape[2:] == stride == (1, 1):
            result = _channels_first_product(x, weight, bias)
        else:
            result = _convolved(x, weight, bias, stride, padding)
        return result.detach()  # autograd would not let a ReLU change a view in place

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), (shape, stride, padding) = ctx.saved_tensors, ctx.geometry
        if shape[1] == 1:
            taps = weight.flatten(1).T.expand(len(slope), -1, -1).bmm(slope.flatten(2))
            found = functional.fold(taps, shape[2:], weight.shape[2:], 1, padding, stride)
        elif stride == (1, 1):
            rest = (weight.shape[2] - 1 - padding[0], weight.shape[3] - 1 - padding[1])
            last = slope.movedim(1, -1).contiguous().movedim(-1, 1)
            found = _convolved(last, weight.transpose(0, 1).flip(2, 3), None, stride, rest)
        else:
            found = conv2d_input(shape, weight, slope, stride, padding)
        return found, None, None, None, None


def _channels_first_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Logits are read channels-first, and a matrix product writes them so at no cost."""
    rows = weight.flatten(1).expand(len(x), -1, -1)
    shift = weight.new_zeros(1) if bias is None else bias
    return shift[:, None].baddbmm(rows, x.flatten(2)).unflatten(2, x.shape[2:])


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair
) -> Tensor:
    """Channels-last, n pixels in a row are one pixel with n times the channels."""
    outputs, inputs, _, width = weight.shape
    count = _ABREAST.get(outputs, 1) if stride == (1, 1) and min(inputs, width) > 1 else 1
    if count == 1 or (x.shape[3] + 2 * padding[1] - width + 1) % count:
        return functional.conv2d(x, weight, bias, stride, padding)
    shifted = torch.cat([functional.pad(weight, (n, count - 1 - n)) for n in range(count)])
    biases = None if bias is None else bias.repeat(count)
    wide = functional.conv2d(x, shifted, biases, (1, count), padding)
    return wide.movedim(1, -1).flatten(2).unflatten(2, (-1, outputs)).movedim(-1, 1)

"""Per-channel arithmetic that stays vectorised on channels-last maps."""

import math

import torch
from torch import Tensor

_WIDTH = 127  # rows come out up to twice as wide


def as_rows(x: Tensor) -> Tensor:
    """View (B, C, ...) as (B, rows, k·C), with k pixels side by side in a row.

    CPU kernels vectorise along a row, and a few channels alone are several times too narrow.
    """
    channels, pixels = x.shape[1], x[0, 0].numel()
    last = x.movedim(1, -1)
    abreast = (
        math.gcd(pixels, 2 ** (_WIDTH // channels).bit_length()) if last.is_contiguous() else 1
    )
    return last.reshape(len(x), -1, abreast * channels)


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x·scale + shift in one pass, for (C,) or (B, C) values."""
    rows, channels = as_rows(x), x.shape[1]
    scale, shift = (
        value.to(x.dtype).reshape(-1, 1, channels).repeat(1, 1, rows.shape[2] // channels)
        for value in (scale, shift)
    )
    return torch.addcmul(shift, rows, scale).reshape(x.movedim(1, -1).shape).movedim(-1, 1)

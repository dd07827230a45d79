"""Working across the channels of large (B, C, ...) maps without leaving a CPU's cache."""

import torch
from torch import Tensor

_VALUES_IN_CACHE = 2**17  # for each core
_FEWEST_PIXELS = 256  # below this, starting an operation costs more than doing it
_HUGE = 1e38  # only gaps under 1e-35 are not scaled past every channel's number


def pieces(maps: Tensor) -> tuple[Tensor, ...]:
    """The maps as (B, C, pixels), a run of pixels at a time. A GPU takes them whole."""
    flat = maps[..., None].flatten(2)
    values = _VALUES_IN_CACHE * torch.get_num_threads()
    pixels = max(_FEWEST_PIXELS, values // max(maps.shape[:2].numel(), 1))
    return flat.split(pixels, 2) if maps.is_cpu else (flat,)


def channels_first(maps: Tensor) -> Tensor:
    """As `contiguous()`, without reading channels-last maps from memory once for each channel."""
    return maps if maps.is_contiguous() else torch.cat(pieces(maps), 2).reshape(maps.shape)


def top_channel(maps: Tensor) -> Tensor:
    """`argmax(1, keepdim=True)` as uint8."""
    tops = [first_zero(below_top(part)) for part in pieces(maps.detach().float())]
    return torch.cat(tops, 2).view(maps[:, :1].shape)


def below_top(values: Tensor) -> Tensor:
    """(..., C, pixels) values, less each pixel's highest."""
    return values - values.amax(-2, keepdim=True)


def first_zero(gaps: Tensor) -> Tensor:
    """Each pixel's first channel with a 0 in what `below_top` gave, as uint8. NaN gives 0.

    On a CPU, torch vectorises neither `argmax` nor `==`, which makes both slower than this.
    """
    places = torch.arange(gaps.shape[-2], dtype=gaps.dtype, device=gaps.device)[:, None]
    lowest = torch.add(places, gaps, alpha=-_HUGE).amin(-2, keepdim=True)
    return lowest.nan_to_num_(0).to(torch.uint8)

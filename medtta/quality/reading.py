"""Stopping where a network's response to a scan contradicts what was assumed of its output.

Raw logits do not say what was to be done with them. Each check here runs only while the setting
that it names is not given, and is not run again once a scan has borne the assumption out.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from medtta.errors import InputError
from medtta.models.network import Network
from medtta.models.outputs import Drawing
from medtta.models.windows import Predict, TensorCase

_SURE = 2.0  # a logit, whose probability is 0.88
_MOST = 0.6
_NEARLY_ALL = 0.9
_SAMPLED_WINDOWS = 16
_KEPT_VALUES = 2**18  # of each sampled window

# Raises InputError, or says whether the scan bears the assumption out.
Check = Callable[["Response", Drawing | None], bool]


def check_reading(
    network: Network, response: "Response", drawing: Drawing | None, passed: set[Check]
) -> set[Check]:
    """Run the checks that no scan has passed yet, and return those that this one does."""
    due = (check for check in _checks_for(network, drawing) if check not in passed)
    return {check for check in due if check(response, drawing)}


class Response:
    """The network's logits on one scan, computed only as far as they are asked for."""

    def __init__(self, predict: Predict, case: TensorCase) -> None:
        self._predict, self._case = predict, case

    @cached_property
    def corner(self) -> Tensor:
        """Of the first window, which is the likeliest to show the background."""
        return self._thinned(torch.tensor([0]))

    @cached_property
    def sample(self) -> Tensor:
        """Of windows spread through the scan."""
        windows = self._case.windows.spread(_SAMPLED_WINDOWS).split(1)
        return torch.cat([self._thinned(one) if one else self.corner for one in windows])

    def whole(self) -> Iterator[Tensor]:
        return map(self._of, self._case.batches)

    def _of(self, windows: Tensor) -> Tensor:
        return self._predict(self._case.inputs(windows)).cpu()

    def _thinned(self, window: Tensor) -> Tensor:
        logits = self._of(window)
        stride = math.ceil((logits.numel() / _KEPT_VALUES) ** 0.5)
        return logits[..., ::stride, ::stride].clone()


def _checks_for(network: Network, drawing: Drawing | None) -> list[Check]:
    """Without a `drawing` no mask is made, and the caller decides what each channel stands for."""
    if network.output.kind == "softmax":
        return [_is_a_softmax] if network.kind_is_assumed else []
    checks: list[Check] = []
    if (
        drawing
        and network.ending.form == "logits"
        and not (drawing.thresholds or drawing.competing)
    ):
        checks.append(_is_cut_at_zero)
    if drawing and drawing.labels_assumed and drawing.channels > 1:
        checks.append(_has_no_background)
    return checks


def _is_a_softmax(response: Response, _: Drawing | None) -> bool:
    """In the background, a softmax has one channel high, and sigmoids have them all low."""
    top, chosen = response.corner.max(1)
    if _share(_border((chosen == 0) & (top >= 0))) > _NEARLY_ALL:
        return True
    top, chosen = (logits := response.sample).max(1)
    # An untrained network's logits are small, and may be negative for no reason.
    low = top < (0 if top.max() > _SURE else -_SURE)
    if _share(low) > _MOST or _share(_border(low)) > _NEARLY_ALL:
        raise InputError(
            f"All {logits.shape[1]} of the network's outputs are negative in the background, as "
            "when each has a sigmoid of its own, but nothing says how they were trained. Set "
            "`output` (under `model`) to `sigmoid` if each channel is a structure, or to `softmax` "
            "if they are exclusive classes with the background first."
        )
    return _share(top >= 0) > _NEARLY_ALL and _share(chosen == chosen.median()) < _NEARLY_ALL


def _is_cut_at_zero(response: Response, _: Drawing | None) -> bool:
    """Trained through a sigmoid, a network is sure of its background, far below a logit of 0."""
    if _share(response.corner < -_SURE) > _NEARLY_ALL:
        return True
    if _share(response.sample < -_SURE) > 1 - _MOST:
        return True
    shares = torch.stack([_shares_of_bands(logits) for logits in response.whole()]).mean(0)
    unsure, near_zero, between_cuts, on, near_one, sure = shares.tolist()
    zero_or_one = near_zero + near_one > 0.8 and near_one > on / 2
    sure_only_when_on = unsure > _MOST and sure > on / 2
    if (zero_or_one or sure_only_when_on) and between_cuts > on / 50:
        raise InputError(
            "The network's raw outputs stay near 0 in the background, as when it was trained "
            "without a sigmoid, so it is not known where to cut them. Set `thresholds` (under "
            "`model`) to 0.62246 if your own pipeline cuts the raw outputs at 0.5, or to 0.5 if it "
            "applies a sigmoid first."
        )
    return False


def _shares_of_bands(logits: Tensor) -> Tensor:
    bands = [(-1, 0.5), (-0.25, 0.25), (0, 0.5), (0.5, math.inf), (0.75, 1.25), (_SURE, math.inf)]
    return torch.tensor([_share((low < logits) & (logits <= high)) for low, high in bands])


def _has_no_background(response: Response, drawing: Drawing | None) -> bool:
    """A background channel is on wherever all the others are off, and nowhere else."""
    assert drawing
    margins = drawing.structure_scores(response.sample)[:, :, 1]
    on = margins > 0
    channel = int(_border(on).sum((0, -1)).view(drawing.channels, -1).sum(1).argmax())
    others = on.sum(1) > on[:, channel].long()
    if others.any():
        gives_way = _share(~on[:, channel][others]) > _MOST
    else:
        gives_way = _share((margins.abs() > _SURE).all(1)) > _MOST
    if gives_way and _share(on[:, channel] != others) > _NEARLY_ALL and on[:, channel].any():
        labels = list(range(1, drawing.channels))
        raise InputError(
            f"Sigmoid channel {channel} fills all that the others leave, so it seems to be the "
            "background, but nothing says so. Set `output_labels` (under `model`) to "
            f"{[*labels[:channel], 0, *labels[channel:]]} if it is, or to {list(drawing.drawn)} if "
            "it is a structure."
        )
    return _share(~on.any(1)) > _MOST and bool(on.any())


def _border(maps: Tensor) -> Tensor:
    """The outermost rows and columns, joined along the last axis."""
    return torch.cat([maps[..., 0, :], maps[..., -1, :], maps[..., 0], maps[..., -1]], -1)


def _share(voxels: Tensor) -> float:
    return float(voxels.float().mean())

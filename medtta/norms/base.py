"""What medtta's norm layers share, and how they take over from a network's own."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from medtta.errors import InputError
from medtta.norms.moments import Moments


class Norm(nn.Module):
    """Normalise by the moments that a subclass chooses, then scale and shift.

    The state dict has batch norm's keys, so a batch-norm checkpoint loads into it.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.groups: int | None = None  # set where this stands in for instance or group norm
        self.activation: nn.Module = nn.Identity()
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    @classmethod
    def from_layer(cls, layer: Any, source: Moments | None = None, **settings: Any) -> Self:
        """Take over a trained layer's affine and statistics.

        Instance and group norm keep no statistics, so they need `source`: the per-channel
        (mean, variance) of the layer's input on source images.
        """
        norm = cls(channels_of(layer), eps=layer.eps, **settings)
        norm.groups = groups_of(layer)
        if norm.groups is None:
            source = Moments(layer.running_mean, layer.running_var)
        elif source is None:
            raise InputError(
                f"{type(layer).__name__} keeps no source statistics: "
                "pass `source=(mean, variance)`, measured on source images."
            )
        mean, var = Moments(*source).grouped(norm.groups)
        norm.running_mean, norm.running_var = mean.clone(), var.clone()
        copy_affine(layer, norm)
        norm.activation = layer.activation if isinstance(layer, Norm) else _fused_activation(layer)
        return norm.to(mean.device).train(layer.training)

    @property
    def source(self) -> Moments:
        return Moments(self.running_mean, self.running_var)

    def moments(self, x: Tensor) -> Moments:
        raise NotImplementedError

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # A network may pass the map under torch's name for it, `input`.
        return super().__call__(*args, *kwargs.values())

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.moments(x).normalise(x, self.weight, self.bias, self.eps))

    def extra_repr(self) -> str:
        return str(self.num_features)


class InstanceNorm(nn.GroupNorm):
    """Instance norm that always has an affine to adapt, and is fast on channels-last maps."""

    def __init__(self, layer: _InstanceNorm) -> None:
        channels = max(layer.num_features, 1)  # a lazy layer without weights never counts them
        super().__init__(channels, channels, layer.eps)
        copy_affine(layer, self)
        self._unbatched_dims = layer._get_no_batch_dim()
        self._had_affine = layer.affine
        self.irregular = False

    def forward(self, input: Tensor) -> Tensor:
        unbatched = input.dim() == self._unbatched_dims
        if unbatched or input.shape[1] != self.num_channels:
            # torch allows both. There is then no set of channels to keep statistics for.
            self.irregular = True
            weight, bias = (self.weight, self.bias) if self._had_affine else (None, None)
            batch = input[None] if unbatched else input
            result = functional.instance_norm(batch, weight=weight, bias=bias, eps=self.eps)
            return result.reshape(input.shape)
        if not input.is_cpu:
            return super().forward(input)
        return Moments.of_samples(input).normalise(input, self.weight, self.bias, self.eps)


def is_norm(layer: nn.Module) -> bool:
    """Whether medtta knows all that this layer does, so that another can take its place."""
    stock = (Norm, InstanceNorm, _BatchNorm, nn.SyncBatchNorm, _InstanceNorm, nn.GroupNorm)
    if not isinstance(layer, stock) or (isinstance(layer, InstanceNorm) and layer.irregular):
        return False
    if isinstance(layer, _BatchNorm) and layer.running_mean is None:
        return False
    if type(layer).forward in {kind.forward for kind in stock}:
        return True
    from_timm = type(layer).__module__.startswith("timm.")
    return from_timm and isinstance(layer, _BatchNorm | nn.GroupNorm)


def channels_of(layer: Any) -> int:
    return layer.num_channels if isinstance(layer, nn.GroupNorm) else layer.num_features


def groups_of(layer: Any) -> int | None:
    """How many groups a layer normalises each sample in; None if it uses stored statistics."""
    if isinstance(layer, Norm):
        return layer.groups
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    # Instance norm goes by its flag, and batch norm in eval mode by its buffers.
    own = isinstance(layer, _InstanceNorm) and not layer.track_running_stats
    return layer.num_features if own or layer.running_mean is None else None


@torch.no_grad()
def copy_affine(layer: Any, replacement: Any) -> None:
    for name in ("weight", "bias"):
        if getattr(layer, name) is not None:
            getattr(replacement, name).copy_(getattr(layer, name))


def _fused_activation(layer: nn.Module) -> nn.Module:
    # timm's norm layers apply the activation themselves; dropping it would change the network.
    return getattr(layer, "act", nn.Identity())

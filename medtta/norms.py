"""Normalisation layers for any number of spatial dimensions, and swapping them into a network.

A `Norm` differs from another only in the `Moments` that it chooses.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils.module_tracker import ModuleTracker

from medtta.errors import InputError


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
        _copy_affine(layer, norm)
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


class BatchStatistics(Norm):
    """Batch norm on the batch's own statistics, with the source's left intact."""

    def forward(self, x: Tensor) -> Tensor:
        # A pooled 1×1 map has too few values to estimate anything from.
        pooled_map = x[0, 0].numel() == 1
        mean, var = self.source if pooled_map else (None, None)
        return self.activation(
            functional.batch_norm(x, mean, var, self.weight, self.bias, not pooled_map, 0, self.eps)
        )


class Blend(Norm):
    """Moves means and variances linearly from the source's towards the batch's, by `share`.

    `seen` holds the last batch's moments. With `hold` set, they are reused instead of measured.
    """

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__(num_features, eps)
        self.share = 0.0
        self.hold = False
        self.seen: Moments | None = None

    def moments(self, x: Tensor) -> Moments:
        if x[0, 0].numel() == 1:
            return self.source
        if self.seen is None or not self.hold:
            self.seen = Moments.of_samples(x).pooled()
        return self.blended(self.seen)

    def blended(self, batch: Moments) -> Moments:
        return Moments(
            self.running_mean.lerp(batch.mean.detach(), self.share),
            self.running_var.lerp(batch.var.detach(), self.share),
        )


class IABN(Norm):
    """Instance-aware batch normalisation (Gong et al. 2022, NOTE).

    It corrects each sample by as much as it strays beyond a threshold.
    With reference moments (m, v), a sample's (m', v') and ψ(x; t) = sign(x)·max(|x| − t, 0):

        mean = m + ψ(m' − m; α·s_m)        variance = max(0, v + ψ(v' − v; α·s_v))

    α = 0 is instance norm and α = ∞ is batch norm. The paper's s_m = √(v/L) and
    s_v = v·√(2/(L − 1)) treat a map's L positions as independent; `use_spread` replaces them with
    measured ones. In training mode the reference is the batch, which also updates the running
    statistics. Takes (B, C, ...) with any number of spatial dimensions.
    """

    spread: Tensor | None

    def __init__(
        self, num_features: int, alpha: float = 4.0, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        super().__init__(num_features, eps)
        self.alpha = alpha
        self.momentum = momentum
        self.register_buffer("spread", None, persistent=False)

    def use_spread(self, of_means: Tensor, of_variances: Tensor) -> None:
        """Take s_m and s_v as the deviations of per-sample means and variances on source data."""
        self.spread = torch.stack([of_means, of_variances]).to(self.running_mean)

    def moments(self, x: Tensor) -> Moments:
        positions = x[0, 0].numel()
        sample = Moments.of_samples(x).grouped(self.groups)
        reference = self.source
        if self.training and len(x) * positions > 1:
            reference = sample.pooled()
            self._track(reference, len(x) * positions)
        if positions == 1 or self.alpha == math.inf:
            return reference
        mean_limit, var_limit = self.alpha * self._spread(reference.var + self.eps, positions)
        return Moments(
            sample.mean - (sample.mean - reference.mean).clamp(-mean_limit, mean_limit),
            (sample.var - (sample.var - reference.var).clamp(-var_limit, var_limit)).clamp_min(0),
        )

    def _spread(self, var: Tensor, positions: int) -> Tensor:
        if self.spread is not None:
            return self.spread
        return torch.stack([(var / positions).sqrt(), var * math.sqrt(2 / (positions - 1))])

    @torch.no_grad()
    def _track(self, batch: Moments, count: int) -> None:
        if ModuleTracker().is_bw:  # a checkpointed block runs again for its gradient
            return
        self.running_mean.lerp_(batch.mean, self.momentum)
        self.running_var.lerp_(batch.var * count / (count - 1), self.momentum)
        self.num_batches_tracked += 1


class TTN(Norm):
    """Test-time normalisation (Lim et al. 2023): the source's moments mixed with the batch's.

        mean = α·m + (1 − α)·m_s        variance = α·v + (1 − α)·v_s + α(1 − α)(m − m_s)²

    α = 0 is the source's statistics and α = 1 the batch's. Standing in for instance or group norm,
    (m, v) are each sample's own, so α = 1 is the layer as it was trained. Takes (B, C, ...) with
    any number of spatial dimensions.
    """

    def __init__(self, num_features: int, alpha: float | Tensor = 0.3, eps: float = 1e-5) -> None:
        super().__init__(num_features, eps)
        self.alpha = nn.Parameter(torch.as_tensor(alpha).float().expand(num_features).clone())

    def moments(self, x: Tensor) -> Moments:
        if self.groups is None and x[0, 0].numel() == 1:
            return self.source
        samples = Moments.of_samples(x)
        own = samples.pooled() if self.groups is None else samples.grouped(self.groups)
        # Clamping alone gives no gradient at 0 or 1, so an α that got there could never leave.
        share = self.alpha.detach().clamp(0, 1) + (self.alpha - self.alpha.detach())
        return self.source.mixed(own, share)


class InstanceNorm(nn.GroupNorm):
    """Instance norm that always has an affine to adapt, and is fast on channels-last maps."""

    def __init__(self, layer: _InstanceNorm) -> None:
        channels = max(layer.num_features, 1)  # a lazy layer without weights never counts them
        super().__init__(channels, channels, layer.eps)
        _copy_affine(layer, self)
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


class Moments(NamedTuple):
    """Means and biased variances, shaped (channels,) or (samples, channels)."""

    mean: Tensor
    var: Tensor

    @classmethod
    def of_samples(cls, x: Tensor) -> Moments:
        """The moments of each sample and channel of (B, C, ...), in float32."""
        return cls(*_SampleMoments.apply(x if x.dim() > 2 else x[..., None]))

    @classmethod
    def joined(cls, parts: Sequence[Moments]) -> Moments:
        """All the parts' samples, one after another."""
        return cls(*(torch.vstack(values) for values in zip(*parts, strict=True)))

    def pooled(self) -> Moments:
        """The moments of all samples taken together."""
        mean = self.mean.mean(0)
        return Moments(mean, (self.var + (self.mean - mean).square()).mean(0))

    def grouped(self, groups: int | None) -> Moments:
        """Give each channel the moments of its group, as group norm sees them."""
        channels = self.mean.shape[-1]
        if groups is None or groups == channels:
            return self
        members = Moments(*(value.unflatten(-1, (groups, -1)).movedim(-1, 0) for value in self))
        size = channels // groups
        return Moments(*(value.repeat_interleave(size, -1) for value in members.pooled()))

    def mixed(self, other: Moments, share: Tensor | float) -> Moments:
        """The moments of a population that takes `share` of its samples from `other`."""
        between = share * (1 - share) * (other.mean - self.mean).square()
        return Moments(self.mean.lerp(other.mean, share), self.var.lerp(other.var, share) + between)

    def normalise(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        scale = weight * torch.rsqrt(self.var + eps)
        return _scale_and_shift(x, scale, bias - self.mean * scale)


class _SampleMoments(torch.autograd.Function):
    """Several times as fast as `torch.var_mean` on channels-last maps, with a one-pass gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = _as_rows(x)
        # Given float32 running statistics, batch norm's kernel answers in float32 for any input.
        unused = x.new_zeros(rows.shape[2], dtype=torch.promote_types(x.dtype, torch.float32))
        columns = [torch.batch_norm_update_stats(sample, unused, unused, 0.0) for sample in rows]
        mean, var = (
            torch.stack(values).view(len(x), -1, x.shape[1]).transpose(0, 1)
            for values in zip(*columns, strict=True)
        )
        mean, var = Moments(mean, var).pooled()
        ctx.save_for_backward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor, var_grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        positions = x[0, 0].numel()
        slope = 2 * var_grad / positions
        return _scale_and_shift(x, slope, mean_grad / positions - slope * mean)


_WIDTH = 127  # rows come out up to twice as wide


def _as_rows(x: Tensor) -> Tensor:
    """View (B, C, ...) as (B, rows, k·C), with k pixels side by side in a row.

    CPU kernels vectorise along a row, and a few channels alone are several times too narrow.
    """
    channels, pixels = x.shape[1], x[0, 0].numel()
    last = x.movedim(1, -1)
    abreast = (
        math.gcd(pixels, 2 ** (_WIDTH // channels).bit_length()) if last.is_contiguous() else 1
    )
    return last.reshape(len(x), -1, abreast * channels)


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x·scale + shift in one pass, for (C,) or (B, C) values."""
    rows, channels = _as_rows(x), x.shape[1]
    scale, shift = (
        value.to(x.dtype).reshape(-1, 1, channels).repeat(1, 1, rows.shape[2] // channels)
        for value in (scale, shift)
    )
    return torch.addcmul(shift, rows, scale).reshape(x.movedim(1, -1).shape).movedim(-1, 1)


def norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if is_norm(layer)}


def batch_norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that keep source statistics."""
    return {name: layer for name, layer in norm_layers(module).items() if groups_of(layer) is None}


def watched_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Those whose input's statistics show a shift: the norm layers, or else the convolutions."""
    convolutions = {n: x for n, x in module.named_modules() if isinstance(x, _ConvNd)}
    return norm_layers(module) or dict(convolutions)


def mixes_windows(module: nn.Module) -> bool:
    """Batch norm without running statistics uses the batch's, even in eval mode."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return any(isinstance(one, kinds) and one.running_mean is None for one in module.modules())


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


def with_iabn(module: nn.Module, alpha: float = 4.0) -> nn.Module:
    """Swap every batch norm for IABN, in place. The state dict keeps its keys."""
    layers = batch_norm_layers(module)
    replace_layers(module, {n: IABN.from_layer(old, alpha=alpha) for n, old in layers.items()})
    return module


def with_own_instance_norm(module: nn.Module) -> None:
    """Swap torch's instance norm for its equal, which can adapt."""
    replacements = {
        name: InstanceNorm(layer)
        for name, layer in norm_layers(module).items()
        if isinstance(layer, _InstanceNorm) and layer.running_mean is None
    }
    replace_layers(module, replacements)


def replace_layers(module: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
    """Swap layers in place, under every name that each goes by."""
    by_layer = {module.get_submodule(name): new for name, new in replacements.items()}
    for old, new in by_layer.items():
        _pass_on_hooks(old, new)
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if layer in by_layer:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, by_layer[layer])


def _pass_on_hooks(old: nn.Module, new: nn.Module) -> None:
    """A hook may change a layer's result. torch's own only make weights, which are copied."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        for key, hook in getattr(old, table).items():
            if not str(getattr(hook, "__module__", "")).startswith("torch.nn."):
                getattr(new, table)[key] = hook
        getattr(new, f"{table}_with_kwargs").update(getattr(old, f"{table}_with_kwargs"))


@torch.no_grad()
def _copy_affine(layer: Any, replacement: Any) -> None:
    for name in ("weight", "bias"):
        if getattr(layer, name) is not None:
            getattr(replacement, name).copy_(getattr(layer, name))


def _fused_activation(layer: nn.Module) -> nn.Module:
    # timm's norm layers apply the activation themselves; dropping it would change the network.
    return getattr(layer, "act", nn.Identity())


@contextmanager
def recording(layers: dict[str, nn.Module]) -> Iterator[dict[str, Moments]]:
    """Yield a dict that each forward pass fills with the per-sample moments entering `layers`."""
    seen: dict[str, Moments] = {}

    def record(name: str, _: nn.Module, args: tuple[Tensor], kwargs: dict[str, Tensor]) -> None:
        # Saved here and now: a checkpointed block runs again for its gradient, without this hook.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            seen[name] = Moments.of_samples((*args, *kwargs.values())[0])

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = partial(record, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield seen

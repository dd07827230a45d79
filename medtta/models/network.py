"""One view of any segmentation network: logits, features and output kind, at any input size."""

import hashlib
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from medtta.errors import InputError
from medtta.models import probe
from medtta.models.hardware import choose_device, uses_bfloat16
from medtta.models.outputs import Output
from medtta.norms.convert import with_own_instance_norm

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SIZE_MULTIPLES = (1, 8, 16, 32, 64, 128)
_MOST_CHANNELS = 256  # masks are uint8


class Network(nn.Module):
    """A private, frozen copy of `module` that always returns float32 logits of the input's size."""

    def __init__(
        self,
        module: nn.Module,
        output: str = "auto",
        output_key: str | int | None = None,
        features: str | None = None,
        precision: str = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"Expected a torch.nn.Module; got {type(module).__name__}.")
        if output not in ("auto", "softmax", "sigmoid"):
            raise InputError(f"output is {output!r}; expected auto, softmax or sigmoid.")
        module = unwrapped(module)
        _check_layer_name(module, features)
        self.original_keys = list(module.state_dict())
        self.device = choose_device(device)
        self.reduced_precision = uses_bfloat16(precision, self.device)
        self.module = _copy_of(module)
        with_own_instance_norm(self.module)
        self.to(self.device, torch.float32).eval().requires_grad_(False)
        self._lay_out(channels_last=True)
        self._declared_output = output
        self._output_key = output_key
        self._feature_layer = features
        self._activation: str | None = None
        self._output: Output | None = None
        self._padded_sizes: dict[torch.Size, tuple[int, ...]] = {}

    @property
    def output(self) -> Output:
        if self._output is None:
            raise InputError("The network's output kind is known only once it has seen an image.")
        return self._output

    @property
    def spatial_dims(self) -> int:
        first = probe.first_convolution(self.module)
        return 2 if first is None else len(first.kernel_size)

    def forward(self, batch: Tensor) -> Tensor:
        self.inspect(batch)
        logits = self._logits(_pad(batch, self._padded_sizes[batch.shape[1:]]))
        return logits[:, :, *map(slice, batch.shape[2:])].float().contiguous()

    def original_state(self) -> dict[str, Tensor]:
        """The weights, under the keys of the caller's own network."""
        weights = self.module.state_dict()
        return {key: weights[key].cpu().contiguous().clone() for key in self.original_keys}

    def twin(self) -> "Network":
        """A copy that shares these weights, and whose layers can be swapped."""
        return deepcopy(self, {id(weight): weight for weight in self.parameters()})

    def with_features(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the feature map that they came from, which may be coarser."""
        self.inspect(batch)
        if self._feature_layer is None:
            self._feature_layer = probe.find_feature_layer(self.module, self, batch[:1])
        seen: list[Tensor] = []
        layer = self.module.get_submodule(self._feature_layer)
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self(batch)
        if not seen or not isinstance(seen[-1], Tensor) or seen[-1].dim() != batch.dim():
            raise InputError(
                f"features is {self._feature_layer!r}, but no feature map enters that module."
            )
        padded = self._padded_sizes[batch.shape[1:]]
        sizes = zip(seen[-1].shape[2:], batch.shape[2:], padded, strict=True)
        unpadded = [slice(-(-coarse * size // whole)) for coarse, size, whole in sizes]
        return logits, seen[-1][:, :, *unpadded]

    @torch.no_grad()
    def inspect(self, batch: Tensor) -> None:
        """Find the output kind, and the least padding that this size of input needs."""
        if batch.shape[1:] in self._padded_sizes:
            return
        example = batch[:1].detach()
        sizes = [tuple(-(-n // m) * m for n in batch.shape[2:]) for m in _SIZE_MULTIPLES]
        failures = []
        # Some networks reshape with `view`, which channels-last maps do not allow.
        before = self._channels_last
        for channels_last in dict.fromkeys([before, False]):
            self._lay_out(channels_last)
            for size in dict.fromkeys(sizes):
                failure = self._try(_pad(example, size))
                if failure is None:
                    self._padded_sizes[batch.shape[1:]] = size
                    return
                failures.append(failure)
        self._lay_out(before)
        raise InputError(self._explain(example, failures[0]))

    def _try(self, example: Tensor) -> str | None:
        """Run one example: None if that worked, or else what went wrong."""
        try:
            with probe.ActivationWatch() as watch:
                result = self._run(example)
        except (InputError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            return str(error).strip().partition("\n")[0]
        if result.shape[2:] != example.shape[2:]:
            return f"its output has shape {tuple(result.shape)}, which is not the input's size"
        if self._output is None:
            self._activation = watch.activation_behind(result)
            self._output = _output_of(result.shape[1], self._declared_output, self._activation)
        return None

    def _explain(self, example: Tensor, failure: str) -> str:
        first = probe.first_convolution(self.module)
        if first is not None and first.in_channels != example.shape[1]:
            return (
                f"The network takes {first.in_channels} channel(s), but the input has "
                f"{example.shape[1]}. Give it the channels that it was trained on; for pictures, "
                "`preprocess.colour` converts between grey and rgb."
            )
        return f"The network cannot take an input of shape {tuple(example.shape)}: {failure}"

    def _logits(self, batch: Tensor) -> Tensor:
        if self._activation is None:
            return self._run(batch)
        with probe.ActivationWatch() as watch:
            result = self._run(batch)
        return watch.logits_behind(result, self._activation)

    def _run(self, batch: Tensor) -> Tensor:
        layout = _CHANNELS_LAST[batch.dim()] if self._channels_last else torch.contiguous_format
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.reduced_precision):
            # A copy, since a network may work on its input in place.
            result = self.module(batch.clone(memory_format=layout))
        return probe.select_output(result, self._output_key)

    def _lay_out(self, channels_last: bool) -> None:
        self._channels_last = channels_last
        for weight in self.module.parameters():
            if weight.dim() in _CHANNELS_LAST:
                layout = _CHANNELS_LAST[weight.dim()] if channels_last else torch.contiguous_format
                weight.data = weight.data.clone(memory_format=layout)


def unwrapped(module: nn.Module) -> nn.Module:
    """The network inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module.get_submodule("_orig_mod")) if hasattr(module, "_orig_mod") else module


def weights_hash(module: nn.Module) -> str:
    """SHA-256 of a network's weights, however its checkpoint was wrapped or prefixed."""
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if isinstance(value, Tensor) and value.is_floating_point():
            digest.update(value.detach().cpu().float().contiguous().numpy().tobytes())
    return digest.hexdigest()


def _copy_of(module: nn.Module) -> nn.Module:
    # Weight norm and pruning leave computed tensors on a layer, which deepcopy refuses.
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in held if isinstance(value, Tensor) and not value.is_leaf)
    return deepcopy(module, {id(value): value.detach().clone() for value in computed})


def _output_of(channels: int, declared: Any, activation: str | None) -> Output:
    if channels > _MOST_CHANNELS:
        raise InputError(f"The network has {channels} outputs; the limit is {_MOST_CHANNELS}.")
    if declared == "auto":
        declared = activation or ("sigmoid" if channels == 1 else "softmax")
    if activation not in (None, declared):
        raise InputError(f"output is {declared}, but the network ends in a {activation}.")
    if declared == "softmax" and channels == 1:
        raise InputError("A softmax over one channel is always 1: set output to sigmoid.")
    return Output(declared, channels)


def _check_layer_name(module: nn.Module, name: str | None) -> None:
    names = [name for name, _ in module.named_modules() if name]
    if name is not None and name not in names:
        nearest = ", ".join(get_close_matches(name, names, cutoff=0))
        raise InputError(f"features is {name!r}, which the network lacks. The nearest: {nearest}.")


def _pad(batch: Tensor, size: tuple[int, ...]) -> Tensor:
    missing = [whole - have for whole, have in zip(size, batch.shape[2:], strict=True)]
    widths = [width for amount in reversed(missing) for width in (0, amount)]
    return functional.pad(batch, widths) if any(missing) else batch

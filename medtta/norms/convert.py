"""Finding a network's norm layers, swapping them, and watching what enters them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm

from medtta.norms.base import InstanceNorm, groups_of, is_norm
from medtta.norms.iabn import IABN
from medtta.norms.moments import Moments


def norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if is_norm(layer)}


def batch_norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that keep source statistics."""
    return {name: layer for name, layer in norm_layers(module).items() if groups_of(layer) is None}


def watched_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Those whose input's statistics show a shift: the norm layers, or else the convolutions."""
    convolutions = {n: x for n, x in module.named_modules() if isinstance(x, _ConvNd)}
    return norm_layers(module) or dict(convolutions)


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


@contextmanager
def recording(layers: dict[str, nn.Module]) -> Iterator[dict[str, Moments]]:
    """Yield a dict that each forward pass fills with the per-sample moments entering `layers`."""
    seen: dict[str, Moments] = {}

    def record(name: str, _: nn.Module, args: tuple[Tensor], kwargs: dict[str, Tensor]) -> None:
        seen[name] = Moments.of_samples((*args, *kwargs.values())[0])

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = partial(record, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield seen


def mixes_windows(module: nn.Module) -> bool:
    """Batch norm without running statistics uses the batch's, even in eval mode."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return any(isinstance(one, kinds) and one.running_mean is None for one in module.modules())

"""Finding a network's norm layers, swapping them, and watching what enters them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from medtta.norms.base import InstanceNorm, copy_affine, groups_of, is_norm
from medtta.norms.iabn import IABN
from medtta.norms.moments import Moments


def norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if is_norm(layer)}


def batch_norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that keep source statistics."""
    return {name: layer for name, layer in norm_layers(module).items() if groups_of(layer) is None}


def replace_layers(module: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
    """Swap layers in place, under every name that each goes by."""
    by_layer = {module.get_submodule(name): new for name, new in replacements.items()}
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if layer in by_layer:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, by_layer[layer])


def with_iabn(module: nn.Module, alpha: float = 4.0) -> nn.Module:
    """Swap every batch norm for IABN, in place. The state dict keeps its keys."""
    layers = batch_norm_layers(module)
    replace_layers(module, {n: IABN.from_layer(old, alpha=alpha) for n, old in layers.items()})
    return module


def with_own_instance_norm(module: nn.Module) -> None:
    """Swap torch's instance norm for its equal, which can adapt."""
    replacements: dict[str, nn.Module] = {}
    for name, layer in norm_layers(module).items():
        if isinstance(layer, _InstanceNorm) and layer.running_mean is None:
            replacements[name] = InstanceNorm(layer.num_features, layer.eps)
            copy_affine(layer, replacements[name])
    replace_layers(module, replacements)


@contextmanager
def recording(layers: dict[str, nn.Module]) -> Iterator[dict[str, Moments]]:
    """Yield a dict that each forward pass fills with the per-sample moments entering `layers`."""
    seen: dict[str, Moments] = {}

    def record(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[name] = Moments.of_samples(inputs[0])

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        yield seen

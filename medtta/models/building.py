"""Building a network from the name of its class and its arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.user_code import importing_beside, resolve

NO_DOWNLOAD = {"encoder_weights": None, "pretrained": False}
# What older bundles and scripts pass to MONAI's networks, and its present name, if it has one.
RETIRED = {"img_size": None, "dimensions": "spatial_dims", "pos_embed": "proj_type"}


def build_network(spec: ModelSpec, *, pretrained: bool = False) -> nn.Module:
    """An untrained network. It fetches encoder weights only if `pretrained` and `args` ask."""
    with importing_beside(spec.class_file):
        constructor = _constructor(spec)
        accepted = inspect.signature(constructor).parameters
        no_download = {key: value for key, value in NO_DOWNLOAD.items() if key in accepted}
        given = dict(spec.args)
        if constructor.__module__.startswith("monai."):
            for old in (RETIRED.keys() & given.keys()) - accepted.keys():
                value = given.pop(old)
                given |= {new: value} if (new := RETIRED[old]) else {}
        arguments = no_download | given if pretrained else given | no_download
        try:
            network = constructor(**arguments)
        except Exception as error:
            raise InputError(
                f"{spec.path}: {spec.class_name} cannot be built from its arguments "
                f"({type(error).__name__}: {error}). Check `args` under `model`."
            ) from error
    if not isinstance(network, nn.Module):
        raise InputError(
            f"{spec.class_name}: gave a {type(network).__name__}, not a torch.nn.Module. "
            "Name the network's class under `model`."
        )
    return network


def _constructor(spec: ModelSpec) -> Callable[..., Any]:
    name = str(spec.class_name)
    if spec.class_file and not spec.class_file.is_file():
        raise InputError(f"{spec.class_file}: no such file. Check `class` under `model`.")
    try:
        found = resolve(name)
    except Exception as error:
        raise InputError(
            f"`class: {name}` cannot be imported ({type(error).__name__}: {error}). Write it in "
            "full, as monai.networks.nets.UNet, or as networks.py:MyNet for a file of your own."
        ) from error
    is_network = isinstance(found, type) and issubclass(found, nn.Module)
    # Calling any installed function with a config's arguments would be running its code.
    if is_network or (callable(found) and (spec.class_file or spec.trust)):
        return found
    raise InputError(
        f"`class: {name}` is not a torch.nn.Module class. If it is a function that builds the "
        "network, set `trust: true` under `model`."
    )

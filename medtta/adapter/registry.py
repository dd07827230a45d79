"""Finding a method by its name, and making an adapter of it: `medtta.adapt`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from medtta.adapter.base import Adapter, Conditions
from medtta.adapter.calibration import Calibration
from medtta.errors import InputError
from medtta.methods.auto.method import Auto
from medtta.methods.bn import BN
from medtta.methods.cotta import CoTTA
from medtta.methods.eata import EATA
from medtta.methods.eta import ETA
from medtta.methods.grata import GraTa
from medtta.methods.harmonize import Harmonize
from medtta.methods.histogram import Histogram
from medtta.methods.intent import InTEnt
from medtta.methods.lame import LAME
from medtta.methods.note import NOTE
from medtta.methods.pl import PL
from medtta.methods.sar import SAR
from medtta.methods.shot import SHOT
from medtta.methods.source import Source
from medtta.methods.t3a import T3A
from medtta.methods.tent import Tent
from medtta.methods.tsd import TSD
from medtta.methods.ttn import TTNAdapter
from medtta.methods.vptta import VPTTA
from medtta.models.network import Network, weights_hash

METHODS: dict[str, type[Adapter[Any]]] = {
    "source": Source,
    "bn": BN,
    "tent": Tent,
    "tsd": TSD,
    "note": NOTE,
    "ttn": TTNAdapter,
    "cotta": CoTTA,
    "pl": PL,
    "shot": SHOT,
    "t3a": T3A,
    "eta": ETA,
    "eata": EATA,
    "sar": SAR,
    "lame": LAME,
    "vptta": VPTTA,
    "grata": GraTa,
    "intent": InTEnt,
    "histogram": Histogram,
    "harmonize": Harmonize,
    "auto": Auto,
}


def method_class(name: str) -> type[Adapter[Any]]:
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. The methods are: {', '.join(METHODS)}.")
    return METHODS[name]


@torch.inference_mode(False)
def adapt(
    network: nn.Module,
    method: str | type[Adapter[Any]] = "auto",
    *,
    calibration: str | Path | Calibration | None = None,
    output: str = "auto",
    output_key: str | int | None = None,
    features: str | None = None,
    patch: Sequence[int] | None = None,
    context: int = 0,
    precision: str = "auto",
    device: str | torch.device | None = None,
    seed: int = 0,
    **settings: Any,
) -> Adapter[Any]:
    """Wrap a copy of `network` so that it adapts as it predicts. The original never changes.

    Args:
        method: a name that `medtta methods` lists, or your own subclass of Adapter.
        calibration: the file that `medtta calibrate` wrote for these weights.
        output: "softmax" or "sigmoid". By default, one channel or a sigmoid head means sigmoid;
            a multi-label network that returns logits must say "sigmoid".
        output_key: the segmentation's entry, where the network returns a tuple, list or dict.
        features: the name of the module whose input is the feature map.
        patch: the size of a sliding window, (h, w) or (d, h, w).
        context: how many slices on either side a 2.5D network takes as channels.
        precision: "fp32", "bf16", or "auto" for bfloat16 where the hardware has it natively.
        device: by default, CUDA where present.
        settings: the method's own, such as `lr`. A misspelt one is an error.
    """
    kind = method_class(method) if isinstance(method, str) else method
    name = method if isinstance(method, str) else method.__name__
    parsed = kind.parse_settings(settings, name)
    view = Network(network, output, output_key, features, precision, device)
    weights = weights_hash(network)
    measured = _calibration_for(weights, calibration)
    wanted = measured.only(kind.wanted_calibration(parsed), view.device)
    return kind(name, view, parsed, Conditions(wanted, weights, patch, context, seed))


def _calibration_for(weights: str, given: str | Path | Calibration | None) -> Calibration:
    if given is None:
        return Calibration()
    calibration = given if isinstance(given, Calibration) else Calibration.load(given)
    if calibration.parts and calibration.weights_hash != weights:
        origin = "The calibration" if isinstance(given, Calibration) else f"{given}: it"
        raise InputError(
            f"{origin} was made for other weights ({calibration.weights_hash[:12]}, not "
            f"{weights[:12]}). Run `medtta calibrate` with this checkpoint."
        )
    return calibration

"""Giving a network the norm layers that a method asks for."""

from typing import Literal

from torch import nn

from medtta.adapter.calibration import Calibration
from medtta.errors import InputError
from medtta.norms import (
    IABN,
    TTN,
    BatchStatistics,
    Blend,
    Moments,
    batch_norm_layers,
    groups_of,
    norm_layers,
    replace_layers,
)

NormChoice = Literal["source", "batch", "iabn", "ttn"]

PARTS_FOR_NORM: dict[NormChoice, frozenset[str]] = {
    "source": frozenset(),
    "batch": frozenset(),
    "iabn": frozenset({"statistics"}),
    "ttn": frozenset({"statistics", "ttn"}),
}
GET_CALIBRATION = "Add `source` to the config, or pass the file that `medtta calibrate` writes."

_FIXED_TTN_ALPHA = 0.3
_FIXED_TTN_ALPHA_PER_SAMPLE = 0.9
_PAPER_IABN_ALPHA = 4.0
_MEASURED_IABN_ALPHA = 1.25
# Instance and group norm were trained on each sample's own statistics, and can stray only a little.
_PER_SAMPLE_IABN_ALPHA = 0.25


def use_batch_statistics(module: nn.Module) -> bool:
    """Instance and group norm already use the input's statistics. Returns whether any changed."""
    layers = batch_norm_layers(module)
    replace_layers(module, {name: BatchStatistics.from_layer(old) for name, old in layers.items()})
    return bool(layers)


def use_blends(module: nn.Module, method: str) -> list[Blend]:
    require_batch_norm(module, method)
    blends = {name: Blend.from_layer(old) for name, old in batch_norm_layers(module).items()}
    replace_layers(module, blends)
    return list(blends.values())


def use_ttn(module: nn.Module, calibration: Calibration, alpha: float | None = None) -> list[str]:
    """Take the calibration's α unless one is given. Returns notes for the user."""
    learnt = calibration["ttn"] if alpha is None and "ttn" in calibration else {}
    layers, fixed = {}, set()
    for name, (old, source) in layers_with_source(module, calibration, "TTN").items():
        default = _FIXED_TTN_ALPHA if groups_of(old) is None else _FIXED_TTN_ALPHA_PER_SAMPLE
        fixed.add(default)
        share = learnt.get(name, default if alpha is None else alpha)
        layers[name] = TTN.from_layer(old, source, alpha=share).requires_grad_(False)
    if alpha is not None and all(alpha == (ttn.groups is not None) for ttn in layers.values()):
        raise InputError(f"TTN with alpha {alpha:g} is this network unchanged. Choose another.")
    replace_layers(module, layers)
    if learnt or alpha is not None:
        return []
    values = " and ".join(map(str, sorted(fixed)))
    return [f"TTN's α is fixed at {values}; labelled source scans would let it be learnt."]


def use_iabn(
    module: nn.Module,
    calibration: Calibration,
    thresholds: str = "auto",
    alpha: float | None = None,
) -> list[str]:
    """Returns notes for the user. Layers that were trained as IABN keep their thresholds."""
    calibrated = "statistics" in calibration
    if thresholds == "measured" and not calibrated:
        raise InputError(f"IABN's measured thresholds need source images. {GET_CALIBRATION}")
    layers, guessed = {}, False
    for name, (old, source) in layers_with_source(module, calibration, "IABN").items():
        trained = isinstance(old, IABN)
        # The paper's thresholds are so narrow on large maps that IABN is nearly instance norm,
        # which suits a layer that was trained that way and no other.
        wants_measured = thresholds == "auto" and not trained and groups_of(old) is None
        measured = calibrated and (wants_measured or thresholds == "measured")
        guessed |= wants_measured and not calibrated
        unmeasured = _PAPER_IABN_ALPHA if groups_of(old) is None else _PER_SAMPLE_IABN_ALPHA
        default = _MEASURED_IABN_ALPHA if measured else getattr(old, "alpha", unmeasured)
        width = float(default) if alpha is None else alpha
        layers[name] = IABN.from_layer(old, source, alpha=width).requires_grad_(False)
        if measured and (statistics := calibration.layer(name)):
            layers[name].use_spread(*statistics.slice_spread)
    replace_layers(module, layers)
    note = "IABN uses the paper's thresholds, which are narrow; source images would give better."
    return [note] if guessed else []


def trained_with_iabn(module: nn.Module) -> bool:
    return all(isinstance(layer, IABN) for layer in norm_layers(module).values())


def layers_with_source(
    module: nn.Module, calibration: Calibration, method: str
) -> dict[str, tuple[nn.Module, Moments]]:
    """Each norm layer whose source statistics are known: its own, or else the calibration's."""
    found = {}
    for name, layer in norm_layers(module).items():
        measured = calibration.layer(name)
        if "statistics" in calibration and not measured:
            continue  # the network never runs it
        if groups_of(layer) is None:
            found[name] = layer, Moments(*map(layer.get_buffer, ("running_mean", "running_var")))
        elif measured:
            found[name] = layer, measured.pooled
    if not norm_layers(module):
        raise InputError(
            f"{method} needs instance norm, group norm, or batch norm with running statistics; "
            "this network has none."
        )
    if not found:
        raise InputError(
            f"{method} needs source statistics, which this network's instance or group norm does "
            f"not keep. {GET_CALIBRATION}"
        )
    return found


def require_batch_norm(module: nn.Module, method: str) -> None:
    if not batch_norm_layers(module):
        raise InputError(
            f"{method} changes batch norm's statistics, and this network has no batch norm with "
            "running statistics, so it would equal source. Use tsd or auto instead."
        )

"""Where a network runs, and in what precision."""

import torch

from medtta.errors import InputError

_CPU_VOXELS = 2**19  # eight slices of 256 by 256; larger batches only miss the caches
_USUAL_OUTPUTS = 8  # with more, the logits themselves are what fills the caches
_BYTES_PER_VOXEL = 2048  # an estimate of a 3D nnU-Net's activations


def choose_device(requested: str | torch.device | None) -> torch.device:
    """The device as its tensors name it: `cuda` never equals their `cuda:0`."""
    if requested is None or requested == "auto":
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(requested)
    except RuntimeError as error:
        raise InputError(f"device is {requested!r}; expected cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(
            f"device is {requested!r}, for which torch lacks operations that medtta uses, such as "
            "the statistics of its norm layers. Choose cpu, cuda or cuda:N."
        )
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {requested!r}, but torch finds {torch.cuda.device_count()} GPUs."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def voxels_at_once(device: torch.device, outputs: int) -> int:
    """How large a batch may be where its size changes no mask."""
    if device.type != "cuda":
        return _CPU_VOXELS * _USUAL_OUTPUTS // max(outputs, _USUAL_OUTPUTS)
    # By the total, since what is free varies, and a resumed run must cut the same batches.
    return torch.cuda.get_device_properties(device).total_memory // 2 // _BYTES_PER_VOXEL


def uses_bfloat16(precision: str) -> bool:
    """Only on request: its rounding has moved a single scan by 9 Dice points."""
    if precision not in ("auto", "fp32", "bf16"):
        raise InputError(f"precision is {precision!r}; expected auto, fp32 or bf16.")
    return precision == "bf16"

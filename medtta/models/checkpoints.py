"""Reading checkpoint files without running their code, and writing those of `medtta train`."""

import argparse
import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from medtta.atomic import written_whole
from medtta.errors import InputError

FORMAT_VERSION = 1
RECORD_KEY = "medtta"
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
GIVE_THE_NETWORK = (
    "Adapting needs the layers themselves: give the network's `class` and `args` under `model`, "
    "and let `path` name its `state_dict()` as saved by `torch.save`."
)

_EXPORTS = {
    ".onnx": "an ONNX graph",
    ".pt2": "a torch.export archive",
    **dict.fromkeys([".engine", ".plan", ".trt"], "a TensorRT engine"),
    **dict.fromkeys([".keras", ".h5", ".hdf5", ".pb", ".tflite"], "a TensorFlow or Keras model"),
}


@dataclass(frozen=True)
class Checkpoint:
    """What a file holds, and the IABN threshold if `medtta train` trained it with IABN."""

    path: Path
    content: Any
    iabn_alpha: float | None = None


def read_checkpoint(path: Path, *, trust: bool = False) -> Checkpoint:
    """Read a safetensors or `torch.save` file. Only `trust` allows full unpickling."""
    refuse_exports(path)
    if "constants.pkl" in _archived(path) and not trust:
        raise InputError(
            f"{path}: is TorchScript, which cannot be adapted. {GIVE_THE_NETWORK} "
            "With `trust: true` as well, the weights can come from this file."
        )
    try:
        content = _read_safetensors(path) if _is_safetensors(path) else _unpickle(path, trust)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{path}: cannot be read as a checkpoint ({_first_sentence(error)}). Check that the "
            "file was copied whole, and that it holds `network.state_dict()` as saved by "
            "`torch.save` or safetensors."
        ) from error
    record = content.get(RECORD_KEY) if isinstance(content, dict) else None
    if not isinstance(record, str):
        return Checkpoint(path, content)
    fields = json.loads(record)
    if fields["version"] > FORMAT_VERSION:
        raise InputError(f"{path}: was written by a newer medtta. Upgrade medtta to load it.")
    return Checkpoint(path, content, fields["iabn_alpha"])


def refuse_exports(path: Path) -> None:
    """Graphs that were exported for inference, which no other setting could make load."""
    exported = _archived(path) & {"archive_format", "serialized_exported_program.json"}
    kind = _EXPORTS.get(".pt2" if exported else path.suffix.lower())
    # `torch.save` writes under any name.
    if kind and (exported or not _is_from_torch_save(path)):
        raise InputError(f"{path}: is {kind}, which cannot be adapted. {GIVE_THE_NETWORK}")


def _is_from_torch_save(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == pickle.PROTO + b"\x02" or "data.pkl" in _archived(path)


def _archived(path: Path) -> set[str]:
    """The names inside a zip file, as torch writes them; none for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.rpartition("/")[2] for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile):
        return set()


def write_checkpoint(network: nn.Module, path: Path, *, iabn_alpha: float | None = None) -> None:
    """Save the weights as safetensors, or with `torch.save` under any other extension."""
    record = {RECORD_KEY: json.dumps({"version": FORMAT_VERSION, "iabn_alpha": iabn_alpha})}
    weights = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in network.state_dict().items()
    }
    with written_whole(path) as scratch:
        if _is_safetensors(path):
            scratch.write_bytes(safetensors.torch.save(weights, metadata=record))
        else:
            with scratch.open("wb") as file:
                torch.save({"state_dict": weights, **record}, file)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
    return metadata | safetensors.torch.load_file(path)


def _unpickle(path: Path, trust: bool) -> Any:
    if trust:
        return torch.load(path, map_location="cpu", weights_only=False)
    try:
        with torch.serialization.safe_globals(_plain_data_types()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path}: holds {f'a pickled {refused[1]}' if refused else 'more than plain weights'}"
            ", and unpickling it could run any code. If it is a checkpoint whose origin you "
            "trust, set `trust: true` under `model`; or save `network.state_dict()` alone."
        ) from error


def _plain_data_types() -> list[Any]:
    """Inert values that training scripts save beside the weights, such as the best Dice."""
    scalar, array = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    return [
        argparse.Namespace,
        (PosixPath, "pathlib.PosixPath"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + "efd"},
        *[(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")],
        *[(array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")],
    ]


def _first_sentence(error: Exception) -> str:
    return re.split(r"\.\s|\n", str(error))[0] or type(error).__name__

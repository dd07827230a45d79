"""Writing a network so that it loads on another machine, with nothing that it does not need.

What is left out, such as a checkpoint's other entries, may name the training patients.
"""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from medtta.commissioning.export.bundle_files import write_bundle
from medtta.commissioning.export.code_files import copy_code, copy_modules, refuse_main
from medtta.config.model import ModelSpec
from medtta.models import hugging_face
from medtta.models.bundles.bundle import METADATA, Bundle
from medtta.models.checkpoints import read_checkpoint, write_checkpoint
from medtta.models.loading import load_model, smp_spec
from medtta.models.nnunet.folder import results_folder
from medtta.user_code import sources

_UNPICKLING = """from pathlib import Path

import torch


def network():
    return torch.load(Path(__file__).with_name("network.pt"), "cpu", weights_only=False)
"""


def write_model(
    spec: ModelSpec, network: nn.Module, folder: Path, name: str = "model"
) -> dict[str, Any]:
    """Write `<name>/` or `<name>.<suffix>`, and return the config's `model`, from `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    path, own_class = Path(name), {}
    if nnunet := results_folder(spec):
        from medtta.commissioning.export.nnunet_files import write_nnunet

        write_nnunet(nnunet, network, folder / path)
    elif (spec.path / METADATA).is_file():
        write_bundle(Bundle(spec), network, folder / path)
    elif hugging_face.is_folder(spec):
        hugging_face.save(network, spec.path, folder / path)
    elif spec.class_name or spec.path.is_dir():
        spec, path = smp_spec(spec) if spec.path.is_dir() else spec, Path(f"{name}.safetensors")
        alpha = read_checkpoint(spec.path, trust=spec.trust).iabn_alpha
        write_checkpoint(network, folder / path, iabn_alpha=alpha)
    else:
        return _stated(spec) | _write_pickled(spec, network, folder, name)
    if spec.class_name:
        own_class["class"] = copy_code(spec.class_name, folder, "network")
    return _stated(spec) | own_class | {"path": str(path)}


def _stated(spec: ModelSpec) -> dict[str, Any]:
    left_out = {"folds", "weights_key", "trainer"}
    return spec.model_dump(mode="json", exclude=left_out, exclude_defaults=True)


def _write_pickled(spec: ModelSpec, network: nn.Module, folder: Path, name: str) -> dict[str, str]:
    """A pickle only names its classes, so the user's own go with it."""
    fresh = load_model(spec).network  # Its classes are those that pickle finds by their names.
    fresh.load_state_dict(network.state_dict())
    _drop_notes(fresh)
    torch.save(fresh, file := folder / f"{name}.pt")
    code: list[Path] = []
    for used in sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)):
        module, _, kind = used.rpartition(".")
        refuse_main(module, f"{spec.path}: its {kind}")
        code += sources(module, as_script=False)
    if not code:
        return {"path": file.name}
    copy_modules(dict.fromkeys(code), target := folder / "code" / "network")
    file.replace(target / "network.pt")
    (target / "medtta_unpickle.py").write_text(_UNPICKLING)
    write_checkpoint(network, folder / f"{name}.safetensors")
    return {"path": f"{name}.safetensors", "class": "code/network/medtta_unpickle.py:network"}


def _drop_notes(network: nn.Module) -> None:
    """Remove text that a script hung on the network, and that none of its code mentions."""
    read = set(vars(nn.Module()))
    for kind in {kind for layer in network.modules() for kind in type(layer).__mro__}:
        with suppress(OSError, TypeError):
            read.update(re.findall(r"\w+", inspect.getsource(kind)))
        for file in sources(kind.__module__):
            read.update(re.findall(r"\w+", file.read_text(errors="replace")))
    for layer in network.modules():
        for key, value in list(vars(layer).items()):
            if key not in read and _holds_text(value):
                del vars(layer)[key]


def _holds_text(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_text, value.items()))
    if isinstance(value, list | tuple | set):
        return any(map(_holds_text, value))
    return isinstance(value, str | Path)

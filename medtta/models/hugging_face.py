"""Folders that the transformers library saved for semantic segmentation, such as SegFormer's."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.loaded import LoadedModel, read_description
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.preprocess import Preprocess

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_BILINEAR = 2  # Pillow's number for it


class Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Tensor:
        return self.model(pixel_values=batch).logits


def is_folder(spec: ModelSpec) -> bool:
    file = spec.path / CONFIG
    return spec.class_name is None and file.is_file() and "model_type" in read_description(file)


def files(folder: Path) -> tuple[Path, ...]:
    weights = sorted(folder.glob("model*.safetensors"))
    # transformers passes over files such as model_best.safetensors.
    if not any(re.fullmatch(r"model(-\d+-of-\d+)?", file.stem) for file in weights):
        weights = [*folder.glob("pytorch_model.bin")]
    return (folder / CONFIG, *folder.glob(PROCESSOR), *(weights or [folder / "model.safetensors"]))


def load(spec: ModelSpec, own_preprocess: bool) -> LoadedModel:
    folder = spec.path
    if find_spec("transformers") is None:
        raise InputError(f"{folder}: needs transformers. Install medtta's `huggingface` extra.")
    if spec.args or spec.weights_key:
        raise InputError(f"{folder}: is built from its {CONFIG}. Remove `args` and `weights_key`.")
    if (folder / "adapter_config.json").is_file():
        raise InputError(
            f"{folder}: holds a fine-tuning adapter, such as LoRA, beside the base weights. "
            "Merge the two with `merge_and_unload`, and save that model in a folder of its own."
        )
    from transformers import AutoModelForSemanticSegmentation

    try:
        model, found = AutoModelForSemanticSegmentation.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise InputError(
            f"{folder}: transformers cannot load it for semantic segmentation "
            f"({str(error).splitlines()[0]}). Give a folder that such a model's "
            "`save_pretrained` wrote."
        ) from error
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{folder}: lacks {len(missing)} of the network's weights, such as {missing[0]}, "
            "which would be random. Give a model that was trained for segmentation."
        )
    # Spare heads do no harm, but one more of a numbered layer means another architecture.
    layers = {re.sub(r"\d+", "", name) for name in model.state_dict()}
    if extra := sorted(n for n in found["unexpected_keys"] if re.sub(r"\d+", "", n) in layers):
        raise InputError(
            f"{folder}: has weights for layers that its {CONFIG} leaves out, such as {extra[0]}. "
            f"Restore the {CONFIG} that was saved with them."
        )
    processor = read_description(folder / PROCESSOR) if (folder / PROCESSOR).is_file() else {}
    names = [name for _, name in sorted(model.config.id2label.items())]
    # Such a model was trained without its background, and channel 0 stands for label 1.
    reduced = processor.get("do_reduce_labels", processor.get("reduce_labels"))
    labels = range(first := int(bool(reduced) or len(names) == 1), first + len(names))
    described = not spec.output_labels
    return LoadedModel(
        Logits(model),
        files(folder),
        options={"output": "softmax"} if len(names) > 1 and described else {},
        preprocess=_preprocess(processor, folder, model) if own_preprocess and processor else None,
        classes={n: name for n, name in zip(labels, names, strict=True) if n and described} or None,
        channel_labels=ChannelLabels(tuple(labels)) if reduced and described else None,
    )


def save(network: Any, original: Path, folder: Path) -> None:
    """Without the text that a training script added to the settings, such as its list of cases."""
    network.model.save_pretrained(folder)
    kind = type(network.model.config)
    known = {*kind().to_dict(), "image_processor_type", "feature_extractor_type"}
    known.discard("_name_or_path")
    for file in (folder / CONFIG, *original.glob(PROCESSOR)):
        settings = read_description(file)
        kept = {key: settings[key] for key in settings if key in known or _is_number(settings[key])}
        (folder / file.name).write_text(json.dumps(kept, indent=2))


def _is_number(value: object) -> bool:
    """Or is made of numbers, as a size is."""
    if isinstance(value, dict):
        is_size = all(re.search("height|width|edge", key) for key in value)
        return is_size and _is_number(list(value.values()))
    return all(map(_is_number, value)) if isinstance(value, list) else not isinstance(value, str)


def _preprocess(processor: dict[str, Any], folder: Path, model: Any) -> Preprocess:
    """For pictures. A volume also needs the orientation and units that only its user knows."""
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    size = processor.get("size", 512)
    size = [size.get("height"), size.get("width")] if isinstance(size, dict) else [size, size]
    smooth = processor.get("resample", _BILINEAR) == _BILINEAR
    if not (str(kind).startswith("Segformer") and smooth and all(size)):
        raise InputError(
            f"{folder / PROCESSOR}: medtta repeats only SegFormer's bilinear resizing. "
            "Give the config a `preprocess`."
        )
    steps: list[Any] = []
    if processor.get("do_rescale", True):
        steps.append({"mean": 0, "std": 1 / processor.get("rescale_factor", 1 / 255)})
    if processor.get("do_normalize", True):
        steps.append({"mean": processor.get("image_mean"), "std": processor.get("image_std")})
    return Preprocess.parse(
        {
            "colour": {1: "grey", 3: "rgb"}.get(model.config.num_channels),
            "intensity": steps,
            "size": size if processor.get("do_resize", True) else None,
            "antialias": True,
        }
    )

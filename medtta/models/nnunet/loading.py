"""Building an nnU-Net from its plans, without unpickling its checkpoints."""

import copy
import inspect
import logging
import pydoc
from typing import Any

from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.checkpoints import Checkpoint, read_checkpoint
from medtta.models.loaded import LoadedModel, read_description
from medtta.models.nnunet.averaging import Ensemble, Mirrored
from medtta.models.nnunet.folder import ResultsFolder
from medtta.models.nnunet.preprocessing import PlannedPreprocess
from medtta.models.weights import load_weights

log = logging.getLogger(__name__)

READER_ORIENTATIONS = {
    "SimpleITKIO": None,
    "NibabelIO": None,
    "NaturalImage2DIO": None,
    "SimpleITKIOWithReorient": "RAS",
    "NibabelIOWithReorient": "RAS",
}


def load_nnunet(folder: ResultsFolder, spec: ModelSpec) -> LoadedModel:
    first = read_checkpoint(folder.checkpoints[0], trust=spec.trust)
    try:
        preprocess = _read_plans(folder, first.content["init_args"]["configuration"], spec)
        untrained = _build(preprocess, first)
    except InputError:
        raise
    except Exception as error:  # nnunetv2 reports faulty plans through assertions and key errors.
        raise InputError(
            f"{folder.path}: is not a usable nnU-Net v2 results folder ({error!r}). Check that "
            "plans.json, dataset.json and the checkpoints come from one training."
        ) from error
    members = [_trained(untrained, first)] + [
        _trained(untrained, read_checkpoint(path, trust=spec.trust))
        for path in folder.checkpoints[1:]
    ]
    network = members[0] if len(members) == 1 else Ensemble(members)
    if spec.mirror and (axes := first.content.get("inference_allowed_mirroring_axes")):
        network = Mirrored(network, axes)
    options = {
        "output": "sigmoid" if preprocess.labels.has_regions else "softmax",
        "patch": tuple(preprocess.configuration.patch_size),
    }
    return LoadedModel(network, folder.files, options, preprocess, _classes(preprocess.labels))


def _read_plans(folder: ResultsFolder, name: str, spec: ModelSpec) -> PlannedPreprocess:
    plans = PlansManager(read_description(folder.plans))
    configuration = plans.get_configuration(name)
    if configuration.previous_stage_name:
        raise InputError(
            f"{folder.path}: {name} is a cascade, which medtta cannot run. "
            "Use a 2d, 3d_fullres or 3d_lowres configuration."
        )
    reader = plans.plans["image_reader_writer"]
    if reader not in READER_ORIENTATIONS:
        raise InputError(
            f"{folder.plans}: reads scans through {reader}, whose axis order and spacing medtta "
            f"cannot repeat. Use a model trained through {', '.join(READER_ORIENTATIONS)}."
        )
    orientation = spec.orientation or READER_ORIENTATIONS[reader]
    return PlannedPreprocess(plans, configuration, read_description(folder.dataset), orientation)


def _build(preprocess: PlannedPreprocess, checkpoint: Checkpoint) -> nn.Module:
    configuration = preprocess.configuration
    _check_classes(configuration, checkpoint)
    channels = (preprocess.channels, preprocess.labels.num_segmentation_heads)
    architecture = (
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
    )
    trainer = _custom_trainer(checkpoint)
    if trainer is None:
        return get_network_from_plans(*architecture, *channels, deep_supervision=False)
    build = trainer.build_network_architecture
    if "plans_manager" in inspect.signature(build).parameters:
        return build(preprocess.plans, configuration, *channels, enable_deep_supervision=False)
    return build(*architecture, *channels, enable_deep_supervision=False)


def _check_classes(configuration: ConfigurationManager, checkpoint: Checkpoint) -> None:
    """nnunetv2 calls whatever the plans name, so let them name nothing but torch modules."""
    arguments = configuration.network_arch_init_kwargs
    layers = [arguments[key] for key in configuration.network_arch_init_kwargs_req_import]
    for name in filter(None, [configuration.network_arch_class_name, *layers]):
        found = pydoc.locate(name)
        # nnunetv2 itself searches its own package for an architecture that has moved.
        moved = found is None and name.startswith("dynamic_network_architectures.")
        if not (moved or (isinstance(found, type) and issubclass(found, nn.Module))):
            raise InputError(
                f"{checkpoint.path}: its plans name {name}, which is not an installed "
                "torch.nn.Module class. Install the package that the model was trained with."
            )


def _custom_trainer(checkpoint: Checkpoint) -> Any:
    name = checkpoint.content["trainer_name"]
    if name == "nnUNetTrainer":
        return None
    try:
        return recursive_find_trainer_class_by_name(name)
    except RuntimeError:
        log.warning(
            "%s: its trainer, %s, is not installed, so the network is built from the plans. If "
            "that trainer changes the network, set nnUNet_extTrainer to the trainer's folder.",
            checkpoint.path,
            name,
        )
        return None


def _trained(untrained: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    network = copy.deepcopy(untrained)
    remedy = (
        f"If its trainer, {checkpoint.content.get('trainer_name')}, builds its own network, set "
        "nnUNet_extTrainer to that trainer's folder. Otherwise restore its own plans.json."
    )
    load_weights(network, checkpoint, "network_weights", remedy=remedy)
    return network


def _classes(labels: LabelManager) -> dict[int, str]:
    """A label keeps a region's name only where it is the whole of that region."""
    names = {}
    for name, region in labels.label_dict.items():
        first, *others = region if isinstance(region, list) else [region]
        if not others:
            names[int(first)] = name
    return {int(value): names.get(value, f"label_{value}") for value in labels.foreground_labels}

"""Untrained nnU-Net results folders, laid out as nnunetv2 writes them."""

import json
import pickle

import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

LABELS = {"labels": {"background": 0, "organ": 1, "lesion": 2}}
REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}


def architecture(dimensions):
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": 2,
            "features_per_stage": [4, 8],
            "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
            "kernel_sizes": [[3] * dimensions] * 2,
            "strides": [[1] * dimensions, [2] * dimensions],
            "n_conv_per_stage": [1, 1],
            "n_conv_per_stage_decoder": [1],
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
            "norm_op_kwargs": {"affine": True},
            "dropout_op": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def write_results(
    folder,
    spacing=(1.3, 1.3),
    labels=LABELS,
    folds=(0,),
    reader="SimpleITKIO",
    transpose=(0, 1, 2),
    trainer="nnUNetTrainer",
    channels=1,
    name=None,
    seed=0,
    **changes,
):
    """`changes` are keys of the configuration."""
    usual, patch = ("2d", [16, 24]) if len(spacing) == 2 else ("3d_fullres", [8, 16, 12])
    name = name or usual
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": patch,
        "spacing": spacing,
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [False] * channels,
        "architecture": architecture(len(spacing)),
    }
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        settings = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = settings
    plans = {
        "image_reader_writer": reader,
        "transpose_forward": transpose,
        "transpose_backward": np.argsort(transpose).tolist(),
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(n): {} for n in range(channels)},
        "configurations": {name: configuration | changes},
    }
    folder.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    names = {"channel_names": dict.fromkeys(range(channels), "T2")}
    (folder / "dataset.json").write_text(json.dumps(names | labels))
    torch.manual_seed(seed)
    inputs = channels + 2 * ("previous_stage" in changes)
    for fold in folds:
        heads = 2 if labels is REGIONS else 3
        network = get_network_from_plans(*architecture(len(spacing)).values(), inputs, heads)
        classifier = network.decoder.seg_layers[-1].weight.data
        classifier -= classifier.mean(1, keepdim=True)  # so that every class wins somewhere
        checkpoint = {
            "network_weights": network.state_dict(),
            "_best_ema": np.float32(0.5),
            "init_args": {"configuration": name, "device": torch.device("cpu")},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": (1,),
        }
        (folder / f"fold_{fold}").mkdir()
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    return folder


def write_cascade(dataset, **options):
    """The folders of the first stage and of the second."""
    low, full = (dataset / f"nnUNetTrainer__plans__{name}" for name in ("3d_lowres", "cascade"))
    write_results(low, (3, 2, 2), name="3d_lowres", seed=1, **options)
    write_results(full, (2, 1.3, 1.3), name="cascade", previous_stage="3d_lowres", **options)
    return low, full


def write_postprocessing(folder, *labels):
    """Keep the largest piece of each of these labels or lists of labels. Returns the steps."""
    from nnunetv2.postprocessing import remove_connected_components as module

    function = module.remove_all_but_largest_component_from_segmentation
    steps = [function] * len(labels), [{"labels_or_regions": one} for one in labels]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(steps))
    return steps


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))

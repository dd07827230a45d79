"""Networks of other architectures and losses than the panel's, trained for the stress set."""

from pathlib import Path
from typing import NamedTuple

import torch
from monai import losses
from torch import nn
from torch.nn import functional

from medtta.config.loading import load_config
from medtta.engine.pipeline import Pipeline
from medtta.models.checkpoints import build_network
from medtta.models.loaded import LoadedModel

SOFTMAX = {"to_onehot_y": True, "softmax": True}
LOSSES = {
    "dice+ce": losses.DiceCELoss(include_background=False, batch=True, **SOFTMAX),
    "dice+focal": losses.DiceFocalLoss(batch=True, **SOFTMAX),
    "tversky": losses.TverskyLoss(batch=True, alpha=0.3, beta=0.7, **SOFTMAX),
    "ce": lambda logits, labels: functional.cross_entropy(logits, labels[:, 0].long()),
}
MONAI = "monai.networks.nets"
FLAT = {"spatial_dims": 2, "in_channels": 1}


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class LayerNormUNet(nn.Module):
    """A U-Net that normalises each pixel over its channels, as ConvNeXt and transformers do."""

    def __init__(self, classes, widths=(16, 32, 48, 64)):
        super().__init__()

        def block(inputs, outputs, stride=1):
            first = nn.Conv2d(inputs, outputs, 3, stride, 1), ChannelNorm(outputs), nn.GELU()
            return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GELU())

        pairs = list(zip((1, *widths), widths, strict=False))
        self.down = nn.ModuleList(block(a, b, 2) for a, b in pairs)
        self.up = nn.ModuleList(block(a + b, a) for a, b in pairs[:0:-1])
        self.head = nn.ConvTranspose2d(widths[0], classes, 2, 2)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, functional.interpolate(x, skip.shape[2:])], 1))
        return self.head(x)


class Fresh(NamedTuple):
    organ: str
    source: str
    sites: list[str]
    loss: str
    network: str
    args: dict
    steps: int = 1200
    patch: list[int] | None = None


NETWORKS = {
    "segresnet": Fresh(
        *("prostate", "ucl", ["bidmc", "hk", "runmc_train"], "dice+ce", f"{MONAI}.SegResNet"),
        FLAT | {"out_channels": 2, "init_filters": 8, "blocks_down": [1, 1, 2, 2]},
    ),
    "layer_norm": Fresh(
        *("heart", "dijon_train", ["shanghai_cine", "shanghai_lge"], "dice+ce"),
        *(f"{__file__}:LayerNormUNet", {"classes": 4}, 2000),
    ),
    "attention": Fresh(
        *("prostate", "hk", ["bidmc", "runmc_train", "ucl"], "tversky", f"{MONAI}.AttentionUnet"),
        FLAT | {"out_channels": 2, "channels": [8, 16, 32, 64], "strides": [2, 2, 2]},
        steps=800,
    ),
    "unet_3d": Fresh(
        *("prostate", "runmc_train", ["bidmc", "hk", "ucl"], "dice+focal", f"{MONAI}.UNet"),
        {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "norm": "batch"}
        | {"channels": [8, 16, 32, 64], "strides": [[1, 2, 2], 2, 2], "num_res_units": 1},
        steps=600,
        patch=[16, 128, 128],
    ),
    "linknet": Fresh(
        *("heart", "shanghai_cine", ["dijon_val", "shanghai_lge"], "dice+focal"),
        "segmentation_models_pytorch.Linknet",
        {"encoder_name": "resnet18", "encoder_depth": 4, "in_channels": 1, "classes": 4},
        steps=800,
    ),
    "dynunet": Fresh(
        *("abdomen", "mri", ["ct_train"], "ce", f"{MONAI}.DynUNet"),
        FLAT
        | {"out_channels": 5, "filters": [8, 16, 32, 64], "kernel_size": [3] * 4}
        | {"strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3},
    ),
}


def prepare(name: str, data: Path, folder: Path) -> dict:
    """The study's config, with its network trained unless `folder` holds it already."""
    fresh, path = NETWORKS[name], folder / f"{name}.pt"
    side = 128 if fresh.organ == "prostate" else 112
    config = {
        "model": {"path": path, "class": fresh.network, "args": fresh.args, "patch": fresh.patch},
        "preprocess": {"orientation": "LPS", "layout": "zyx", "intensity": "zscore"}
        | {"size": [side, side]},
        "source": {"train": data / fresh.organ / fresh.source},
        "sites": {site: data / fresh.organ / site for site in fresh.sites},
    }
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(_trained(fresh, load_config(config)).state_dict(), path)
    return config


def _trained(fresh: Fresh, config) -> nn.Module:
    torch.manual_seed(0)
    network = build_network(config.model)
    cases = list(Pipeline(config, LoadedModel(network, (), {})).source_cases())
    depth = fresh.patch[0] if fresh.patch else 1
    stacks = [torch.cat([case.slices, case.targets], 1) for case in cases]
    slabs = [stack[top : top + depth] for stack in stacks for top in range(len(stack) - depth + 1)]
    slabs += [slab for slab in slabs if slab[:, 1].any()]
    network.to(memory_format=torch.channels_last_3d if fresh.patch else torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=fresh.steps)
    for _ in range(fresh.steps):
        drawn = torch.randint(len(slabs), (2 if fresh.patch else 8,))
        batch = torch.stack([_moved(slabs[index]).transpose(0, 1) for index in drawn]).squeeze(2)
        optimizer.zero_grad()
        LOSSES[fresh.loss](network(batch[:, :1]), batch[:, 1:]).backward()
        optimizer.step()
        schedule.step()
    return network.to(memory_format=torch.contiguous_format)


def _moved(slab: torch.Tensor) -> torch.Tensor:
    """An image and its label, as two channels, under one random affine map, gain and noise."""
    matrix = (torch.eye(2, 3) + 0.09 * torch.randn(2, 3)).expand(len(slab), 2, 3)
    grid = functional.affine_grid(matrix, list(slab.shape), align_corners=False)
    image, label = (
        functional.grid_sample(part, grid, mode, "border", align_corners=False)
        for part, mode in zip(slab.split(1, 1), ("bilinear", "nearest"), strict=True)
    )
    image = image * (0.1 * torch.randn(())).exp() + 0.05 * torch.randn_like(image)
    return torch.cat([image, label], 1)

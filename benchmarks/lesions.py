"""A simulated study that tempts an input fit to invent lesions.

The heads have a zero background and small lesions, and the network is trained mostly on slices
with a lesion. Its batch-norm statistics thus differ from a whole scan's even where nothing shifted.
"""

from pathlib import Path

import numpy as np
import torch
import yaml
from monai.losses import DiceCELoss
from monai.networks.nets import BasicUNet
from scipy.ndimage import gaussian_filter

from medtta.data.io.mask import write_image
from medtta.data.io.volume import LPS_TO_RAS, Grid

SHAPE = (24, 64, 64)
NETWORK = {"spatial_dims": 2, "in_channels": 1, "out_channels": 2, "norm": "batch"}
NETWORK["features"] = [8, 8, 16, 32, 32, 8]
SITES = {"train": 16, "same": 12, "healthy": 6, "coil": 6}
STEPS = 600


def head(rng: np.random.Generator, site: str) -> tuple[np.ndarray, np.ndarray]:
    def texture(scale: float) -> np.ndarray:
        values = gaussian_filter(rng.normal(size=SHAPE), (scale / 2, scale, scale))
        return values / values.std()

    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in SHAPE), indexing="ij"), -1)
    depth = np.linalg.norm(position / rng.uniform(0.7, 0.95, 3), axis=-1) + 0.02 * texture(5)
    lesion = np.zeros(SHAPE, bool)
    for _ in range(0 if site == "healthy" else rng.integers(1, 3)):
        centre, radii = rng.uniform(-0.35, 0.35, 3), rng.uniform(0.1, 0.22, 3)
        lesion |= np.linalg.norm((position - centre) / radii, axis=-1) + 0.1 * texture(2) < 1
    cortex = depth + 0.08 * texture(1.5) > 0.8
    ventricles = np.linalg.norm(position / rng.uniform(0.1, 0.3, 3), axis=-1) < 1
    image = 1 + 0.08 * texture(3) + 0.25 * cortex - 0.6 * (ventricles & ~lesion)
    image += rng.uniform(0.25, 0.4) * gaussian_filter(lesion.astype(float), (0, 1, 1))
    image += 0.06 * rng.normal(size=SHAPE)
    if site == "coil":
        image *= np.exp(position[..., 1:] @ rng.normal([0.6, 0], 0.15))
    return (image * (depth < 1)).astype(np.float32), lesion.astype(np.uint8)


def train(heads: list[tuple[np.ndarray, np.ndarray]]) -> BasicUNet:
    images = torch.cat([torch.from_numpy((x - x.mean()) / x.std()) for x, _ in heads])[:, None]
    labels = torch.cat([torch.from_numpy(y) for _, y in heads])[:, None]
    with_lesion = labels.flatten(1).any(1).nonzero()[:, 0]
    torch.manual_seed(0)
    network = BasicUNet(**NETWORK).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    for _ in range(STEPS):
        oversampled = with_lesion[torch.randint(len(with_lesion), (6,))]
        batch = torch.cat([oversampled, torch.randint(len(images), (2,))])
        axes = [axis for axis in (2, 3) if torch.rand(()) < 0.5]
        optimizer.zero_grad()
        loss(network(images[batch].flip(axes)), labels[batch].flip(axes)).backward()
        optimizer.step()
        schedule.step()
    return network


def prepare(folder: Path) -> Path:
    """Write the scans, the trained network and a config, unless they are there already."""
    config = folder / "config.yaml"
    if config.exists():
        return config
    rng, grid = np.random.default_rng(0), Grid(SHAPE[::-1], LPS_TO_RAS @ np.diag([3, 3, 6, 1]))
    heads = {site: [head(rng, site) for _ in range(count)] for site, count in SITES.items()}
    for site, cases in heads.items():
        for number, (image, label) in enumerate(cases):
            write_image(image.T, grid, folder / site / "images" / f"{site}{number:02}.nii.gz")
            write_image(label.T, grid, folder / site / "labels" / f"{site}{number:02}.nii.gz")
    torch.save(train(heads["train"]).state_dict(), folder / "model.pt")
    study = {
        "model": {"path": "model.pt", "class": "monai.networks.nets.BasicUNet", "args": NETWORK},
        "preprocess": {"orientation": "LPS", "layout": "zyx", "intensity": "zscore"},
        "source": {"train": "train"},
        "sites": {site: site for site in SITES if site != "train"},
    }
    config.write_text(yaml.safe_dump(study, sort_keys=False))
    return config

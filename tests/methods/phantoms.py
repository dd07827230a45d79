"""A bright rod in a grey body, and a network that finds it by brightness alone."""

from functools import cache

import torch
from tiny_networks import EXACT
from torch import nn

from medtta.training.calibration import calibrate
from medtta.training.cases import SourceCase

SIZE, SLICES = 32, 8
ROWS, COLUMNS = torch.meshgrid([torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")


def phantom(seed, shading=0.0, slices=SLICES, rod=True):
    """A z-scored scan whose gain changes by exp(2·shading) from side to side, and its label."""
    generator = torch.Generator().manual_seed(seed)
    row, column, radius = torch.rand(3, generator=generator) * 0.1 + torch.tensor([0, -0.45, 0.25])
    label = ((ROWS - row).hypot(COLUMNS - column) < radius * rod).expand(slices, 1, SIZE, SIZE)
    body = ROWS.abs() < 0.85
    image = body * (1 + 0.8 * label + 0.05 * torch.randn(label.shape, generator=generator))
    image = image * (shading * COLUMNS).exp()
    return (image - image.mean()) / image.std(), label


@cache
@torch.no_grad()
def by_brightness():
    """Its second norm layer sees the intensities beyond several levels, as a real network would."""
    levels, head = nn.Conv2d(1, 5, 1), nn.Conv2d(5, 1, 1)
    first, second = nn.BatchNorm2d(1, momentum=1.0), nn.BatchNorm2d(5, momentum=1.0)
    network = nn.Sequential(first, levels, nn.ReLU(), second, head)
    levels.weight.fill_(1)
    levels.bias.copy_(torch.tensor([5, 1, 0, -0.5, -1]))
    network(torch.cat([phantom(seed)[0] for seed in range(100, 106)]))
    head.weight.copy_(torch.tensor([8, 0, 0, 0, 0]).view(1, 5, 1, 1))
    head.bias.fill_(-8 * 1.1)
    return network.eval()


@cache
def calibration():
    cases = [SourceCase(phantom(seed)[0]) for seed in range(100, 106)]
    return calibrate(by_brightness(), cases, ["statistics", "shift"], **EXACT)


def dice(logits, label):
    return float(2 * ((logits > 0) & label).sum() / ((logits > 0).sum() + label.sum()))

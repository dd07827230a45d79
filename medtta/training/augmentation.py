"""Random changes to training examples: of pose and gain, and of all that a scanner can change."""

from collections.abc import Sequence

import torch
from monai import transforms
from torch import Generator, Tensor
from torch.nn import functional

from medtta.dense import shifts

_HIDDEN_CHANNELS = (2, 2, 2)


def plain_augmentation(size: Sequence[int], flips: bool) -> transforms.Compose:
    """Mild changes of pose, gain and noise. In 3D, rotation stays within the slices."""
    both = ("image", "label")
    return transforms.Compose(
        [
            transforms.RandAffined(
                both,
                spatial_size=size,
                prob=0.7,
                rotate_range=(0.25,),
                scale_range=[0.15] * len(size),
                translate_range=[side / 10 for side in size],
                mode=("bilinear", "nearest"),
                padding_mode="border",
                cache_grid=True,
            ),
            transforms.RandFlipd(both, prob=0.5 * flips, spatial_axis=len(size) - 1),
            transforms.RandScaleIntensityd("image", factors=0.1, prob=0.5),
            transforms.RandGaussianNoised("image", prob=0.2, std=0.05),
        ]
    )


def as_by_another_scanner(image: Tensor, generator: Generator, tone: bool) -> Tensor:
    """A (C, ...) example with random shading, gamma and resolution; with `tone`, any contrast."""
    batch = image[None]
    shaded, curved, coarse, toned = torch.rand(4, generator=generator)
    if tone and toned < 0.6:
        batch = _random_tone(batch, generator)
    if shaded < 0.5:
        batch = shifts.bias_field(
            batch, generator, int(torch.randint(3, 8, (), generator=generator))
        )
    if curved < 0.3:
        batch = shifts.gamma(batch, generator)
    if coarse < 0.2:
        batch = shifts.resolution(batch, generator)
    return batch[0]


def _random_tone(batch: Tensor, generator: Generator) -> Tensor:
    """GIN (Ouyang et al. 2022): a blend with the output of a shallow, random convolutional net."""
    planes = batch[0].flatten(1, -3).transpose(0, 1) if batch.dim() == 5 else batch
    for number, width in enumerate((*_HIDDEN_CHANNELS, batch.shape[1])):
        side = 1 + 2 * int(torch.randint(2, (), generator=generator))
        kernel = torch.randn(width, planes.shape[1], side, side, generator=generator)
        planes = functional.leaky_relu(planes) if number else planes
        planes = functional.pad(planes, [side // 2] * 4, mode="replicate")
        planes = functional.conv2d(planes, kernel, torch.randn(width, generator=generator))
    toned = shifts.rescaled(planes.transpose(0, 1).reshape(batch.shape), batch)
    return shifts.rescaled(batch.lerp(toned, torch.rand((), generator=generator)), batch)

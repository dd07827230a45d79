"""Plain supervised training of a source model, with MONAI's losses and transforms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from monai import losses, transforms
from torch import Tensor, nn
from tqdm import trange

from medtta.dense.windows import Slices, windows_for
from medtta.errors import InputError
from medtta.models.network import Network
from medtta.models.outputs import Output
from medtta.source.cases import SourceCase

FOREGROUND_SHARE = 1 / 3


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    lr: float
    flips: bool = False
    seed: int = 0


def train(
    module: nn.Module,
    cases: Sequence[SourceCase],
    recipe: Recipe,
    *,
    patch: Sequence[int] | None = None,
    context: int = 0,
    **network_options: Any,
) -> None:
    """Train `module` in place on labelled cases, with AdamW under a one-cycle schedule."""
    network = Network(module, **network_options)
    examples = _Examples(cases, network.spatial_dims, patch, context)
    _fit(network, examples.batches(recipe), recipe)
    trained = network.module.state_dict()
    module.load_state_dict({name: trained[name] for name in network.original_keys})


def _fit(network: Network, batches: Iterator[tuple[Tensor, Tensor]], recipe: Recipe) -> None:
    network.inspect(next(batches)[0].to(network.device))
    # The view gives every instance norm an affine, but the checkpoint has no place for new ones.
    named = network.module.named_parameters()
    weights = [weight.requires_grad_() for name, weight in named if name in network.original_keys]
    optimiser = torch.optim.AdamW(weights, recipe.lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.lr, recipe.steps)
    task_loss = _task_loss(network.output)
    network.checkpointing = True
    network.module.train()
    network.module.training = False  # Deep supervision would change the output's shape.
    progress = trange(recipe.steps, desc="Training", unit="step", disable=None, leave=False)
    for step, (images, targets) in zip(progress, batches, strict=False):
        loss = task_loss(network(images.to(network.device)), targets.to(network.device))
        if not loss.isfinite():
            raise InputError(f"Training diverged at step {step + 1}. Try a lower learning rate.")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def _task_loss(output: Output) -> nn.Module:
    """Dice plus cross-entropy. With γ = 0, the focal loss is the binary cross-entropy."""
    if output.kind == "softmax":
        return losses.DiceCELoss(False, to_onehot_y=True, softmax=True, batch=True)
    return losses.DiceFocalLoss(sigmoid=True, batch=True, gamma=0.0)


class _Examples:
    """Every window of every case. Cases are read once, then mapped from disk as needed."""

    def __init__(
        self,
        cases: Sequence[SourceCase],
        spatial_dims: int,
        patch: Sequence[int] | None,
        context: int,
    ) -> None:
        self._cases: list[tuple[Slices, Tensor, Tensor]] = []
        self._all: list[tuple[int, Tensor]] = []
        self._with_foreground: list[tuple[int, Tensor]] = []
        self._size = [0] * spatial_dims
        for number, (slices, targets) in enumerate(_mapped(cases)):
            windows = windows_for(slices.shape, spatial_dims, patch, context)
            self._cases.append((windows, slices, targets))
            for index in torch.arange(len(windows)).split(1):
                window = windows.cut(targets, index)
                self._size = list(map(max, self._size, window.shape[2:]))
                self._all.append((number, index))
                if window.any():
                    self._with_foreground.append((number, index))
        if not self._with_foreground:
            raise InputError("Every training label is empty. Check the folder and its `label_map`.")

    def batches(self, recipe: Recipe) -> Iterator[tuple[Tensor, Tensor]]:
        augment = _augmentation(self._size, recipe.flips).set_random_state(recipe.seed)
        while True:
            batch = [augment(self._draw(augment.R)) for _ in range(recipe.batch_size)]
            images, targets = (
                torch.stack([example[key].as_subclass(Tensor) for example in batch])
                for key in ("image", "label")
            )
            yield images, targets.float()

    def _draw(self, random: Any) -> Mapping[str, Tensor]:
        pool = self._with_foreground if random.random() < FOREGROUND_SHARE else self._all
        number, index = pool[random.randint(len(pool))]
        windows, slices, targets = self._cases[number]
        return {"image": windows.inputs(slices, index)[0], "label": windows.cut(targets, index)[0]}


def _mapped(cases: Sequence[SourceCase]) -> list[tuple[Tensor, Tensor]]:
    """Each case's slices and targets, as views of one temporary file.

    The system removes that file with its last view. Windows lets nobody delete it sooner.
    """
    places = []
    with TemporaryFile() as file:
        for case in cases:
            assert case.targets is not None
            for array in (case.slices.numpy(), case.targets.numpy()):
                file.write(bytes(-file.tell() % array.itemsize))
                places.append((file.tell(), array.dtype, array.shape))
                file.write(array.tobytes())
        file.flush()
        whole = np.memmap(file, mode="r+") if places else b""
    views = [torch.from_numpy(np.ndarray(shape, kind, whole, at)) for at, kind, shape in places]
    return list(zip(views[::2], views[1::2], strict=True))


def _augmentation(size: Sequence[int], flips: bool) -> transforms.Compose:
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

"""The config's `model`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
)

from medtta.config.preprocess import Orientation
from medtta.config.validation import Code, ConfigPath, Section, as_list
from medtta.user_code import file_of

Fold = NonNegativeInt | Literal["all"]
Patch = Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]
Label = Annotated[int, Field(ge=0, le=255)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Region = Annotated[tuple[Label, ...], BeforeValidator(as_list), Field(min_length=1)]
Regions = Annotated[tuple[Region, ...], Field(min_length=1)]
Thresholds = Annotated[tuple[Probability, ...], BeforeValidator(as_list)]

SLIDING_OPTIONS = {"overlap", "blend", "sigma_scale", "padding_mode", "cval"}
ADAPTER_OPTIONS = {"output", "output_key", "features", "patch", "context", *SLIDING_OPTIONS}


class MaskSettings(Section):
    """The keys of `model` that `medtta.segment` takes too."""

    output_labels: Regions | None = None
    """The label or labels that each output channel covers."""
    thresholds: Thresholds = ()
    """The probability above which a sigmoid channel is on."""


class ModelSpec(Section):
    """Where a trained network is, how to build it, and how to read its output."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    path: ConfigPath
    """A checkpoint, or an smp, nnU-Net, Hugging Face or MONAI bundle folder."""
    class_name: Code | None = Field(default=None, alias="class")
    """The network's class, as `monai.networks.nets.UNet` or `networks.py:MyNet`."""
    args: dict[str, Any] = {}
    """The keyword arguments of that class."""
    weights_key: str | None = None
    """Where the weights are in the file, such as `ema`, if several sets fit."""
    original: ConfigPath | None = None
    """The same network before `medtta commission` fine-tuned it. `source` then gives the original's
    mask wherever the guard finds no reason to prefer the fine-tuned one."""
    reliance: Literal["low", "medium", "high"] = "low"
    """With `original`: how far the guard relies on the fine-tuned network."""
    trust: bool = False
    """Let the model's files run code."""
    folds: Annotated[tuple[Fold, ...], Field(min_length=1)] | None = None
    """nnU-Net: the folds to average. By default, every finished one."""
    orientation: Orientation | None = None
    """nnU-Net: how the training scans were stored, such as `LPS`."""
    mirror: bool = False
    """nnU-Net: average over the flips that the checkpoint allows."""
    postprocessing: bool = True
    """Apply an nnU-Net's postprocessing.pkl, or all of a MONAI bundle's `postprocessing`."""
    pet: Literal["suv", "stored"] | None = None
    """As `preprocess.pet`, for a model that brings its own preprocessing."""
    trainer: str | None = None
    """nnU-Net: an installed trainer, such as `nnUNetTrainer`, that builds the same network as the
    checkpoint's own."""
    output: Literal["auto", "softmax", "sigmoid"] = "auto"
    """How to read the logits. `auto` follows the network's own activation; for raw logits it is
    sigmoid for one channel, and softmax for several unless they look like sigmoids."""
    output_key: int | str | None = None
    """The segmentation's entry in a tuple, list or dict, as `-1`, `out` or, nested, `out.0`."""
    output_labels: Regions | None = None
    """The label or labels that each output channel covers: `[0, 1, 2]` where the first sigmoid
    channel is the background, or `[[1, 3], [1, 2, 3], 3]` for nested regions."""
    features: str | None = None
    """The name of the module whose input is the last feature map."""
    patch: Patch | None = None
    """The size of a sliding window. By default, the whole slice or volume."""
    overlap: float | None = Field(None, ge=0, le=0.9)
    """The share by which windows overlap, placed as MONAI places them. By default they are
    spread evenly and overlap by at least half, as in nnU-Net."""
    blend: Literal["gaussian", "constant"] | None = None
    """How overlapping windows are weighted. By default, `gaussian`."""
    sigma_scale: float | None = Field(None, gt=0)
    """The Gaussian weights' standard deviation, as a share of the window. By default, 0.125."""
    padding_mode: Literal["constant", "replicate", "reflect", "circular"] | None = None
    """How a scan that is smaller than the window is padded. By default, `constant`."""
    cval: float | None = None
    """What `constant` padding holds. By default, 0."""
    thresholds: Thresholds = ()
    """The probability above which a sigmoid channel is on: one for all, or one for each."""
    context: NonNegativeInt = 0
    """How many slices on either side a 2.5D network takes as channels."""

    @field_validator("folds", mode="before")
    @classmethod
    def _one_fold_is_a_list(cls, folds: object) -> object:
        return [folds] if isinstance(folds, int | str) else folds

    @property
    def class_file(self) -> Path | None:
        return file_of(self.class_name)

    def adapter_options(self) -> dict[str, Any]:
        """The keyword arguments of `medtta.adapt` that this spec changes from their defaults."""
        options = self.model_dump(include=ADAPTER_OPTIONS, exclude_defaults=True)
        labels = self.output_labels
        # A softmax has one label for each channel, and the background among them.
        if labels and ((0,) not in labels or max(map(len, labels)) > 1):
            options.setdefault("output", "sigmoid")
        return options

"""Running a Compose one transform at a time, so that each that moves voxels can be undone."""

from collections.abc import Iterator
from copy import deepcopy
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms as monai
from monai.data import MetaTensor
from torch import Tensor

from medtta.data.io.formats.checks import MOST_VALUES
from medtta.data.io.volume import Shape, Volume
from medtta.data.preprocessing.pipelines.loading import as_loaded, image_key, loaded_by
from medtta.errors import InputError
from medtta.user_code import resolve

_CHOOSERS = (monai.OneOf, monai.RandomOrder, monai.SomeOf)
_STILL = ("monai.transforms.intensity.", "monai.transforms.io.")
_MOVING = ("monai.transforms.spatial.", "monai.transforms.croppad.")
_RECORDED_BUT_STILL = (monai.ToTensord, monai.EnsureTyped)
_NO_INVERSE = monai.Lambda(abs).inv_func
# Off every plane of symmetry, so that any flip or swap of axes takes the mark elsewhere.
_MARK_AT = (0.3, 0.42, 0.36)


class Move(NamedTuple):
    """A transform that moved voxels, and what MONAI recorded for undoing it."""

    step: Any
    key: str | None
    meta: dict[str, Any]
    operations: list[dict[str, Any]]
    earlier_shape: Shape

    def undo(self, maps: Tensor) -> Tensor:
        image = MetaTensor(maps, meta=self.meta, applied_operations=deepcopy(self.operations))
        try:
            undone = _image(self.step.inverse({self.key: image} if self.key else image), self.key)
        except MemoryError:
            raise
        except Exception as error:
            raise _not_invertible(self.step, f"its inverse fails ({error})") from error
        if undone.shape[1:] != self.earlier_shape:
            raise _not_invertible(self.step, "its inverse does not give the earlier shape back")
        return _plain(undone)

    def only_moves_back(self, before: Tensor, after: Tensor) -> bool:
        """A user's inverse may be wrong, or undo a change of intensity and so spoil positions."""
        if type(self.step).__module__.startswith(_MOVING):
            return True
        image = after[0].float()
        level, back = self.undo(torch.stack([torch.full_like(image, 7), image]))
        covered = (level - 7).abs() < 1e-3
        pair = torch.stack([back[covered], before[0][covered]]).float()
        return bool(covered.sum() > 1 and torch.corrcoef(pair)[0, 1] > 0.9)


def steps_of(pipeline: Any) -> Iterator[Any]:
    if isinstance(pipeline, _CHOOSERS) or (
        isinstance(pipeline, monai.RandomizableTrait) and not isinstance(pipeline, monai.Compose)
    ):
        raise InputError(
            f"The pipeline's {_name(pipeline)} is random, so a scan would get another mask each "
            "time. Give the transforms that you use for validation."
        )
    if isinstance(pipeline, monai.Compose):
        for step in pipeline.transforms:
            yield from steps_of(step)
    else:
        yield pipeline


def named_by(reference: str) -> Any:
    """The transforms that `file.py:name` holds, lists, or returns when it is called."""
    try:
        found = resolve(reference)
        found = found() if isfunction(found) else found
    except Exception as error:  # the user's own code
        raise InputError(
            f"`preprocess.monai`: {reference} cannot be loaded ({type(error).__name__}: {error}). "
            "Name a Compose, as in pipeline.py:transforms."
        ) from error
    if not isinstance(found, monai.Transform | list | tuple):
        raise InputError(f"`preprocess.monai`: {reference} is {found!r:.60}. Name a Compose.")
    return found if isinstance(found, monai.Transform) else monai.Compose(found)


def run(pipeline: list[Any], volume: Volume) -> tuple[Tensor, Shape, list[Move]]:
    """The result as (channels, ...), the scan's shape as it was loaded, and the moves between."""
    # A transform changes its own attributes while it inverts, and scans are read on two threads.
    steps, key = deepcopy(pipeline), image_key(pipeline)
    for step in steps:
        if isinstance(step, monai.MapTransform):
            step.allow_missing_keys = True  # such as "label"
        if isinstance(step, monai.LazyTrait):
            step.lazy = False
    data, loaded = as_loaded(steps, volume, key)
    shape, moves = loaded, []
    for step in steps:
        if isinstance(step, monai.LoadImage | monai.LoadImaged):
            data = loaded_by(step, steps, volume, key)
            continue
        before = _image(data, key)
        if isinstance(before, MetaTensor):
            before.applied_operations = []
        _check_size(step, before)
        result = _apply(step, data if type(step).__module__.startswith(_STILL) else deepcopy(data))
        after = _image(result, key)
        move = _recorded(step, key, after, shape)
        if move and before.shape[1:] != shape:
            raise InputError(
                f"the pipeline's {_name(step)} gets an array of {tuple(before.shape)}, whose "
                "first axis is not its channels. Put EnsureChannelFirst before it."
            )
        if move and move.only_moves_back(_plain(before), _plain(after)):
            moves.append(move)
            shape = tuple(after.shape[1:])
        elif _channels_first(after, shape) is None:
            raise _not_invertible(step, f"it turns {tuple(before.shape)} into {tuple(after.shape)}")
        elif not type(step).__module__.startswith(_STILL):
            _check_still(step, data, key, shape)
        data = result
    final = _channels_first(_image(data, key), shape)
    assert final is not None
    return final.float(), loaded, moves


def _check_size(step: Any, image: Any) -> None:
    spacing = getattr(step, "spacing_transform", step)
    if isinstance(spacing, monai.Spacing) and isinstance(image, MetaTensor):
        steps = np.array([float(step) for step in image.pixdim])
        wanted = np.resize(spacing.pixdim, len(steps))
        if image.numel() * np.prod(steps / np.where(wanted > 0, wanted, steps)) > MOST_VALUES:
            raise InputError(
                f"the pipeline's Spacing would give over {MOST_VALUES:,} voxels, the limit. "
                "Check the header's units."
            )


def _apply(step: Any, data: Any) -> Any:
    try:
        return step(data)
    except MemoryError:
        raise
    except KeyError as error:
        raise InputError(
            f"the pipeline's {_name(step)} needs {error}, but only the scan is loaded. "
            "Give the transforms that you use where there is no label."
        ) from error
    except Exception as error:  # the user's own code
        raise InputError(f"the pipeline's {_name(step)} fails: {error}") from error


def _image(data: Any, key: str | None) -> Any:
    image = data.get(key) if key and isinstance(data, dict) else data
    if not isinstance(image, Tensor | np.ndarray):
        raise InputError(
            f"the pipeline gives a {type(image).__name__} where the scan should be. Let every "
            f"transform return one image{f', under the key {key!r}' if key else ''}."
        )
    return image


def _recorded(step: Any, key: str | None, result: Any, shape: Shape) -> Move | None:
    """A Lambda always leaves a record. Its default inverse is idle, and Lambdad ignores its own."""
    idle = isinstance(step, monai.Lambdad) or getattr(step, "inv_func", None) is _NO_INVERSE
    recorded = isinstance(result, MetaTensor) and bool(result.applied_operations)
    invertible = hasattr(step, "inverse") and not isinstance(step, _RECORDED_BUT_STILL)
    if idle or not (recorded and invertible) or type(step).__module__.startswith(_STILL):
        return None
    return Move(step, key, deepcopy(result.meta), result.applied_operations, shape)


def _check_still(step: Any, data: Any, key: str | None, shape: Shape) -> None:
    """Mark one spot dark and then bright: the two results must differ in that same spot."""
    if type(step).__module__.startswith("monai.") and not _may_move(step):
        return
    centre = [int(share * length) for share, length in zip(_MARK_AT, shape, strict=False)]
    spot = (slice(None), *(slice(at, at + 2) for at in centre))
    results = []
    for pick in (torch.min, torch.max):
        image = _channels_first(_image(marked := deepcopy(data), key), shape)
        assert image is not None
        image[spot] = pick(image)
        results.append(_channels_first(_image(_apply(step, marked), key), shape))
    dark, bright = results
    if dark is None or bright is None:
        raise _not_invertible(step, "it changes the image's shape")
    change = (bright.float() - dark.float()).abs().amax(0)
    elsewhere = change.max() > 2 * change[spot[1:]].max()
    if elsewhere and change.max() > (bright.float().max() - bright.float().min()) / 4:
        raise _not_invertible(step, "it moves voxels, and no inverse brings them back")


def _may_move(step: Any) -> bool:
    converts = ("Ensure", "To", "CastTo", "RepeatChannel", "Identity", "Select", "Delete", "Copy")
    return not type(step).__name__.startswith(converts) or "Torch" in type(step).__name__


def _channels_first(image: Any, shape: Shape) -> Tensor | None:
    """A view of an image on a grid of `shape`; None if it is on another."""
    tensor = _plain(image)
    if tensor.shape == shape:
        return tensor[None]
    if tensor.shape[1:] == shape:
        return tensor
    return tensor.movedim(-1, 0) if tensor.shape[:-1] == shape else None


def _plain(image: Any) -> Tensor:
    if isinstance(image, np.ndarray):
        return torch.from_numpy(image if min(image.strides) >= 0 else image.copy())
    return image.as_subclass(Tensor)


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _not_invertible(step: Any, why: str) -> InputError:
    return InputError(
        f"the pipeline's {_name(step)} cannot be undone: {why}. The mask could not return to the "
        "scan's grid, so use one of MONAI's invertible transforms in its place."
    )

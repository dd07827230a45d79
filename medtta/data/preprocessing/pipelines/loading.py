"""Handing a scan to a pipeline as its LoadImage would have.

medtta's reader stands in for MONAI's, so that the pipeline takes every format, with its checks.
"""

from typing import Any

import numpy as np
from monai import transforms as monai
from monai.data import ImageReader, MetaTensor, PILReader
from PIL import Image

from medtta.data.io.volume import Shape, Volume
from medtta.errors import InputError
from medtta.names import folded

_LABEL_WORDS = {"label", "labels", "seg", "segmentation", "mask", "masks", "gt", "target"}
_USUAL_OPTIONS = {
    "as_closest_canonical": False,
    "affine_lps_to_ras": True,
    "index_order": "F",
    "swap_ij": True,
}


def image_key(steps: list[Any]) -> str | None:
    """The scan's key in a pipeline of dictionaries, and None in one of arrays."""
    keyed = [step for step in steps if isinstance(step, monai.MapTransform)]
    if not keyed:
        return None
    loaders = [step for step in keyed if isinstance(step, monai.LoadImaged)] or keyed[:1]
    keys = dict.fromkeys(str(key) for step in loaders for key in step.keys)
    images = [key for key in keys if _LABEL_WORDS.isdisjoint(folded(key).split("_"))]
    if len(images) != 1:
        raise InputError(
            f"The pipeline loads {', '.join(keys)}, and medtta cannot tell which is the scan. "
            'Load it under the one key "image", with its channels as a list of files.'
        )
    return images[0]


def as_loaded(steps: list[Any], volume: Volume, key: str | None) -> tuple[Any, Shape]:
    """What a pipeline without a loader starts from, and the scan's shape as it is loaded."""
    if not (volume.grid.oriented or _is_picture(volume)) and _among(steps, "Orientation"):
        raise InputError(
            "the header has no orientation, so the pipeline's Orientation cannot turn the scan. "
            "Repair the header."
        )
    array, meta = _StandIn(steps, volume).get_data(None)
    shape = tuple(meta["spatial_shape"].tolist())
    if _among(steps, "LoadImage"):
        return MetaTensor(np.zeros(0)), shape
    image: Any = MetaTensor(array.astype(np.float32), meta=meta)
    image = image if _among(steps, "EnsureChannelFirst") else monai.EnsureChannelFirst()(image)
    return {key: image} if key else image, shape


def loaded_by(step: Any, steps: list[Any], volume: Volume, key: str | None) -> Any:
    reader = _StandIn(steps, volume)
    if key:
        return step({key: volume.path}, reader)
    loaded = step(volume.path, reader)
    return loaded if step.image_only else loaded[0]


def is_reversed(steps: list[Any], volume: Volume) -> bool:
    """Whether the loader gives the axes from last to first, as (rows, columns) of a picture."""
    reader = _reader(steps, volume)
    return getattr(reader, "reverse_indexing", False) != isinstance(reader, PILReader)


def _reader(steps: list[Any], volume: Volume) -> Any:
    """The one of MONAI's readers whose options count, if any does."""
    for step in _among(steps, "LoadImage")[:1]:
        loader = getattr(step, "_loader", step)
        readers = loader.readers if loader.auto_select else loader.readers[-1:]
        for part in (step, *readers):
            odd = [k for k, usual in _USUAL_OPTIONS.items() if getattr(part, k, usual) != usual]
            if odd or not type(part).__module__.startswith("monai."):
                raise InputError(
                    f"the pipeline loads with {' and '.join([type(part).__name__, *odd])}, which "
                    "medtta's reader cannot stand in for. Load with a plain LoadImage, and do "
                    "the rest in transforms such as Orientation."
                )
        if not loader.auto_select:
            return readers[0]
        if _is_picture(volume):
            return next(reader for reader in readers if isinstance(reader, PILReader))
    return None


class _StandIn(ImageReader):
    def __init__(self, steps: list[Any], volume: Volume) -> None:
        self._steps, self._volume = steps, volume

    def verify_suffix(self, filename: Any) -> bool:
        return True

    def read(self, data: Any, **options: Any) -> Any:
        return data

    def get_data(self, img: Any) -> tuple[np.ndarray, dict[str, Any]]:
        steps, volume = self._steps, self._volume
        header = volume.grid.nifti_geometry
        flat = _is_picture(volume) or (header is not None and header["dim"][0] == 2)
        channels = volume.array[..., 0] if flat else volume.array
        if converter := getattr(_reader(steps, volume), "converter", None):
            picture = np.asarray(converter(Image.fromarray(channels.T.squeeze())))
            channels = np.atleast_3d(picture).T
        if is_reversed(steps, volume):
            channels = np.moveaxis(channels.T, -1, 0)
        # Files of one channel each are stacked in front, but one file has its channels last.
        firsts = [getattr(s, "adjuster", s) for s in _among(steps, "EnsureChannelFirst")]
        last = volume.colour or any(s.input_channel_dim not in (None, 0) for s in firsts)
        channel_dim: float
        array, channel_dim = (np.moveaxis(channels, 0, -1), -1) if last else (channels, 0)
        if len(channels) == 1:
            array, channel_dim = channels[0], float("nan")
        affine = np.eye(4) if _is_picture(volume) else volume.grid.affine
        return np.array(array), {
            "affine": affine.copy(),
            "original_affine": affine.copy(),
            "spatial_shape": np.array(channels.shape[1:]),
            "original_channel_dim": channel_dim,
            "space": "RAS",
        }


def _is_picture(volume: Volume) -> bool:
    return volume.pictures and volume.grid.shape[2] == 1


def _among(steps: list[Any], name: str) -> list[Any]:
    return [s for s in steps if isinstance(s, getattr(monai, name) | getattr(monai, f"{name}d"))]

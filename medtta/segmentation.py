"""From a scan's files to its mask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from medtta.adapter.base import Adapter
from medtta.data.io.mask import Mask
from medtta.data.io.reading import ScanFiles, read_scan
from medtta.data.preprocessing.legend import warn_of_background
from medtta.data.preprocessing.prepared import Prepared
from medtta.data.preprocessing.preprocess import Preprocess, Preprocessor
from medtta.errors import InputError


@dataclass(frozen=True, eq=False)
class Prediction:
    """A mask and, where they were asked for, float32 maps on its grid."""

    mask: Mask
    probabilities: np.ndarray | None
    """(channels, X, Y, Z)."""
    entropy: np.ndarray | None
    """(X, Y, Z)."""


def segment(
    scan: ScanFiles,
    adapter: Adapter,
    preprocess: Preprocessor | Mapping[str, object] | Callable[[Any], Any],
) -> Mask:
    """Adapt to one scan and return its mask, on the scan's own grid.

    `scan` is a file, a folder that holds one series, or a list of those as channels.
    `preprocess` holds the keys of a config's `preprocess`, or is a MONAI Compose.
    """
    if not isinstance(adapter, Adapter):
        raise InputError(
            f"`segment` takes an adapter, not a {type(adapter).__name__}. Wrap the network with "
            '`medtta.adapt(network, "auto")`, or with "source" to leave it as it is.'
        )
    if isinstance(preprocess, Mapping):
        preprocess = Preprocess.parse(preprocess)
    elif not isinstance(preprocess, Preprocessor):
        preprocess = Preprocess.parse({"monai": preprocess})
    if isinstance(preprocess, Preprocess):
        preprocess = preprocess.for_network(adapter.network.spatial_dims)
    volume = read_scan(scan)
    path, prepared = volume.path, preprocess.prepare(volume)
    del volume
    try:
        return predict(prepared, adapter).mask
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def predict(
    prepared: Prepared,
    adapter: Adapter,
    *,
    names: Mapping[int, str] | None = None,
    probabilities: bool = False,
    entropy: bool = False,
) -> Prediction:
    """Stream a scan through the adapter, deciding each voxel at the scan's own resolution."""
    if not (probabilities or entropy) and _decides_alone(prepared, adapter):
        prediction = Prediction(_as_decided(prepared, adapter, names or {}), None, None)
    else:
        prediction = _from_logits(prepared, adapter, names or {}, probabilities, entropy)
    for step in prepared.postprocessing:
        prediction = replace(prediction, mask=step(prediction.mask))
    return prediction


def _from_logits(
    prepared: Prepared,
    adapter: Adapter,
    names: Mapping[int, str],
    probabilities: bool,
    entropy: bool,
) -> Prediction:
    labels, probability_map, entropy_map = (_Canvas(prepared) for _ in range(3))
    stream = iter(adapter.stream(prepared.slices))
    first = next(stream)  # only then is the output known
    kind = adapter.output.kind
    legend = prepared.legend.fitted(kind, adapter.output.channels)
    for indices, logits in prepared.restore(chain([first], stream), legend.background):
        labels.put(indices, legend.decide(logits, kind))
        if probabilities:
            probability_map.put(indices, adapter.output.probabilities(logits).numpy())
        if entropy:
            entropy_map.put(indices, adapter.output.entropy(logits).numpy())
    bits = tuple(legend.labels) if legend.overlapping(kind) else ()
    mask = Mask(labels.on_grid() if bits else labels.on_grid()[0], prepared.grid, names, bits)
    if bits and not prepared.legend.drawn:
        warn_of_background(mask)
    return Prediction(
        mask,
        probability_map.on_grid() if probabilities else None,
        entropy_map.on_grid()[0] if entropy else None,
    )


def _decides_alone(prepared: Prepared, adapter: Adapter) -> bool:
    """Whether the adapter's decisions are the mask, with no resizing or thresholds in between."""
    own_stream = getattr(adapter.stream, "__func__", None) is not Adapter.stream
    if own_stream or not prepared.is_only_turned:  # a subclass's stream may change the logits
        return False
    adapter.inspect(prepared.slices)
    return adapter.output.kind == "softmax"


def _as_decided(prepared: Prepared, adapter: Adapter, names: Mapping[int, str]) -> Mask:
    drawn = np.array(prepared.legend.fitted("softmax", adapter.output.channels).drawn, np.uint8)
    decisions = adapter.decide_volume(prepared.slices)[:, 0].numpy()
    return Mask(prepared.on_grid(drawn[decisions]), prepared.grid, names)


class _Canvas:
    """A volume that fills batch by batch, with the first batch's channels and number type."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._array = np.zeros(0)

    def put(self, indices: Tensor, batch: np.ndarray) -> None:
        if not self._array.size:
            self._array = np.zeros((batch.shape[1], *self._prepared.shape), batch.dtype)
        self._array[:, indices.numpy()] = batch.swapaxes(0, 1)

    def on_grid(self) -> np.ndarray:
        return self._prepared.on_grid(self._array)

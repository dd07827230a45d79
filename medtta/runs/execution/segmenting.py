"""From one scan to its mask and its columns of cases.csv, whatever command asks for it."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from medtta.adapter.base import Adapter
from medtta.config.study import Extra
from medtta.data.io.mask import Mask
from medtta.engine.failures import blamed_on
from medtta.engine.prediction import predict
from medtta.preprocessing.prepared import Prepared
from medtta.runs.plan.setup import Scan
from medtta.runs.store.record import Columns


@dataclass(frozen=True, eq=False)
class Segmented:
    mask: Mask
    mask_suffix: str
    maps: dict[Extra, np.ndarray]
    columns: Columns


def segment_scan(
    scan: Scan,
    adapter: Adapter[Any],
    names: dict[int, str],
    extras: Collection[Extra] = (),
    largest_component: bool = False,
) -> Segmented:
    started = time.perf_counter()
    prepared = with_largest_components(scan.prepared) if largest_component else scan.prepared
    with blamed_on(scan.case):
        prediction = predict(
            prepared,
            adapter,
            names=names,
            probabilities="probabilities" in extras,
            entropy="entropy" in extras,
        )
        quality, seconds = adapter.quality(), round(time.perf_counter() - started, 3)
        estimates, unsuitable = adapter.estimates(), adapter.unsuitable()
        maps: dict[Extra, np.ndarray | None] = {
            "probabilities": prediction.probabilities,
            "entropy": prediction.entropy,
        }
        if "corrected" in extras and (corrected := adapter.corrected) is not None:
            maps["corrected"] = scan.prepared.image(corrected)
    adapter.forget_case()
    made = {kind: array for kind, array in maps.items() if array is not None}
    mask = prediction.mask
    columns = Columns(
        quality=quality,
        estimates=estimates,
        unsuitable=unsuitable,
        label_learnt=scan.label_learnt,
        decision=adapter.outcome.decision,
        reason=adapter.outcome.reason,
        seconds=seconds,
        volume_unit="ml" if mask.grid.spacing else "voxels",
        volumes={value: mask.grid.volume_of(mask.select(value)) for value in names},
    )
    return Segmented(mask, scan.mask_suffix, made, columns)


def with_largest_components(prepared: Prepared) -> Prepared:
    return replace(prepared, postprocessing=(*prepared.postprocessing, largest_components))


_FACES_EDGES_AND_CORNERS = np.ones((3, 3, 3), bool)


def largest_components(mask: Mask) -> Mask:
    if mask.overlapping:
        structures = ((value, _largest(mask.select(value))) for value in mask.bits)
        return Mask.of_structures(structures, mask.grid, mask.names)
    labels = np.zeros_like(mask.array)
    for value in mask.values():
        labels[_largest(mask.select(value))] = value
    return replace(mask, stored=labels, bits=())


def _largest(inside: np.ndarray) -> np.ndarray:
    """Changes `inside` in place. Of equal pieces, the first in the array stays."""
    for box in ndimage.find_objects(inside.view(np.uint8)):
        pieces, _ = ndimage.label(inside[box], _FACES_EDGES_AND_CORNERS)
        inside[box] = pieces == np.bincount(pieces[inside[box]]).argmax()
    return inside

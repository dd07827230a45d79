"""One case through one adapter."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from medtta.data.case import Case
from medtta.data.mask import Mask
from medtta.data.prepared import Prepared
from medtta.methods.base import Adapter
from medtta.runs.config import Extra
from medtta.runs.failures import blamed_on
from medtta.segmentation import predict


@dataclass(frozen=True, eq=False)
class Scan:
    """A case as the network takes it. The voxels that were read are not kept."""

    case: Case
    prepared: Prepared
    mask_suffix: str


@dataclass(frozen=True, eq=False)
class Segmented:
    mask: Mask
    mask_suffix: str
    maps: dict[Extra, np.ndarray]
    columns: dict[str, Any]
    """What cases.csv says about how the mask was made."""


def segment_scan(
    scan: Scan, adapter: Adapter[Any], names: dict[int, str], extras: Collection[Extra] = ()
) -> Segmented:
    started = time.perf_counter()
    with blamed_on(scan.case):
        prediction = predict(
            scan.prepared,
            adapter,
            names=names,
            probabilities="probabilities" in extras,
            entropy="entropy" in extras,
        )
        columns = {
            "quality": adapter.quality(),
            "decision": adapter.outcome.decision,
            "reason": adapter.outcome.reason,
            "seconds": round(time.perf_counter() - started, 3),
        }
        maps: dict[Extra, np.ndarray | None] = {
            "probabilities": prediction.probabilities,
            "entropy": prediction.entropy,
        }
        if "corrected" in extras and (corrected := adapter.corrected) is not None:
            maps["corrected"] = scan.prepared.image(corrected)
    adapter.forget_case()
    made = {kind: array for kind, array in maps.items() if array is not None}
    return Segmented(prediction.mask, scan.mask_suffix, made, columns)

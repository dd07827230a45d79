"""Whether a scanner's latest scans differ from its earlier ones, as after an upgrade."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from medtta.preprocessing.prepared import Prepared

LATEST = 8
HISTORY = 200
_FEWEST_EARLIER = 10
# The test is repeated for three measures after every scan, so a false alarm must be very rare.
_CHANCE = 0.001
_MEASURES = {"estimate": "estimated Dice", "brightness": "brightness", "grain": "graininess"}


def appearance(scan: Prepared) -> dict[str, float]:
    """Of the scan as the network sees it: a change that preprocessing removes does no harm."""
    slices = scan.slices[:: 1 + len(scan.slices) // 8]
    grain = slices.diff(dim=-1).abs().mean() / slices.std().clamp(min=1e-12)
    return {"brightness": float(slices.median()), "grain": float(grain)}


def signs_of_drift(scans: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """`scans` are one scanner's, the earliest first."""
    versions = [scan["software"] for scan in scans[-LATEST - 1 :] if scan["software"]]
    if earlier_version := next((one for one in versions if one != versions[-1]), ""):
        yield f"Its software has changed from {earlier_version} to {versions[-1]}."
    if len(scans) < LATEST + _FEWEST_EARLIER:
        return
    for column, name in _MEASURES.items():
        values = np.array([scan[column] for scan in scans], float)
        earlier, latest = values[:-LATEST], values[-LATEST:]
        if mannwhitneyu(latest, earlier).pvalue < _CHANCE:
            direction = "higher" if np.median(latest) > np.median(earlier) else "lower"
            yield f"The {name} of its last {LATEST} scans is {direction} than before."

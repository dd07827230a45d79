"""How scans look to the network, after preprocessing, against how the source's did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from medtta.adapter.calibration import Calibration
from medtta.checks.findings import Topic
from medtta.names import some_of
from medtta.preprocessing.prepared import Prepared

QUANTILES = (0.01, 0.5, 0.99)
SAMPLED_VOXELS = 100_000
# Scanners differ by less; beyond these, the units or the preprocessing are the likelier cause.
SIZE_RATIO = 1.5
RANGE_RATIO = 2.0


@dataclass(frozen=True)
class ScanMeasures:
    intensities: np.ndarray
    """Each channel's `QUANTILES`."""
    voxel_mm: np.ndarray | None
    """Between slices, rows and columns, where the scan has a real spacing."""

    @classmethod
    def of(cls, prepared: Prepared) -> Self:
        channels = prepared.slices.numpy().swapaxes(0, 1)
        picked = np.random.default_rng(0).integers(channels[0].size, size=SAMPLED_VOXELS)
        depths, rows, columns = np.unravel_index(picked, channels.shape[1:])
        sample = channels[:, depths, rows, columns]
        return cls(np.quantile(sample, QUANTILES, axis=1).T, _voxel_mm(prepared))

    @classmethod
    def typical(cls, scans: Sequence[Self]) -> Self:
        alike = [scan for scan in scans if len(scan.intensities) == len(scans[0].intensities)]
        sizes = [scan.voxel_mm for scan in scans if scan.voxel_mm is not None]
        intensities = np.median([scan.intensities for scan in alike], axis=0)
        return cls(intensities, np.median(sizes, axis=0) if sizes else None)

    @classmethod
    def calibrated(cls, calibration: Calibration) -> Self:
        stored = calibration["intensity"]["quantiles"].numpy()
        return cls(np.quantile(stored, QUANTILES, axis=1).T, None)

    def intensities_stray_from(self, source: Self) -> bool:
        if self.intensities.shape != source.intensities.shape:
            return True
        ours, theirs = np.ptp(self.intensities, axis=1), np.ptp(source.intensities, axis=1)
        offset = np.abs(self.intensities[:, 1] - source.intensities[:, 1])
        rescaled = np.maximum(ours, theirs) > RANGE_RATIO * np.minimum(ours, theirs)
        return bool((rescaled | (offset > theirs / 2)).any())

    def voxels_stray_from(self, source: Self, axes: slice) -> bool:
        if self.voxel_mm is None or source.voxel_mm is None:
            return False
        return np.abs(np.log(self.voxel_mm / source.voxel_mm))[axes].max() > np.log(SIZE_RATIO)

    def __str__(self) -> str:
        ranges = " and ".join(f"{low:.3g} to {high:.3g}" for low, _, high in self.intensities)
        if self.voxel_mm is None:
            return f"values of {ranges}"
        return f"values of {ranges} in voxels of {'×'.join(f'{mm:.2g}' for mm in self.voxel_mm)} mm"


def compare(
    scans: Mapping[str, ScanMeasures], source: ScanMeasures | None, topic: Topic, *, depth: bool
) -> None:
    """`depth` says whether the network looks across slices, so that their spacing counts."""
    topic.add("ok", f"the network gets {ScanMeasures.typical(list(scans.values()))}.")
    if source is None:
        return
    if odd := [name for name, scan in scans.items() if scan.intensities_stray_from(source)]:
        topic.add(
            "warning",
            f"the intensities of {some_of(odd)} are far from the source's: {scans[odd[0]]}, "
            f"against {source}. Check the scans' units, and `preprocess.intensity`.",
        )
    axes = slice(0 if depth else 1, 3)
    if odd := [name for name, scan in scans.items() if scan.voxels_stray_from(source, axes)]:
        topic.add(
            "warning",
            f"the anatomy of {some_of(odd)} is at another scale than the source's: "
            f"{scans[odd[0]]}, against {source}. Resample with `preprocess.spacing`.",
        )


def _voxel_mm(prepared: Prepared) -> np.ndarray | None:
    # nnU-Net and MONAI pipelines see to the spacing themselves.
    if not prepared.grid.measured or type(prepared) is not Prepared:
        return None
    left, right, top, bottom = prepared.margins
    count, _, rows, columns = prepared.slices.shape
    extent = prepared.grid.steps[list(prepared.axes.order)] * prepared.cropped_shape
    return extent / (count, rows - top - bottom, columns - left - right)

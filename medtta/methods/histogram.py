from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from medtta.adapter.base import FrozenAdapter, Settings
from medtta.adapter.normalisation import GET_CALIBRATION
from medtta.errors import InputError
from medtta.models.windows import TensorCase, masks_among


class Histogram(FrozenAdapter[Settings]):
    """Histogram matching: maps each channel's quantiles onto the source's, linearly between."""

    summary = "Matches each scan's intensity histogram to the source's"
    whole_case = True

    @classmethod
    def wanted_calibration(cls, settings: Settings) -> frozenset[str]:
        return frozenset({"intensity"})

    def setup(self) -> None:
        if "intensity" not in self.calibration:
            raise InputError(f"histogram needs the source's intensities. {GET_CALIBRATION}")

    def look(self, case: TensorCase) -> TensorCase:
        source = self.calibration["intensity"]["quantiles"].cpu()
        own = intensity_quantiles(case, source.shape[1])
        matched, masks = case.volume.clone(), masks_among(case.voxel_sample())
        for channel, (ours, theirs) in enumerate(zip(own, source, strict=True)):
            if masks[channel]:
                continue
            # A value that fills several quantiles, as a flat background does, takes their mean.
            knots, tie = np.unique(ours.numpy(), return_inverse=True)
            values = np.bincount(tie, theirs.numpy()) / np.bincount(tie)
            for image, target in zip(case.volume[:, channel], matched[:, channel], strict=True):
                target.copy_(torch.from_numpy(np.interp(image.cpu().numpy(), knots, values)))
        return replace(case, volume=matched)


def intensity_quantiles(case: TensorCase, count: int) -> Tensor:
    """(channels, count) evenly spaced quantiles, from the lowest value to the highest."""
    return case.voxel_sample().cpu().quantile(torch.linspace(0, 1, count), dim=1).T

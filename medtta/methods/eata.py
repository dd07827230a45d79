from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from medtta.adapter.normalisation import GET_CALIBRATION
from medtta.errors import InputError
from medtta.methods.eta import ETA, ETASettings


class EATASettings(ETASettings):
    parameters: Literal["norm"] = "norm"
    """Always the norm layers', as the calibration holds Fisher weights for these alone."""
    fisher: PositiveFloat = 100.0
    """The weight of the pull towards the source's weights."""


class EATA(ETA):
    """EATA (Niu et al. 2022): ETA's loss + β·mean_i F_i(θ_i − θ0_i)², with F scaled to mean 1."""

    summary = "ETA, held near the source's weights by their Fisher information"
    Settings = EATASettings
    settings: EATASettings

    @classmethod
    def wanted_calibration(cls, settings: ETASettings) -> frozenset[str]:
        return super().wanted_calibration(settings) | {"fisher"}

    def setup(self) -> None:
        if "fisher" not in self.calibration:
            raise InputError(f"eata needs Fisher weights, or it is just eta. {GET_CALIBRATION}")
        super().setup()
        self.source_weights = self.copy_of_trained()

    def objective(self, batch: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, loss = super().objective(batch)
        if loss is None:
            return logits, None
        drift = [
            (weight * (self.trained[name] - self.source_weights[name]).square()).flatten()
            for name, weight in self.calibration["fisher"].items()
        ]
        return logits, loss + self.settings.fisher * torch.cat(drift).mean()

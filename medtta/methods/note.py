from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from medtta.adapter.base import Adapter
from medtta.adapter.gradient import GradientAdapter
from medtta.adapter.normalisation import trained_with_iabn, use_iabn
from medtta.adapter.settings import Fraction, GradientSettings, NormChoice
from medtta.dense.reservoir import BalancedReservoir, slice_classes
from medtta.norms import IABN


class NOTESettings(GradientSettings):
    lr: PositiveFloat = 1e-4
    norm: Literal["iabn"] = "iabn"
    """Always instance-aware batch norm (IABN)."""
    thresholds: Literal["auto", "paper", "measured"] = "auto"
    """IABN's thresholds: the paper's, or measured on source slices."""
    alpha: NonNegativeFloat | None = None
    """Scales those thresholds. By default, as suits the layer."""
    capacity: PositiveInt = 16
    """Slices in the reservoir."""
    every: PositiveInt = 64
    """Slices between updates."""
    momentum: Fraction = 0.01
    """How far an update moves IABN's reference statistics."""


class NOTE(GradientAdapter[NOTESettings]):
    """NOTE (Gong et al. 2022): IABN predicts each slice alone, and a reservoir steers it.

    Now and then, one pass over the class-balanced reservoir moves IABN's reference statistics by
    `momentum` and takes an entropy step.
    """

    summary = "Instance-aware batch norm, updated from a class-balanced reservoir"
    Settings = NOTESettings
    search_space = {"alpha": (0.25, 1.25, 2.0, 4.0), "momentum": (0.01, 0.1)}
    holds_scans = frozenset({"reservoir"})
    export = Adapter.export  # its predictions are not the plain network's

    def setup(self) -> None:
        super().setup()
        self.reservoir = BalancedReservoir(self.settings.capacity)
        self.since_update = torch.tensor(0)

    def install_norm(self, choice: NormChoice) -> bool:
        module, settings = self.network.module, self.settings
        as_trained = trained_with_iabn(module) and settings.thresholds != "measured"
        self.notes += use_iabn(module, self.calibration, settings.thresholds, settings.alpha)
        self.layers = [layer for layer in module.modules() if isinstance(layer, IABN)]
        for layer in self.layers:
            layer.momentum = settings.momentum
        return not as_trained or settings.alpha is not None

    def windows_until_update(self) -> int:
        return self.settings.every - int(self.since_update)

    def step(self, batch: Tensor) -> Tensor:
        logits = self.predict(batch)
        classes = slice_classes(self.output.decide(logits), self.output.classes)
        for item, item_class in zip(batch, classes, strict=True):
            self.reservoir.offer(item, item_class, self.generator)
        self.since_update += len(batch)
        if self.since_update < self.settings.every:
            return logits
        self.since_update %= self.settings.every
        with torch.enable_grad():
            for _ in range(self.settings.steps):
                self.update(self.reservoir.batch())
        return self.predict(batch) if self.settings.predict == "after" else logits

    def objective(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        self.network.inspect(batch)  # its trial passes must not move the statistics
        try:
            for layer in self.layers:
                # Per-sample norms were not trained on a batch's statistics, and take none here.
                layer.train(layer.groups is None)
            logits = self.network(batch)
        finally:
            self.network.eval()
        return logits, self.output.entropy(logits).mean()

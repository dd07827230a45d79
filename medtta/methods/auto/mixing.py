"""A twin of a network whose batch norm leans towards one case's statistics."""

from functools import partial

from torch import Tensor

from medtta.models.network import Network
from medtta.models.windows import Predict, TensorCase
from medtta.norms import TTN, Moments, batch_norm_layers, replace_layers

_MEASURED_WINDOWS = {2: 8, 3: 2}  # by the network's spatial dimensions


class MixedNetwork:
    """TTN's mixture, measured once on windows spread through a case and held for all of it."""

    def __init__(self, network: Network) -> None:
        self._twin = network.twin()
        layers = batch_norm_layers(self._twin.module)
        self._layers = {name: _HeldTTN.from_layer(layer) for name, layer in layers.items()}
        replace_layers(self._twin.module, self._layers)

    def measured(self, case: TensorCase, share: float) -> Predict:
        sample = case.inputs(case.windows.spread(_MEASURED_WINDOWS[self._twin.spatial_dims]))
        self._twin.inspect(sample)  # its trial passes must not be what is held
        for layer in self._layers.values():
            layer.held = None
            layer.alpha.fill_(share)
        self._twin(sample)
        return partial(self._predict, [layer.held for layer in self._layers.values()])

    def _predict(self, held: list[Moments | None], batch: Tensor) -> Tensor:
        for layer, moments in zip(self._layers.values(), held, strict=True):
            layer.held = moments
        return self._twin(batch)


class _HeldTTN(TTN):
    held: Moments | None = None

    def moments(self, x: Tensor) -> Moments:
        if self.held is None:
            self.held = super().moments(x)
        return self.held

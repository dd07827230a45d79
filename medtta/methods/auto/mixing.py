"""A twin of a network whose batch norm leans towards one case's statistics."""

from torch import Tensor

from medtta.dense.tensor_case import TensorCase
from medtta.models.network import Network
from medtta.norms.convert import batch_norm_layers, replace_layers
from medtta.norms.moments import Moments
from medtta.norms.ttn import TTN

_MEASURED_WINDOWS = {2: 8, 3: 2}  # by the network's spatial dimensions


class MixedNetwork:
    """TTN's mixture, measured once on windows spread through a case and held for all of it."""

    def __init__(self, network: Network, share: float) -> None:
        self._twin = network.twin()
        self._layers = {
            name: _HeldTTN.from_layer(layer, alpha=share)
            for name, layer in batch_norm_layers(self._twin.module).items()
        }
        replace_layers(self._twin.module, self._layers)

    def measure(self, case: TensorCase) -> None:
        sample = case.inputs(case.windows.spread(_MEASURED_WINDOWS[self._twin.spatial_dims]))
        self._twin.inspect(sample)  # its trial passes must not be what is held
        for layer in self._layers.values():
            layer.held = None
        self._twin(sample)

    def __call__(self, batch: Tensor) -> Tensor:
        return self._twin(batch)


class _HeldTTN(TTN):
    held: Moments | None = None

    def moments(self, x: Tensor) -> Moments:
        if self.held is None:
            self.held = super().moments(x)
        return self.held

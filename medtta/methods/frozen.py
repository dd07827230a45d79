from functools import cached_property

from torch import Tensor

from medtta.methods.base import Adapter, S
from medtta.models.folding import FoldedNetwork


class FrozenAdapter(Adapter[S]):
    """A method that leaves the network as it is, which lets it predict faster."""

    @cached_property
    def _folded(self) -> FoldedNetwork:
        return FoldedNetwork(self.network)

    def predict(self, batch: Tensor) -> Tensor:
        return self._folded(batch)

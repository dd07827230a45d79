from torch import Tensor

from medtta.adapter.base import FrozenAdapter
from medtta.adapter.settings import Settings
from medtta.dense.tensor_case import TensorCase
from medtta.quality.guard import Outcome


class Source(FrozenAdapter[Settings]):
    """The network as it was trained: the row that every other method is measured against."""

    summary = "The unadapted network"

    def keeps_network(self) -> bool:
        return type(self) is Source  # a subclass may not

    def look(self, case: TensorCase) -> TensorCase:
        self.outcome = Outcome("source")
        return case

    def export(self) -> dict[str, Tensor]:
        return self.network.original_state()

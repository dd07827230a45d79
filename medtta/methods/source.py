from torch import Tensor

from medtta.dense.case import Case
from medtta.methods.frozen import FrozenAdapter
from medtta.methods.outcome import Outcome
from medtta.methods.settings import Settings


class Source(FrozenAdapter[Settings]):
    """The network as it was trained: the row that every other method is measured against."""

    summary = "The unadapted network"

    def look(self, case: Case) -> Case:
        self.outcome = Outcome("source")
        return case

    def export(self) -> dict[str, Tensor]:
        return self.network.original_state()

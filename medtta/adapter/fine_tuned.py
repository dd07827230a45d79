"""A commissioned network, guarded case by case against the network that it was made from."""

from collections.abc import Generator
from copy import deepcopy

from torch import Tensor, nn

from medtta.adapter import state
from medtta.adapter.base import FrozenAdapter
from medtta.adapter.settings import Settings
from medtta.adapter.sharing import Shared
from medtta.dense.tensor_case import Predict, Tally, TensorCase
from medtta.models.folding import FoldedNetwork
from medtta.quality.fine_tuned import FineTunedGuard, Reliance
from medtta.quality.rating import anatomy_of


class FineTuned(FrozenAdapter[Settings]):
    """Stands in for `source` where a config gives `model.original`."""

    untracked = frozenset({"_reliance"})

    def guard_with(self, original: nn.Module, reliance: Reliance) -> None:
        view = deepcopy(self.network)
        view.module.load_state_dict(view.module.state_dict() | original.state_dict())
        self._plain, self._reliance = FoldedNetwork(view), reliance

    def keeps_network(self) -> bool:
        return True

    def share(self, shared: Shared) -> None:
        """Its guard's network is not the one that a run's other methods have."""

    def _guarded(
        self, case: TensorCase, tally: Tally, plain: Predict, before: state.State, replay: bool
    ) -> Generator[tuple[Tensor, Tensor], None, tuple[TensorCase, Tensor | None]]:
        original = self.candidate("unadapted", case, plain)
        tuned = self.candidate("fine-tuned", case, self.predict)
        anatomy = anatomy_of(tally.output, self.anatomy)
        verdict = FineTunedGuard(original, tuned, anatomy, self._reliance).judge([tuned])
        used = verdict.outcome.decision == "adapted"
        self.record("adapted" if used else "fallback", verdict.outcome.reason)
        yield from tally.counting(iter(verdict.logits))
        return case, verdict.stability

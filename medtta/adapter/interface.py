"""All that the author of a method needs to know. The bookkeeping is in base.py."""

from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from medtta.adapter.calibration import Calibration
from medtta.adapter.settings import Settings
from medtta.dense.tensor_case import TensorCase
from medtta.models.network import Network
from medtta.models.outputs import Output

S = TypeVar("S", bound=Settings)


class MethodInterface(Generic[S]):
    """A method overrides `step`, and often `setup`. The other three have defaults that suit most.

    Whatever it keeps on `self` is reset, rolled back and saved for it.
    """

    summary: ClassVar[str] = ""
    Settings: ClassVar[type[Any]] = Settings
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}  # what `medtta tune` tries
    untracked: ClassVar[frozenset[str]] = frozenset()  # attributes that are not state
    holds_scans: ClassVar[frozenset[str]] = frozenset()  # attributes that `save` empties first
    learns = False  # whether state carries from one case to the next
    whole_case = False  # whether `look` must see a case before its slices stream

    network: Network  # a private copy, in eval mode: call it for logits
    settings: S
    generator: torch.Generator  # draw from it, so that a run's seed decides
    calibration: Calibration

    @property
    def output(self) -> Output:
        """Reads the logits of softmax and sigmoid networks alike."""
        return self.network.output

    def setup(self) -> None:
        """Prepare the network and create the method's state; raise InputError if it cannot run."""

    def step(self, batch: Tensor) -> Tensor:
        """Adapt to a batch and return its logits. Gradients are off unless it turns them on."""
        return self.predict(batch)

    def predict(self, batch: Tensor) -> Tensor:
        """The logits as things stand, learning nothing."""
        return self.network(batch)

    def look(self, case: TensorCase) -> TensorCase:
        """See a whole case before it streams, and return it, perhaps corrected."""
        return case

    @classmethod
    def wanted_calibration(cls, settings: S) -> frozenset[str]:
        """The parts of a calibration that it would use."""
        return frozenset()

"""The bookkeeping of an adapter, so that a method's own file is mostly its formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from medtta.adapter import state
from medtta.adapter.calibration import Calibration
from medtta.adapter.settings import Settings
from medtta.dense.tensor_case import Tally, TensorCase
from medtta.dense.windows import Batches, windows_for
from medtta.errors import InputError
from medtta.models.folding import FoldedNetwork
from medtta.models.network import Network
from medtta.models.outputs import Output
from medtta.safety.guard import Decision, Guard, Outcome
from medtta.safety.signs import quality_of

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Conditions:
    """All that an adapter is given besides its network and its own settings."""

    calibration: Calibration
    weights_hash: str
    patch: Sequence[int] | None
    context: int
    seed: int


class DivergedError(InputError):
    """The network's output is no longer finite."""


class Adapter(state.Stateful, Generic[S]):
    """Predicts with a private copy of a network, adapting as it goes. `medtta.adapt` makes one.

    A method overrides `setup`, `step`, and, if it needs the whole case, `look`. Its tensors,
    modules and optimisers are saved and reset for it, provided that `setup` creates them.
    """

    summary: ClassVar[str] = ""
    Settings: ClassVar[type[Any]] = Settings
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}
    learns = False  # whether state carries from one case to the next
    whole_case = False  # whether `look` must see a case before its slices stream

    def __init__(self, name: str, network: Network, settings: S, conditions: Conditions) -> None:
        self.name = name
        self.network = network
        self.settings = settings
        self.conditions = conditions
        self.calibration = conditions.calibration
        self.generator = torch.Generator().manual_seed(conditions.seed)
        self.notes: list[str] = []
        self.outcome = Outcome("source", "No case has been seen yet.")
        self._last: _LastCase | None = None
        self._guard = Guard(network) if settings.guard else None
        self.setup()
        self._initial = state.capture(self)

    # What a method overrides.

    @classmethod
    def wanted_calibration(cls, settings: S) -> frozenset[str]:
        return frozenset()

    def setup(self) -> None:
        """Prepare the network and create the method's state; raise InputError if it cannot run."""

    def look(self, case: TensorCase) -> TensorCase:
        """See a whole case before it streams, and return it, perhaps corrected."""
        return case

    def step(self, batch: Tensor) -> Tensor:
        """Adapt to a batch and return its logits. Gradients are off unless it turns them on."""
        return self.predict(batch)

    def predict(self, batch: Tensor) -> Tensor:
        """The logits as things stand, learning nothing."""
        return self.network(batch)

    def idle_reason(self, case: TensorCase) -> str | None:
        """Why, straight after a reset, this case would get just the source's mask."""
        return None

    def export(self) -> dict[str, Tensor]:
        """The adapted weights, as a state dict for the original network."""
        raise InputError(
            f"What {self.name} learns is not in the network's weights, so it cannot be exported. "
            "Keep it with adapter.save(path)."
        )

    # What users call.

    def __call__(self, slices: Tensor) -> Tensor:
        """Adapt to one (B, C, H, W) batch and return its logits."""
        return self._collect(slices, None if self.whole_case else len(slices))

    def predict_volume(self, volume: Tensor) -> Tensor:
        """Adapt to one (slices, C, H, W) case, batch by batch, and return its logits."""
        return self._collect(volume)

    def stream(self, volume: Tensor) -> Batches:
        """Yield a case's (slice indices, logits) a few at a time, as they may not fit in memory."""
        return ((indices, logits.cpu()) for indices, logits in self._checked(volume))

    @torch.inference_mode(False)
    def reset(self) -> None:
        """Forget everything learnt."""
        self._restore({})

    def save(self, path: str | Path) -> None:
        """Store what has been learnt, for `load` to carry on from exactly."""
        state.save(state.changes(self, self._initial), path, self._identity())

    @torch.inference_mode(False)
    def load(self, path: str | Path) -> None:
        self._restore(state.load(path, self._identity()))

    @property
    def output(self) -> Output:
        return self.network.output

    @property
    def corrected(self) -> Tensor | None:
        """The last case's input, if its mask came from a corrected one."""
        last = self._last
        return last.seen.image() if last and last.seen is not last.given else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def quality(self) -> float:
        """How sound the last case's mask looks without labels, from 0 to 1. It only ranks."""
        if self._last is None:
            raise InputError("There is no case to rate yet: predict one first.")
        if self._guard and self._guard.quality is not None:
            return self._guard.quality
        return quality_of(self._last.seen, self._last.decisions, self.predict, self.output)

    def forget_case(self) -> None:
        """Let go of the last case's voxels, which `quality` and `corrected` need."""
        self._last = None

    @torch.inference_mode(False)
    def inspect(self, volume: Tensor) -> None:
        """Check that the network can take this case, without adapting."""
        case = self.as_case(volume)
        self.network.inspect(case.inputs(case.batches[0][:1]))

    # The stream itself.

    def record(self, decision: Decision, reason: str) -> None:
        """Say whose mask the present case gets, and add to the reason."""
        self.outcome = Outcome(decision, f"{self.outcome.reason} {reason}".strip())

    def bookmark(self) -> Callable[[], None]:
        """A function that puts back the present state."""
        if not self.learns:
            return lambda: None
        return partial(self._restore, state.changes(self, self._initial))

    def is_finite(self) -> bool:
        return state.is_finite(self)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _checked(self, volume: Tensor, batch_size: int | None = None) -> Batches:
        self.forget_case()
        self.inspect(volume)
        case = self.as_case(volume, batch_size)
        self.outcome = Outcome("adapted")
        tally = Tally(len(volume), self.output)
        if self._guard:
            undo = self.bookmark()
            seen = self.look(case)
            yield from tally.counting(self._guard.review(self, case, seen, undo))
        else:
            seen = self.look(case)
            yield from tally.counting(seen.predictions(self.step))
        if not tally.finite:
            raise DivergedError(
                f"{self.name} gave non-finite logits. Check the input's range and the checkpoint; "
                "if the method diverged, lower its lr or set `guard: true`."
            )
        used = self.outcome.decision in ("adapted", "blended")
        self._last = _LastCase(case, seen if used else case, tally.decisions)

    def _collect(self, volume: Tensor, batch_size: int | None = None) -> Tensor:
        indices, logits = zip(*self._checked(volume, batch_size), strict=True)
        order = torch.cat(indices).argsort().to(logits[0].device)
        return torch.cat(logits).index_select(0, order).to(volume.device)

    def as_case(self, volume: Tensor, batch_size: int | None = None) -> TensorCase:
        if not isinstance(volume, Tensor):
            raise InputError(f"Expected a torch.Tensor; got {type(volume).__name__}.")
        dims = self.network.spatial_dims
        if volume.dim() not in (4, dims + 2) or not volume.numel():
            raise InputError(
                f"Expected a shape of (slices, channels, height, width); got {tuple(volume.shape)}."
            )
        volume = volume.as_subclass(Tensor).detach().float()  # MONAI's transforms give a subclass
        if not volume.mean().isfinite():
            raise InputError("The input holds NaN or infinite values. Replace them first.")
        windows = windows_for(volume.shape, dims, self.conditions.patch, self.conditions.context)
        size = batch_size if batch_size and self.conditions.patch is None else None
        batches = windows.batches(size or self.settings.batch_size, self.settings.order)
        return TensorCase(volume, windows, batches, self.network.device)

    def _restore(self, learnt: state.State) -> None:
        self.forget_case()
        state.restore(self, self._initial | learnt, self.network.device)

    def _identity(self) -> dict[str, str]:
        return {
            "method": self.name,
            "weights": self.conditions.weights_hash,
            "calibration": self.calibration.digest(),
            "settings": self.settings.model_dump_json(),
        }

    @classmethod
    def parse_settings(cls, given: dict[str, Any], name: str | None = None) -> S:
        return cls.Settings.parse(name or cls.__name__.lower(), given)

    def __repr__(self) -> str:
        return f"<medtta adapter {self.name}: {self.settings}>"


@dataclass(frozen=True)
class _LastCase:
    given: TensorCase
    seen: TensorCase
    decisions: Tensor


class FrozenAdapter(Adapter[S]):
    """A method that leaves the network as it is, which lets it predict faster."""

    @cached_property
    def _folded(self) -> FoldedNetwork:
        return FoldedNetwork(self.network)

    def predict(self, batch: Tensor) -> Tensor:
        return self._folded(batch)

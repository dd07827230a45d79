"""The bookkeeping of an adapter, so that a method's own file is mostly its formula."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from inspect import getmembers
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from medtta.adapter import state, state_file
from medtta.adapter.calibration import Calibration
from medtta.adapter.interface import MethodInterface, S
from medtta.adapter.sharing import Shared
from medtta.dense.tensor_case import Counts, HeldLogits, Predict, Tally, TensorCase
from medtta.dense.windows import Batches, Sliding, windows_for
from medtta.errors import InputError
from medtta.models.folding import FoldedNetwork
from medtta.models.hardware import in_full_float32
from medtta.models.network import Network
from medtta.models.outputs import Drawing, Output
from medtta.norms import mixes_windows
from medtta.quality.anatomy import Anatomy, Appearance
from medtta.quality.guard import NOT_FINITE, Candidate, Decision, Guard, Outcome
from medtta.quality.rating import Rating, anatomy_of, rate
from medtta.quality.reading import Check, Response, checks_for
from medtta.quality.signs import stability


@dataclass(frozen=True)
class Conditions:
    """All that an adapter is given besides its network and its own settings."""

    calibration: Calibration
    anatomy: Anatomy
    weights_hash: str
    patch: Sequence[int] | None
    context: int
    seed: int
    sliding: Sliding


class DivergedError(InputError):
    """The network's output is no longer finite."""


class Adapter(MethodInterface[S]):
    """Predicts with a private copy of a network, adapting as it goes. `medtta.adapt` makes one.

    To write a method, subclass this and override what `MethodInterface` lists.
    """

    untracked = frozenset(
        {"settings", "conditions", "calibration", "anatomy", "notes", "outcome", "scan_sizes"}
        | {"_given", "_initial", "_last", "_plain", "_folded", "_shared", "_drawing", "_borne_out"}
    )

    def __init__(self, name: str, network: Network, settings: S, conditions: Conditions) -> None:
        self.name = name
        self.network = network
        self.settings = self._given = settings
        self.conditions = conditions
        self.calibration = conditions.calibration
        self.anatomy = conditions.anatomy
        # It rates every method's masks, but decides only those of a method that asks for it.
        self._heeds_anatomy = "anatomy" in self.wanted_calibration(settings)
        self.generator = torch.Generator().manual_seed(conditions.seed)
        self.notes: list[str] = []
        self.outcome = Outcome("source", "No case has been seen yet.")
        self._last: _LastCase | None = None
        self._shared = Shared()
        self._drawing: Drawing | None = None
        self._borne_out: set[Check] = set()
        self.scan_sizes: set[tuple[int, ...]] = set()  # by which `save` knows a picture
        self._plain = FoldedNetwork(deepcopy(network)) if settings.guard else None
        # A list in the class's body would be shared by every adapter, and outlive a reset.
        for key, value in getmembers(
            type(self), lambda x: isinstance(x, list | dict | set | deque | Tensor)
        ):
            if not (hasattr(Adapter, key) or key.startswith("__") or key in vars(self)):
                setattr(self, key, deepcopy(value))
        self.setup()
        self._initial = state.capture(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.untracked = Adapter.untracked.union(cls.untracked)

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
        self._restore(self._initial)

    @torch.inference_mode(False)
    def save(self, path: str | Path) -> None:
        """Store what has been learnt, for `load` to carry on from exactly. It stores no scan."""
        state_file.save(state.capture(self, self._initial), self._initial, path, self._identity())

    @torch.inference_mode(False)
    def load(self, path: str | Path) -> None:
        self._restore(state_file.load(path, self._initial, self._identity(), self.network.device))

    def export(self) -> dict[str, Tensor]:
        """The adapted weights, as a state dict for the original network."""
        raise InputError(
            f"What {self.name} learns is not in the network's weights, so it cannot be exported. "
            "Keep it with adapter.save(path)."
        )

    @property
    def corrected(self) -> Tensor | None:
        """The last case's input, if its mask came from a corrected one."""
        last = self._last
        return last.seen.image() if last and last.seen is not last.given else None

    def quality(self) -> float:
        """How sound the last case's mask looks without labels, from 0 to 1. It only ranks."""
        return self._rated().quality

    def estimated_dice(self, label: int | None = None) -> float:
        """The last mask's likely Dice, from 0 to 1: of one label, or the mean over all."""
        estimates = self._rated().estimates
        if label is not None and label not in estimates:
            raise InputError(f"The mask's labels are {sorted(estimates)}, without {label}.")
        return fmean(estimates.values()) if label is None else estimates[label]

    def unsuitable(self) -> str:
        """Why the last case seems not to be one for this network; empty if it does."""
        return self._rated().unsuitable

    # What runs and the built-in methods call.

    def estimates(self) -> dict[int, float]:
        """The last mask's likely Dice, by label."""
        return dict(self._rated().estimates)

    def decide_volume(self, volume: Tensor) -> Tensor:
        """As `stream`, but only each voxel's class, for which no logits need be made again."""
        deque(self._checked(volume, replay=False), maxlen=0)
        assert self._last
        return self._last.mask.decisions.cpu()

    @contextmanager
    def drawing(self, drawing: Drawing) -> Iterator[None]:
        """Meanwhile, guard and rate the mask that is saved, and not the network's own channels."""
        self._drawing = drawing
        try:
            yield
        finally:
            self._drawing = None

    def note_saved(self, labels: Sequence[int], flaw: str = "") -> None:
        """Say which labels the last mask holds on its scan's grid, and any flaw that it has."""
        if self._last:
            self._last.saved = labels, flaw

    def idle_reason(self, case: TensorCase) -> str | None:
        """Why, straight after a reset, this case would get just the source's mask."""
        return None

    def share(self, shared: Shared) -> None:
        """Pool the unadapted network's results with other adapters of the very same network."""
        self._shared = shared
        if self._plain:
            self._plain.through = shared.logits

    def keeps_network(self) -> bool:
        """Whether it predicts with the network as it was trained, one window like another."""
        return False

    def forget_case(self) -> None:
        """Let go of the last case's voxels, which `quality` and `corrected` need."""
        self._last = None

    @torch.inference_mode(False)
    def inspect(self, volume: Tensor) -> None:
        """Check that the network can take this case, without adapting."""
        case = self.as_case(volume)
        self.network.inspect(case.inputs(case.batches[0][:1]))

    @torch.inference_mode(False)
    @torch.no_grad()
    def check_reading(self, volume: Tensor) -> None:
        """Stop if the network's response to this case contradicts how its output is read."""
        self.inspect(volume)
        for check in checks_for(self.network, self._drawing):
            if check in self._borne_out:
                continue
            if check(Response(self._raw_logits, self.as_case(volume)), self._drawing):
                self._borne_out.add(check)

    def record(self, decision: Decision, reason: str) -> None:
        """Say whose mask the present case gets, and add to the reason."""
        self.outcome = Outcome(decision, f"{self.outcome.reason} {reason}".strip())

    def bookmark(self) -> Callable[[], None]:
        """A function that puts back the present state."""
        return partial(self._restore, state.capture(self, self._initial))

    def candidates(self, case: TensorCase, seen: TensorCase, guard: Guard) -> list[Candidate]:
        """What the guard may choose from, for a case that `look` returned as `seen`."""
        predictions = partial(seen.predictions, self.step)
        logits = HeldLogits(seen, self._judged, predictions, self.bookmark)
        logits.finite &= self.is_finite()
        return [Candidate("adapted", seen, logits, self.predict)]

    def candidate(
        self, name: str, case: TensorCase, predict: Predict, counts: Counts | None = None
    ) -> Candidate:
        logits = HeldLogits(case, self._judged, partial(case.predictions, predict), counts=counts)
        return Candidate(name, case, logits, predict)

    def is_finite(self) -> bool:
        return state.is_finite(self)

    def _raw_logits(self, batch: Tensor) -> Tensor:
        """The network's own, since a method may return log-probabilities in their place."""
        return (self._plain or self.network)(batch)

    @property
    def _judged(self) -> Output:
        return self._drawing or self.output

    @torch.inference_mode(False)
    @torch.no_grad()
    @in_full_float32
    def _checked(
        self, volume: Tensor, batch_size: int | None = None, replay: bool = True
    ) -> Batches:
        self.forget_case()
        self.check_reading(volume)
        self.scan_sizes.add(tuple(volume.shape[-2:]))
        case = self.as_case(volume, batch_size)
        self.outcome = Outcome("adapted")
        tally = Tally(len(volume), self._judged)
        undo = state.capture(self, self._initial) if self._plain else None
        if self._plain and undo:
            seen, stable = yield from self._guarded(case, tally, self._plain, undo, replay)
        else:
            seen, stable = self.look(case), None
            yield from tally.counting(seen.predictions(self.step))
        if not tally.finite:
            raise DivergedError(
                f"{self.name} gave non-finite logits. Check the input's range and the checkpoint; "
                "if the method diverged, lower its lr or set `guard: true`."
            )
        if self.keeps_network() and self.outcome.decision == "source":
            self._shared.keep_counts(case, tally)
        used = self.outcome.decision in ("adapted", "blended")
        self._last = _LastCase(case, seen if used else case, tally, stable)
        if undo and self._heeds_anatomy and self.unsuitable():
            state.restore(undo)
            self.record(self.outcome.decision, "Nothing was learnt from it.")

    def _guarded(
        self, case: TensorCase, tally: Tally, plain: Predict, before: state.State, replay: bool
    ) -> Generator[tuple[Tensor, Tensor], None, tuple[TensorCase, Tensor | None]]:
        """Stream the sounder logits. Returns the input behind them, and their stability."""
        anatomy = anatomy_of(tally.output, self.anatomy) if self._heeds_anatomy else Anatomy({})
        if self._heeds_anatomy and anatomy.flaw_in_appearance(Appearance(case)):
            self.outcome = Outcome("source", "It seems unsuitable, so it was left alone.")
            yield from tally.counting(case.predictions(plain))
            return case, stability(case, tally, plain)
        seen = self.look(case)
        if self.outcome.decision == "source":
            yield from tally.counting(seen.predictions(self.step))
            if not self.is_finite():
                state.restore(before)
                self.record("rolled back", NOT_FINITE)
            return case, None
        unadapted = self.candidate("unadapted", case, plain, self._shared.counts(case))
        guard = Guard(unadapted, anatomy)
        outcome, logits, seen, stable = guard.judge(self.candidates(case, seen, guard))
        if outcome.decision == "rolled back":
            state.restore(before)
        failed = outcome.decision == "rolled back" and not self.learns
        self.record("fallback" if failed else outcome.decision, outcome.reason)
        if isinstance(logits, HeldLogits):
            tally.counts = logits.counts
            yield from logits if replay else ()
        else:
            yield from tally.counting(logits)
        return seen, stable

    @torch.inference_mode(False)
    @torch.no_grad()
    @in_full_float32
    def _rated(self) -> Rating:
        if (last := self._last) is None:
            raise InputError("There is no case to rate yet: predict one first.")
        if last.rating is None:
            stable = last.stability
            stable = stability(last.seen, last.mask, self.predict) if stable is None else stable
            last.rating = rate(
                last.given, last.mask, stable, anatomy_of(last.mask.output, self.anatomy)
            )
        return last.rating.as_saved(*last.saved) if last.saved else last.rating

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
        given = self.conditions
        activated = self.network.ending.form == "probabilities"
        sliding = replace(given.sliding, activation=self.network.output.kind if activated else None)
        windows = windows_for(volume.shape, dims, given.patch, given.context, sliding)
        size = batch_size if batch_size and given.patch is None else None
        size = size or self.settings.batch_size
        if self.keeps_network() and not mixes_windows(self.network.module):
            size = min(size, max(1, self.network.voxels_at_once() // windows.voxels))
        batches = windows.batches(size, self.settings.order, given.seed)
        return TensorCase(volume, windows, batches, self.network.device)

    def _restore(self, earlier: state.State) -> None:
        self.forget_case()
        state.restore(earlier)

    def _identity(self) -> dict[str, str]:
        patch = self.conditions.patch and list(self.conditions.patch)
        reading = {"patch": [patch], "context": [self.conditions.context], **self.network.reading()}
        return {
            "reading": json.dumps(reading),
            "method": self.name,
            "weights": self.conditions.weights_hash,
            "calibration": self.calibration.only(self.calibration.parts - {"anatomy"}).digest(),
            "settings": self._given.model_dump_json(),
        }

    @classmethod
    def parse_settings(cls, given: dict[str, Any], name: str | None = None) -> S:
        return cls.Settings.parse(name or cls.__name__.lower(), given)

    def __repr__(self) -> str:
        return f"<medtta adapter {self.name}: {self.settings}>"


@dataclass
class _LastCase:
    given: TensorCase
    seen: TensorCase
    mask: Tally
    stability: Tensor | None
    rating: Rating | None = None
    saved: tuple[Sequence[int], str] | None = None


class FrozenAdapter(Adapter[S]):
    """A method that leaves the network as it is, which lets it predict faster."""

    @cached_property
    def _folded(self) -> FoldedNetwork:
        return FoldedNetwork(self.network)

    def predict(self, batch: Tensor) -> Tensor:
        return self._folded(batch)

    def _raw_logits(self, batch: Tensor) -> Tensor:
        return self._folded(batch)

    def share(self, shared: Shared) -> None:
        super().share(shared)
        if self.keeps_network():
            self._folded.through = shared.logits

from collections.abc import Callable

from torch import Tensor

from medtta.adapter.base import FrozenAdapter
from medtta.adapter.normalisation import GET_CALIBRATION
from medtta.adapter.reference import Gap
from medtta.adapter.settings import Fraction
from medtta.dense.tensor_case import HeldPrediction, TensorCase
from medtta.methods.auto.mixing import MixedNetwork
from medtta.methods.auto.site import RecentGaps
from medtta.methods.harmonize import Harmonize, HarmonizeSettings, InputFit
from medtta.methods.tsd import TSD, TSDSettings
from medtta.norms.convert import batch_norm_layers, norm_layers
from medtta.safety.guard import Outcome
from medtta.safety.signs import quality_of

_FEWEST_SLICES = 4  # on fewer, mixing statistics is safer than an input fit
_LEAST_CLOSED = 0.2  # the share of the gap that a real correction closes
_LEAST_GAIN = 0.015  # in quality, for a volume's statistics to be mixed


class AutoSettings(HarmonizeSettings):
    guard: bool = True
    gate: bool = True
    """Leave a scan alone unless it is shifted."""
    mix: Fraction = 0.3
    """A scan's share in batch norm's statistics."""


class Auto(FrozenAdapter[AutoSettings]):
    """Leaves a scan alone unless it is shifted. Then, under the guard:

    a volume has its input corrected, as by `harmonize`;
    batch norm mixes in the scan's statistics, as in `ttn`, for a single picture or where it helps;
    and where no source statistics are known at all, `tsd` runs instead.
    """

    summary = "The default: corrects shifted scans under a guard, and leaves the rest alone"
    Settings = AutoSettings
    search_space = Harmonize.search_space
    learns = True
    whole_case = True

    @classmethod
    def wanted_calibration(cls, settings: AutoSettings) -> frozenset[str]:
        return frozenset({"statistics", "shift"})

    def setup(self) -> None:
        self.fit: InputFit | None = None
        self.learner: TSD | None = None
        self._mixing = False
        has_batch_norm = bool(batch_norm_layers(self.network.module))
        mixes = has_batch_norm and self.settings.mix
        self._mixed = MixedNetwork(self.network, self.settings.mix) if mixes else None
        if has_batch_norm or "statistics" in self.calibration:
            self.fit = InputFit(self.network, self.calibration, self.settings, self.name)
            self.recent = RecentGaps(self.calibration, self.network.device)
            if self.recent.limit is None:
                self.notes.append(
                    "With three or more source scans, it would also find milder shifts, and know "
                    f"when a single picture needs no adapting. {GET_CALIBRATION}"
                )
        elif norm_layers(self.network.module):
            given = self.settings.model_dump(include={"lr", "steps"}, exclude_unset=True)
            self.learner = TSD(self.name, self.network, TSDSettings(**given), self.conditions)
            self.notes.append(
                "This network keeps no source statistics, so it gets guarded tsd. Source scans "
                f"would let it correct shifted input, which gains more. {GET_CALIBRATION}"
            )
        else:
            self.notes.append("This network has no batch, instance or group norm to adapt by.")

    def look(self, case: TensorCase) -> TensorCase:
        self._mixing = False
        if self.learner:
            self.learner.outcome = Outcome("adapted", "Self-distilled by tsd.")
            self.learner.look(case)
            self.outcome = self.learner.outcome
            return case
        if self.fit is None:
            self.outcome = Outcome("source", self.notes[0])
            return case
        picture = case.volume[:, 0, ..., 0, 0].numel() < _FEWEST_SLICES
        self.outcome = Outcome("source")
        if picture and self._mixed and self.recent.limit is None:
            # One picture's gap is mostly its anatomy, so only the guard can judge.
            return self._mix(case, self._mixed, always=True)
        gap = self.fit.reference.gap_of(case)
        found, evidence = self.recent.judge(gap)
        if self.settings.gate and not found:
            self.record("source", f"{evidence}, so it was left alone.")
            return case
        self.record("source", f"{evidence}.")
        if picture and self._mixed:
            return self._mix(case, self._mixed, always=True)
        case = self._correct(case, gap, self.fit)
        if self._mixed and not self.fit.reference.oversampled:
            return self._mix(case, self._mixed, always=False)
        return case

    def step(self, batch: Tensor) -> Tensor:
        return self.learner.step(batch) if self.learner else self.predict(batch)

    def predict(self, batch: Tensor) -> Tensor:
        return self._mixed(batch) if self._mixed and self._mixing else super().predict(batch)

    def idle_reason(self, case: TensorCase) -> str | None:
        if not (self.learner and self.learner.idle_reason(case)):
            return None
        return "tsd predicts its only batch before learning. Add `source`, or reset less often"

    def _correct(self, case: TensorCase, gap: Gap, fit: InputFit) -> TensorCase:
        corrected = fit.corrected(case, gap)
        closed = gap.closed_by(fit.reference.gap_of(corrected))
        if self.settings.gate and not closed >= _LEAST_CLOSED:
            self.record("source", f"Shading and tone explain only {max(0, closed):.0%} of that.")
            return case
        self.record("adapted", f"Correcting the input closed {closed:.0%}.")
        return corrected

    def _mix(self, case: TensorCase, mixed: MixedNetwork, always: bool) -> TensorCase:
        mixed.measure(case)
        if always or self._rate(case, mixed) > self._rate(case, self.predict) + _LEAST_GAIN:
            self._mixing = True
            self.record("adapted", "Its statistics were mixed with the source's.")
        return case

    def _rate(self, case: TensorCase, predict: Callable[[Tensor], Tensor]) -> float:
        return quality_of(*HeldPrediction(case, self.output, predict).mask())

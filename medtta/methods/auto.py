from collections.abc import Callable
from copy import deepcopy

from torch import Tensor

from medtta.dense.case import Case
from medtta.methods.base import Adapter
from medtta.methods.calibration import Calibration
from medtta.methods.harmonize import Harmonize, HarmonizeSettings, InputFit
from medtta.methods.normalisation import GET_CALIBRATION, use_ttn
from medtta.methods.outcome import Outcome
from medtta.methods.reference import Gap
from medtta.methods.site import RecentGaps
from medtta.methods.tsd import TSD, TSDSettings
from medtta.norms.convert import batch_norm_layers, norm_layers

_FEWEST_SLICES = 4  # on fewer, an input fit would undo the anatomy along with the scanner
_LEAST_CLOSED = 0.2  # the share of the gap that a real correction closes


class AutoSettings(HarmonizeSettings):
    guard: bool = True
    gate: bool = True  # False adapts to every scan, shifted or not


class Auto(Adapter[AutoSettings]):
    """Leaves a scan alone unless it is shifted. Then, under the guard:

    a volume has its input corrected, as by `harmonize`;
    a single picture has its statistics mixed with the source's, as by `ttn`;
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
        self._mixed: Callable[[Tensor], Tensor] | None = None
        self._mixing = False
        module = self.network.module
        if batch_norm_layers(module):
            mixing = deepcopy(self.network, {id(weight): weight for weight in module.parameters()})
            use_ttn(mixing.module, Calibration())
            self._mixed = mixing.forward  # not as a module, since it holds nothing to save
        if batch_norm_layers(module) or "statistics" in self.calibration:
            self.fit = InputFit(self.network, self.calibration, self.settings, self.name)
            self.recent = RecentGaps(self.calibration, self.network.device)
            if self.recent.limit is None:
                self.notes.append(
                    "With three or more source scans, it would also find milder shifts, and know "
                    f"when a single picture needs no adapting. {GET_CALIBRATION}"
                )
        elif norm_layers(module):
            self.learner = TSD(self.name, self.network, TSDSettings(), self.conditions)
            self.notes.append(
                "This network keeps no source statistics, so it gets guarded tsd. Source scans "
                f"would let it find shifts and correct the input, which gains more. {GET_CALIBRATION}"
            )
        else:
            self.notes.append("This network has no batch, instance or group norm to adapt by.")

    def look(self, case: Case) -> Case:
        self._mixing = False
        if self.learner:
            self.learner.outcome = Outcome("adapted", "Self-distilled by tsd.")
            self.learner.look(case)
            self.outcome = self.learner.outcome
            return case
        if self.fit is None:
            self.outcome = Outcome("source", self.notes[0])
            return case
        picture = self._mixed is not None and case.volume[:, 0, ..., 0, 0].numel() < _FEWEST_SLICES
        if picture and self.recent.limit is None:
            # One picture's gap is mostly its anatomy, so only the guard can judge.
            return self._mix(case, "")
        gap = self.fit.reference.gap_of(case)
        found, evidence = self.recent.judge(gap)
        if self.settings.gate and not found:
            self.outcome = Outcome("source", f"{evidence}, so it was left alone.")
            return case
        if picture:
            return self._mix(case, f"{evidence}. ")
        return self._correct(case, gap, self.fit, evidence)

    def step(self, batch: Tensor) -> Tensor:
        return self.learner.step(batch) if self.learner else self.predict(batch)

    def predict(self, batch: Tensor) -> Tensor:
        return self._mixed(batch) if self._mixed and self._mixing else self.network(batch)

    def idle_reason(self, slices: int) -> str | None:
        return self.learner.idle_reason(slices) if self.learner else None

    def _mix(self, case: Case, evidence: str) -> Case:
        self._mixing = True
        self.outcome = Outcome("adapted", f"{evidence}Its statistics were mixed with the source's.")
        return case

    def _correct(self, case: Case, gap: Gap, fit: InputFit, evidence: str) -> Case:
        corrected = fit.corrected(case, gap)
        left = fit.reference.gap_of(corrected)
        closed = 1 - left.shallow_size(left.values - left.aim) / max(gap.shallow_size(gap.values - gap.aim), 1e-12)
        if self.settings.gate and not closed >= _LEAST_CLOSED:
            reason = f"{evidence}, but shading and tone explain only {max(0, closed):.0%} of that."
            self.outcome = Outcome("source", reason)
            return case
        self.outcome = Outcome("adapted", f"{evidence}. Correcting the input closed {closed:.0%}.")
        return corrected

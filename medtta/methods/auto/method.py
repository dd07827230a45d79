from torch import Tensor

from medtta.adapter.base import Fraction, FrozenAdapter
from medtta.adapter.gradient import norm_weights
from medtta.adapter.normalisation import GET_CALIBRATION
from medtta.adapter.reference import SHIFT
from medtta.adapter.state_file import Fields
from medtta.methods.auto.mixing import MixedNetwork
from medtta.methods.auto.site import RecentGaps
from medtta.methods.harmonize import Harmonize, HarmonizeSettings, InputFit
from medtta.methods.tsd import TSD, TSDSettings
from medtta.models.windows import Predict, TensorCase
from medtta.norms import batch_norm_layers
from medtta.quality.anatomy import Appearance
from medtta.quality.candidate import Candidate
from medtta.quality.guard import Decision, Guard, Outcome


class AutoSettings(HarmonizeSettings):
    guard: bool = True
    gate: bool = True
    """Leave a scan alone unless it is shifted."""
    mix: Fraction = 0.3
    """A picture's share in batch norm's statistics. A volume's is twice as large."""


class Auto(FrozenAdapter[AutoSettings]):
    """Leaves a scan alone unless it is shifted. Then it offers the guard candidates:

    the scan's own statistics mixed into batch norm, as by `ttn`;
    its input corrected, as by `harmonize`, with that mixing too if mixing helped;
    or, where no source statistics are known at all, the prediction of `tsd`.
    """

    summary = "The default: adapts shifted scans in several ways, and lets the guard choose"
    Settings = AutoSettings
    search_space = Harmonize.search_space
    untracked = frozenset({"_mixed", "_mixing"})
    learns = True
    whole_case = True

    @classmethod
    def wanted_calibration(cls, settings: AutoSettings) -> frozenset[str]:
        return frozenset({"statistics", "shift", "anatomy"})

    def setup(self) -> None:
        self.fit: InputFit | None = None
        self.learner: TSD | None = None
        self._mixed: MixedNetwork | None = None
        self._mixing: Predict | None = None
        has_batch_norm = bool(batch_norm_layers(self.network.module))
        if has_batch_norm and self.settings.mix:
            self._mixed = MixedNetwork(self.network)
        if has_batch_norm or "statistics" in self.calibration:
            self.fit = InputFit(self.network, self.calibration, self.settings, self.name)
            self.recent = RecentGaps(self.calibration, self.network.device)
            if self.recent.limit is None or not self.anatomy.known:
                self.notes.append(
                    "With three or more source scans, it would also find milder shifts, know "
                    f"which structures are organs, and notice wrong scans. {GET_CALIBRATION}"
                )
        elif norm_weights(self.network.module):
            given = self.settings.model_dump(include={"lr", "steps"}, exclude_unset=True)
            self.learner = TSD(self.name, self.network, TSDSettings(**given), self.conditions)
            self.notes.append(
                "This network keeps no source statistics, so it gets guarded tsd. Source scans "
                f"would let it correct shifted input, which gains more. {GET_CALIBRATION}"
            )
        else:
            self.notes.append(f"This network has no norm layers to adapt by. {GET_CALIBRATION}")

    def stored_fields(self) -> Fields:
        if self.fit:
            own = {"shift.gaps": self.recent.gaps, **self.fit.recent.stored_fields()}
            return {**super().stored_fields(), **own}
        return self.learner.stored_fields() if self.learner else super().stored_fields()

    def keeps_network(self) -> bool:
        return type(self) is Auto and self.learner is None

    def look(self, case: TensorCase) -> TensorCase:
        self._mixing = None
        if self.learner:
            self.learner.outcome = Outcome("adapted", "Self-distilled by tsd.")
            self.learner.look(case)
            self.outcome = self.learner.outcome
            return case
        if self.fit is None:
            self.outcome = Outcome("source", self.notes[0])
            return case
        seen = self._corrected_if_shifted(case, self.fit)
        if self._may_mix(case) and self.outcome.decision == "adapted" and not self.settings.guard:
            self._mixing = self._mix(seen)
        return seen

    def propose(self, case: TensorCase, guard: Guard | None) -> list[Candidate]:
        if guard and guard.anatomy.flaw_in_appearance(Appearance(case)):
            self.record("source", "It seems unsuitable, so it was left alone.")
            return [guard.plain]
        seen = self.look(case)
        if guard is None or self.learner or self.outcome.decision == "source":
            return [self.stepping(seen)]
        found, mixing_helps = [], False
        if self._may_mix(case):
            found.append(self.candidate("with mixed statistics", case, self._mix(case)))
            mixing_helps = found[0].mask.finite and guard.gain(found[0]) > 0
        if seen is not case and mixing_helps:
            found.append(self.candidate("corrected and mixed", seen, self._mix(seen)))
        elif seen is not case:
            found.append(self.candidate("with corrected input", seen, self.predict))
        return found

    def step(self, batch: Tensor) -> Tensor:
        return self.learner.step(batch) if self.learner else self.predict(batch)

    def predict(self, batch: Tensor) -> Tensor:
        if self.learner:
            return self.learner.predict(batch)
        return self._mixing(batch) if self._mixing else super().predict(batch)

    def idle_reason(self, case: TensorCase) -> str | None:
        if not (self.learner and self.learner.idle_reason(case)):
            return None
        return "tsd predicts its only batch before learning. Add `source`, or reset less often"

    def _corrected_if_shifted(self, case: TensorCase, fit: InputFit) -> TensorCase:
        only_mixes = case.is_picture and self._mixed is not None
        if only_mixes and self.recent.limit is None:
            return case  # one picture's gap is mostly its anatomy, so only the guard can judge
        gap = fit.reference.gap_of(case)
        shifted, evidence = self.recent.judge(gap)
        if self.settings.gate and not shifted:
            self.record("source", f"{evidence}, so it was left alone.")
            return case
        self.record("adapted", f"{evidence}.")
        if only_mixes:
            return case
        corrected = fit.corrected(case, gap)
        if self.settings.guard and self.anatomy.organs is not None and self.anatomy.organs.all():
            return corrected  # there is no lesion to invent, so the guard can judge it
        closed = gap.closed_by(fit.reference.gap_of(corrected))
        if self.settings.gate and not closed >= SHIFT.least_closed:
            decision: Decision = "adapted" if self._may_mix(case) else "source"
            self.record(decision, f"Shading and tone explain only {max(0, closed):.0%} of that.")
            return case
        self.record("adapted", f"Correcting the input closed {closed:.0%}.")
        return corrected

    def _may_mix(self, case: TensorCase) -> bool:
        """A volume's statistics are not those of slices that were chosen for their lesions."""
        return bool(
            self._mixed and self.fit and (case.is_picture or not self.fit.reference.oversampled)
        )

    def _mix(self, case: TensorCase) -> Predict:
        assert self._mixed is not None
        return self._mixed.measured(case, min(1, self.settings.mix * (1 if case.is_picture else 2)))

"""Trying every candidate on one site, within its time."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from medtta.atomic import write_text
from medtta.commissioning.budget import Budget, OutOfTimeError
from medtta.commissioning.choosing import DEFAULT, has_something_to_learn, reliance_from
from medtta.commissioning.fine_tuning import TUNED, FineTuner, trusted
from medtta.commissioning.labels import Label, SiteLabels, doubt_about
from medtta.commissioning.roles import folds
from medtta.commissioning.site import SiteScans
from medtta.commissioning.trials import CandidateModel, TrialMasks, Trials
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.errors import InputError
from medtta.names import BASELINE
from medtta.runs.plan.fingerprints import ChangedError, digest
from medtta.training.cases import SourceCase

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 16


class Comparison:
    """Making one runs `auto` and the unadapted network, which every choice needs."""

    def __init__(
        self,
        site: SiteScans,
        candidates: Sequence[CandidateModel],
        source: tuple[Sequence[SourceCase], str],
        cache: Path,
        seed: int,
        budget: Budget,
        trust_labels: bool,
    ) -> None:
        self.site, self.trials = site, Trials(site, cache, seed)
        self.candidates = {candidate.method.label: candidate for candidate in candidates}
        self.steps = 0
        self.partly_labelled: set[str] = set()
        self._seed, self._budget, self._trust_labels = seed, budget, trust_labels
        logger.info("Trying %s on %d scan(s).", ", ".join(self.candidates), len(site.working))
        first = self.trials.run(self.candidates[DEFAULT], site.working, budget.share(0.4))
        if len(first.columns) < len(site.working):
            site.notes.append(f"The time allowed only {len(first.columns)} scan(s) to be tried.")
        unadapted = self.trials.run(self.candidates[BASELINE], [*first.columns])
        failures = first.failures | unadapted.failures
        for failure in failures.values():
            site.report(f"{failure} The scan was left out.")
        checked = {c: self._checked(c, first) for c in first.columns if c not in failures}
        if not checked:
            raise InputError(f"Site {site.working[0].site}: every scan failed. {site.problems[-1]}")
        self.masks = {BASELINE: unadapted.of(checked), DEFAULT: first.of(checked)}
        self.cases = self._suitable(self.masks[DEFAULT])
        start = self.candidates[BASELINE]
        self.labels = SiteLabels(site, self.masks[DEFAULT], _organs(start, site))
        self.fine_tuner = FineTuner(
            site, self.labels, self.trials, start, self.masks[DEFAULT], *source, seed
        )
        self._rows = [self._evidence(label, self.masks[label], self.cases) for label in self.masks]

    @property
    def evidence(self) -> pd.DataFrame:
        return pd.concat(self._rows, ignore_index=True)

    @property
    def labelled(self) -> list[Case]:
        return [case for case in self.cases if case.label]

    def try_the_rest(self, steps: int) -> None:
        """One that fails, or that the time does not allow, drops out with a note."""
        others = [label for label in self.candidates if label not in self.masks]
        for label in (TUNED, *others):
            try:
                self._fine_tune(steps) if label == TUNED else self._try(label)
            except OutOfTimeError:
                self.site.notes.append(f"The time did not allow {label} to be tried.")
            except ChangedError:
                raise
            except InputError as error:
                self.site.report(f"{label} could not be tried. {error}")

    def finalist(self, label: str) -> CandidateModel:
        """A bound holds only for a frozen model, so then each scan starts afresh."""
        candidate = self.candidates[label]
        frozen = replace(candidate, method=replace(candidate.method, reset="case"))
        return frozen if self.site.kept_aside else candidate

    def score_kept_aside(self, label: str) -> pd.DataFrame:
        masks = self.trials.run(self.finalist(label), self.site.kept_aside)
        cases = [case for case in masks.columns if self._checked(case, masks).label]
        return self._evidence(label, masks, cases)

    def _checked(self, case: Case, masks: TrialMasks) -> Case:
        """The case, without its label if that seems wrong."""
        if not case.label or self._trust_labels:
            return case
        if doubt := doubt_about(case, masks.mask(case), self.site):
            self.site.report(
                f"{case.label}: {doubt} The label was not used. If it is right, and the network "
                "wrong, add --trust-labels."
            )
        return replace(case, label=None) if doubt else case

    def _suitable(self, masks: TrialMasks) -> list[Case]:
        """A label shows that its scan belongs here, whatever the scan looks like."""
        flaws = {c: row.unsuitable for c, row in masks.columns.items() if not c.label}
        flaws = {case: flaw for case, flaw in flaws.items() if flaw}
        if len(flaws) == len(masks.columns):
            case = next(iter(flaws))
            raise InputError(
                f"Site {case.site}: no scan seems to be one for this network. "
                f"{case.name}: {flaws[case]}"
            )
        self.site.notes += [f"{case.name} was left out. {flaw}" for case, flaw in flaws.items()]
        return [case for case in masks.columns if case not in flaws]

    def _try(self, label: str) -> None:
        self._budget.check()
        masks = self.trials.run(self.candidates[label], self.cases, self._budget)
        if len(masks.columns) < len(self.cases):
            raise OutOfTimeError
        self.masks[label] = masks
        self._rows.append(self._evidence(label, masks, self.cases))

    def _fine_tune(self, steps: int) -> None:
        if not (self.labelled or has_something_to_learn(self.evidence)):
            self.site.notes.append(
                "The network was not fine-tuned. There are no labels, and auto's masks seem no "
                "better than the network's own, so it has nothing to learn from them."
            )
            return
        left_out = folds(self.labelled, self._seed)
        # The folds get half the steps, so cross-validation errs against fine-tuning.
        steps = self._affordable(steps, 1 + len(left_out) / 2)
        rows = []
        for number, patients in enumerate(left_out, 1):
            logger.info("Cross-validating fine-tuning: fold %d of %d.", number, len(left_out))
            learnt = [case for case in self.cases if case.patient not in patients]
            scored = [case for case in self.labelled if case.patient in patients]
            student = self._tuned(learnt, steps // 2)
            rows.append(self._evidence(TUNED, self.trials.run(student, scored), scored))
        logger.info("Fine-tuning for %d steps, with %d label(s).", steps, len(self.labelled))
        tuned = self._tuned(self.cases, steps)
        unlabelled = [case for case in self.cases if not case.label]
        masks = self.trials.run(tuned, unlabelled)
        self._rows += [*rows, self._evidence(TUNED, masks, unlabelled)]
        self.candidates[TUNED], self.masks[TUNED], self.steps = tuned, masks, steps

    def _tuned(self, cases: Sequence[Case], steps: int) -> CandidateModel:
        rows = self.evidence
        rows = rows[rows["case"].isin([case.name for case in cases])]
        auto_dice = rows.loc[rows["contender"] == DEFAULT, "dice"].mean()
        student = self.fine_tuner.tuned(cases, auto_dice, steps, self._budget)
        # Blank labels teach nothing about what a true lesion looks like.
        reliance = reliance_from(rows) if self.labels.drawn_in(cases) else "low"
        return self.fine_tuner.guarded(student, reliance)

    def _affordable(self, steps: int, trainings: float) -> int:
        """Halved until they fit. The answer is kept, so that resuming does not change it."""
        self._budget.check()
        first = self.fine_tuner.first_masks
        key = digest(first.folder.name, [c.name for c in self.labelled], steps, self._budget.asked)
        file = self.trials.place(key) / "steps"
        if not file.exists():
            drawn = [case for case in self.labelled if self.labels.drawn_in([case])]
            sample = (drawn or trusted(first, [c for c in self.cases if not c.label]))[:1]
            pace, fitting = self.fine_tuner.seconds_per_step(sample), steps
            while fitting * trainings * pace > 0.6 * self._budget.left:
                if (fitting := fitting // 2) < _FEWEST_STEPS:
                    raise OutOfTimeError
            write_text(file, str(fitting))
        if (fitting := int(file.read_text())) < steps:
            self.site.notes.append(f"The time allowed {fitting} steps of fine-tuning, not {steps}.")
        return fitting

    def _evidence(self, candidate: str, masks: TrialMasks, cases: Sequence[Case]) -> pd.DataFrame:
        rows = []
        for case in cases:
            if case in masks.failures:
                self.site.report(f"{masks.failures[case]} That counts against {candidate}.")
            columns = masks.columns[case]
            pair = (masks.mask(case), self.labels.read(case)) if case.label else None
            if pair and pair[1].is_partial:
                self.partly_labelled.add(case.name)
            for value, name in self.site.classes.scored.items():
                figures = columns.estimates.get(value, np.nan), columns.volumes[value]
                dice = _dice(*pair, value) * (case not in masks.failures) if pair else np.nan
                rows.append((candidate, case.patient, case.name, name, *figures, dice))
        figure_names = ["estimate", "volume", "dice"]
        names = ["contender", "patient", "case", "structure", *figure_names]
        return pd.DataFrame(rows, columns=names).astype(dict.fromkeys(figure_names, float))


def _organs(candidate: CandidateModel, site: SiteScans) -> set[int]:
    """The labels of the structures that, by the source's scans, every patient has."""
    organs = candidate.anatomy.organs
    drawn = site.channel_labels.drawn[site.output.kind == "softmax" :]
    return set() if organs is None else set(compress(drawn, organs.flatten())) - {0}


def _dice(mask: Mask, label: Label, value: int) -> float:
    """Over the labelled voxels. Drawing nothing where there is nothing scores 1."""
    if value in label.undrawn:
        return np.nan
    ours, true = mask.select(value), label.mask.select(value)
    if label.mask.unlabelled is not None:
        ours &= ~label.mask.unlabelled
    total = np.count_nonzero(ours) + np.count_nonzero(true)
    return 2 * np.count_nonzero(ours & true) / total if total else 1.0

"""Trying every contender on one site, within its time."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from medtta.atomic import write_text
from medtta.commissioning.budget import Budget, OutOfTimeError
from medtta.commissioning.choosing import DEFAULT, has_something_to_learn
from medtta.commissioning.roles import folds
from medtta.commissioning.site import SiteScans
from medtta.commissioning.teaching import TUNED, Teacher, trusted
from medtta.commissioning.trials import Contender, TrialMasks, Trials
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.errors import InputError
from medtta.names import BASELINE
from medtta.runs.plan.fingerprints import ChangedError, digest
from medtta.source.cases import SourceCase

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 16


class Contest:
    """Making one runs `auto` and the unadapted network, which every choice needs."""

    def __init__(
        self,
        site: SiteScans,
        contenders: Sequence[Contender],
        source: tuple[Sequence[SourceCase], str],
        cache: Path,
        seed: int,
        budget: Budget,
    ) -> None:
        self.site, self.trials = site, Trials(site, cache, seed)
        self.contenders = {contender.method.label: contender for contender in contenders}
        self.steps = 0
        self.partly_labelled: set[str] = set()
        self._seed, self._budget = seed, budget
        logger.info("Trying %s on %d scan(s).", ", ".join(self.contenders), len(site.working))
        first = self.trials.run(self.contenders[DEFAULT], site.working, budget.share(0.4))
        if len(first.columns) < len(site.working):
            site.notes.append(f"The time allowed only {len(first.columns)} scan(s) to be tried.")
        # A label shows that its scan belongs here, whatever the scan looks like.
        self.cases = [c for c, row in first.columns.items() if c.label or not row.unsuitable]
        if not self.cases:
            raise InputError(
                f"Site {site.working[0].site}: no scan seems to be one for this network. "
                f"{site.working[0].name}: {first.columns[site.working[0]].unsuitable}"
            )
        site.notes += [
            f"{case.name} was left out. {first.columns[case].unsuitable}"
            for case in first.columns
            if case not in self.cases
        ]
        self.teacher = Teacher(site, self.trials, self.contenders[BASELINE], first, *source, seed)
        self.masks = {BASELINE: self.trials.run(self.contenders[BASELINE], [*first.columns])}
        self.masks[DEFAULT] = first
        self._rows = [self._evidence(label, self.masks[label], self.cases) for label in self.masks]

    @property
    def evidence(self) -> pd.DataFrame:
        return pd.concat(self._rows, ignore_index=True)

    @property
    def labelled(self) -> list[Case]:
        return [case for case in self.cases if case.label]

    def try_the_rest(self, steps: int) -> None:
        """One that fails, or that the time does not allow, drops out with a note."""
        others = [label for label in self.contenders if label not in self.masks]
        for label in (TUNED, *others):
            try:
                self._fine_tune(steps) if label == TUNED else self._try(label)
            except OutOfTimeError:
                self.site.notes.append(f"The time did not allow {label} to be tried.")
            except ChangedError:
                raise
            except InputError as error:
                self.site.report(f"{label} could not be tried. {error}")

    def finalist(self, label: str) -> Contender:
        """A bound holds only for a frozen model, so then each scan starts afresh."""
        contender = self.contenders[label]
        frozen = replace(contender, method=replace(contender.method, reset="case"))
        return frozen if self.site.kept_aside else contender

    def score_kept_aside(self, label: str) -> pd.DataFrame:
        cases = self.site.kept_aside
        return self._evidence(label, self.trials.run(self.finalist(label), cases), cases)

    def _try(self, label: str) -> None:
        self._budget.check()
        masks = self.trials.run(self.contenders[label], self.cases, self._budget)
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
        self.contenders[TUNED], self.masks[TUNED], self.steps = tuned, masks, steps

    def _tuned(self, cases: Sequence[Case], steps: int) -> Contender:
        rows = self.evidence
        own = rows[(rows["contender"] == DEFAULT) & rows["case"].isin([c.name for c in cases])]
        return self.teacher.tuned(cases, own["dice"].mean(), steps, self._budget)

    def _affordable(self, steps: int, trainings: float) -> int:
        """Halved until they fit. The answer is kept, so that resuming does not change it."""
        self._budget.check()
        first = self.teacher.first_masks
        key = digest(first.folder.name, [c.name for c in self.labelled], steps, self._budget.asked)
        file = self.trials.place(key) / "steps"
        if not file.exists():
            sample = self.labelled[:1] or trusted(first, self.cases)[:1]
            pace, fitting = self.teacher.seconds_per_step(sample), steps
            while fitting * trainings * pace > 0.6 * self._budget.left:
                if (fitting := fitting // 2) < _FEWEST_STEPS:
                    raise OutOfTimeError
            write_text(file, str(fitting))
        if (fitting := int(file.read_text())) < steps:
            self.site.notes.append(f"The time allowed {fitting} steps of fine-tuning, not {steps}.")
        return fitting

    def label_of(self, case: Case) -> Mask:
        first = self.teacher.first_masks
        predicted = first.mask(case) if case in first.columns else None
        label = self.site.label(case, predicted, self.teacher.only_organs)
        if label.unlabelled is not None:
            self.partly_labelled.add(case.name)
        return label

    def _evidence(self, label: str, masks: TrialMasks, cases: Sequence[Case]) -> pd.DataFrame:
        rows = []
        for case in cases:
            columns = masks.columns[case]
            pair = (masks.mask(case), self.label_of(case)) if case.label else None
            for value, name in self.site.classes.scored.items():
                figures = columns.estimates.get(value, np.nan), columns.volumes[value]
                dice = _dice(*pair, value) if pair else np.nan
                rows.append((label, case.patient, case.name, name, *figures, dice))
        figure_names = ["estimate", "volume", "dice"]
        names = ["contender", "patient", "case", "structure", *figure_names]
        return pd.DataFrame(rows, columns=names).astype(dict.fromkeys(figure_names, float))


def _dice(mask: Mask, label: Mask, value: int) -> float:
    """Over the labelled voxels; NaN where neither draws the structure there."""
    ours, true = mask.select(value), label.select(value)
    if label.unlabelled is not None:
        ours &= ~label.unlabelled
    total = np.count_nonzero(ours) + np.count_nonzero(true)
    return 2 * np.count_nonzero(ours & true) / total if total else np.nan

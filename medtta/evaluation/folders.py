"""Scoring a folder of any tool's masks against a folder of labels."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from medtta.config.evaluation import Evaluation
from medtta.config.sites import Renumbering
from medtta.config.validation import validated
from medtta.data.cohorts.pairing import Pairing, pair_masks
from medtta.data.cohorts.structures import evident_structures
from medtta.data.io.alignment import extended, rearranged
from medtta.data.io.dicom.index import label_modality
from medtta.data.io.formats.checks import check_size
from medtta.data.io.labels import extent, ignored_by_dataset, may_be_cropped, read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.numbering import Ignored, LabelMap, Numbering
from medtta.data.io.sources import ImageSource, Structures, files_of
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.evaluation.comparison import metrics_table, tolerance_note
from medtta.evaluation.display import Table
from medtta.evaluation.doubts import (
    check_labelled,
    log_doubts,
    log_mixed_names,
    log_unmatched_values,
)
from medtta.evaluation.metrics import Measures, measure, score_masks
from medtta.evaluation.summary import summarise
from medtta.names import class_name, some_of

log = logging.getLogger(__name__)

MOST_UNNAMED_CLASSES = 200

Pairs = Mapping[str, tuple[ImageSource, ImageSource]]


@dataclass(frozen=True, repr=False)
class Scored:
    """Printing it gives each class's means."""

    scores: pd.DataFrame
    """A row per case and class."""
    failed: list[str]

    def table(self) -> Table:
        study = {"method": "", "site": "", "patient": self.scores["case"], "seed": 0, "round": 1}
        table = metrics_table(summarise(self.scores.assign(**study)))
        return replace(table, notes=[tolerance_note(self.scores), *table.notes])

    def __repr__(self) -> str:
        return str(self.table())


def evaluate(
    predictions: str | Path,
    labels: str | Path,
    *,
    classes: Mapping[int, str] | None = None,
    settings: Evaluation | None = None,
    voxels: bool = False,
    resample: bool = False,
    ignore_labels: Ignored = (),
    label_map: LabelMap | None = None,
    prediction_map: LabelMap | None = None,
) -> Scored:
    """Score every pair of masks. One that cannot be read is logged, and fails alone.

    `classes` defaults to every value in any mask; `voxels` says that the spacing is not real.
    `ignore_labels` and `label_map` are as for a site; `prediction_map` renumbers the predictions.
    """
    of_predictions = validated(Renumbering, {"label_map": prediction_map or {}}, "--prediction-map")
    given = {"label_map": label_map or {}, "ignore_labels": list(ignore_labels)}
    of_labels = validated(Renumbering, given, "--label-map")
    if not (classes or label_map or prediction_map):
        evident = evident_structures(Path(predictions), Path(labels), of_labels.ignore_labels)
        classes = dict(enumerate(evident, 1))
    scorer = _Scorer(
        classes or {}, settings or Evaluation(), voxels, resample, of_predictions, of_labels
    )
    return scorer.score(predictions, labels)


@dataclass(frozen=True)
class _Measured:
    rows: list[Measures]
    grid: Grid
    predicted: set[int]
    true: set[int]
    names: Mapping[int, str]


@dataclass(frozen=True)
class _Scorer:
    classes: Mapping[int, str]
    settings: Evaluation
    voxels: bool
    resample: bool
    of_predictions: Renumbering
    of_labels: Renumbering
    lacking: frozenset[Structures] = frozenset()
    """Cases that have files for other structures only."""
    white_is_a_class: bool = False
    """Whether a mask that holds only 255 keeps that value."""

    def score(self, predictions: str | Path, labels: str | Path) -> Scored:
        if self.classes:
            self.settings.check(self.classes)
        pairs = _reported(pair_masks(predictions, labels, self._names), predictions, labels).pairs
        scorer = replace(self, lacking=frozenset(self._lacking_every_class(pairs)))
        cases = scorer._measure(pairs)
        if not cases:
            raise InputError(f"{predictions}: no case could be scored. Mend the problems above.")
        if not self.classes:
            doubted = {case: pairs[case] for case in _white_taken_for_one(cases)}
            cases |= replace(scorer, white_is_a_class=True)._measure(doubted)
            log_mixed_names(case.names for case in cases.values())
        predicted = set().union(*(case.predicted for case in cases.values()))
        true = set().union(*(case.true for case in cases.values()))
        found = {value: class_name(value) for value in predicted | true}
        classes = dict(sorted((self.classes or found).items())) or {1: class_name(1)}
        self.settings.check(classes)
        scores = pd.DataFrame(
            {"case": name} | row
            for name, case in cases.items()
            for row in self._with_absent_classes(case.rows, case.grid, classes)
        )
        # Whoever gave a map has said what that side's values mean.
        mapped = bool(self.of_labels.label_map)
        only_predicted = set() if mapped or self.of_predictions.label_map else predicted - true
        log_unmatched_values(only_predicted, set() if mapped else true - predicted, self.classes)
        log_doubts(scores)
        return Scored(scores, [case for case in pairs if case not in cases])

    @property
    def _names(self) -> list[str]:
        """Of every structure that the user has mentioned."""
        keys = [*self.classes.values(), *self.of_labels.ignore_labels]
        keys += [*self.of_predictions.label_map, *self.of_labels.label_map]
        return [key for key in keys if isinstance(key, str) and not key.isdecimal()]

    def _lacking_every_class(self, pairs: Pairs) -> Iterator[Structures]:
        """Tools write no file for what they do not find. If no case has one, names are wrong."""
        for index, side in enumerate((self.of_predictions, self.of_labels)):
            knows = Numbering(self.classes, side.label_map).knows
            cases = [one for pair in pairs.values() if isinstance(one := pair[index], Structures)]
            lacking = [one for one in cases if not any(knows(name) for name, _ in one.parts)]
            yield from lacking if len(lacking) < len(cases) else []

    def _measure(self, pairs: Pairs) -> dict[str, _Measured]:
        measured = {}
        for case, sources in tqdm(pairs.items(), unit="case", leave=False, disable=None):
            try:
                prediction, reference = self._read(*sources)
                check_labelled(reference, sources[1])
                predicted, true = map(self._values, (prediction, reference), sources)
            except InputError as error:
                log.error("Not scored: %s", error)
                continue
            present = self.classes or {v: class_name(v) for v in sorted(predicted | true)}
            rows = score_masks(prediction, reference, present, self.settings)
            measured[case] = _Measured(rows, reference.grid, predicted, true, reference.names)
        return measured

    def _read(self, predicted: ImageSource, label: ImageSource) -> tuple[Mask, Mask]:
        declared = ignored_by_dataset(label, self.of_labels.label_map)
        ignored = (*self.of_labels.ignore_labels, *declared)
        of_label = self.of_labels.model_copy(update={"ignore_labels": ignored})
        if may_be_cropped(label):
            grid = _grid_for_both(predicted, label) if may_be_cropped(predicted) else None
            prediction = self._mask(predicted, self.of_predictions, grid)
            reference = self._mask(label, of_label, prediction.grid, prediction.names)
            if prediction.names and not (self.classes or of_label.label_map):
                _log_unscored_segments(label, reference, ignored)
        else:
            reference = self._mask(label, of_label)
            prediction = self._prediction_on(reference, predicted, label)
        if reference.unlabelled is not None:
            prediction = prediction.unlabelled_at(reference.unlabelled)
        if self.voxels:
            reference = replace(reference, grid=replace(reference.grid, measured=False))
        return prediction, reference

    def _mask(
        self,
        source: ImageSource,
        side: Renumbering,
        grid: Grid | None = None,
        partner: Mapping[int, str] | None = None,
    ) -> Mask:
        """Without classes, named structures take the numbers that they have in their partner."""
        white = {255: class_name(255)} if self.white_is_a_class else {}
        label_map = side.label_map
        if isinstance(source, Structures) and source in self.lacking:
            label_map = {source.parts[0][0]: 0}
        return read_mask(
            source,
            grid,
            classes=self.classes or partner or white,
            label_map=label_map,
            ignored=side.ignore_labels,
            resample=self.resample,
        )

    def _prediction_on(self, reference: Mask, source: ImageSource, label: ImageSource) -> Mask:
        if self.resample or may_be_cropped(source):
            return self._mask(source, self.of_predictions, reference.grid, reference.names)
        mask = self._mask(source, self.of_predictions, None, reference.names)
        stored = rearranged(mask.stored, mask.grid, reference.grid)
        if stored is None:
            raise InputError(
                f"{source} ({mask.grid}) is on another grid than {label} ({reference.grid}). "
                "Check that they belong together; if so, add --resample."
            )
        return replace(mask, stored=stored, grid=reference.grid)

    def _values(self, mask: Mask, source: ImageSource) -> set[int]:
        held = mask.values()
        if len(held) > MOST_UNNAMED_CLASSES and not self.classes:
            raise InputError(
                f"{source}: holds {len(held)} different values, like a scan and not a mask. "
                "If it is a mask, name the classes to score with --class."
            )
        return set(held)

    def _with_absent_classes(
        self, rows: list[Measures], grid: Grid, classes: Mapping[int, str]
    ) -> list[Measures]:
        """A class that only other cases hold is empty in both masks of this one."""
        nothing = np.zeros((1, 1, 1), bool)
        absent = measure(nothing, nothing, grid.spacing, self.settings.tolerance)
        complete = {name: {"class": name, **absent, "region": False} for name in classes.values()}
        return list((complete | {str(row["class"]): row for row in rows}).values())


def _reported(pairing: Pairing, predictions: str | Path, labels: str | Path) -> Pairing:
    if pairing.unpaired:
        log.warning("Not scored, as no label pairs with them: %s", ", ".join(pairing.unpaired))
    if pairing.spare:
        log.warning("Not scored, as no prediction pairs with them: %s", ", ".join(pairing.spare))
    if not pairing.pairs:
        raise InputError(
            f"{predictions}: no mask here pairs with one in {labels}. "
            "Check both paths, and give each prediction its label's name."
        )
    return pairing


def _log_unscored_segments(label: ImageSource, reference: Mask, ignored: Ignored) -> None:
    """Without classes, only the segments that the prediction has too are scored."""
    if isinstance(label, Structures) or label_modality(files_of(label)[0]) == "RTSTRUCT":
        return
    whole = read_mask(label, ignored=ignored)
    drawn = [whole.names[value] for value in whole.values() if value in whole.names]
    if dropped := [name for name in drawn if name not in reference.names.values()]:
        log.warning(
            "%s: %s went unscored, since the prediction has no such segment. "
            "Name every class with --class.",
            label,
            some_of(dropped),
        )


def _grid_for_both(predicted: ImageSource, label: ImageSource) -> Grid | None:
    """The prediction's grid, grown so that no part of the label is cut off."""
    (own, marked), (other, labelled) = extent(predicted), extent(label)
    grid = own if own and len(marked) else other or own
    if grid is None or not grid.oriented:
        return grid
    grid = extended(grid, np.concatenate([marked, labelled]))
    check_size(files_of(label)[0], grid.shape)
    return grid


def _white_taken_for_one(cases: Mapping[str, _Measured]) -> list[str]:
    """Among masks of grey levels such as 128 and 255, one that holds only 255 is not binary."""
    held = [values for case in cases.values() for values in (case.predicted, case.true)]
    if not any(255 in values for values in held) or any(values > {1} for values in held):
        return []
    return [name for name, case in cases.items() if {1} in (case.predicted, case.true)]

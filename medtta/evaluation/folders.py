"""Scoring a folder of any tool's masks against a folder of labels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from medtta.config.evaluation import Evaluation
from medtta.data.cohorts.pairing import Pairing, pair_masks
from medtta.data.io.alignment import rearranged
from medtta.data.io.dicom.index import label_modality
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.sources import ImageSource, files_of
from medtta.data.io.volume import Grid
from medtta.errors import InputError
from medtta.evaluation.comparison import metrics_table, tolerance_note
from medtta.evaluation.display import Table
from medtta.evaluation.metrics import Measures, measure, score_masks
from medtta.evaluation.summary import summarise
from medtta.names import class_name

log = logging.getLogger(__name__)

MOST_UNNAMED_CLASSES = 200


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
) -> Scored:
    """Score every pair of masks. One that cannot be read is logged, and fails alone.

    `classes` defaults to every value in any mask; `voxels` says that the spacing is not real.
    """
    scorer = _Scorer(classes or {}, settings or Evaluation(), voxels, resample)
    return scorer.score(predictions, labels)


@dataclass(frozen=True)
class _Scorer:
    classes: Mapping[int, str]
    settings: Evaluation
    voxels: bool
    resample: bool

    def score(self, predictions: str | Path, labels: str | Path) -> Scored:
        if self.classes:
            self.settings.check(self.classes)
        pairs = _reported(pair_masks(predictions, labels), predictions, labels).pairs
        classes = dict(self.classes)
        scored: dict[str, tuple[list[Measures], Grid]] = {}
        for case, sources in tqdm(pairs.items(), unit="case", leave=False, disable=None):
            try:
                prediction, reference = self._read(*sources)
                present = self.classes or _occurring(prediction, reference, sources)
            except InputError as error:
                log.error("Not scored: %s", error)
                continue
            classes |= present
            scored[case] = (
                score_masks(prediction, reference, present, self.settings),
                reference.grid,
            )
        if not scored:
            raise InputError(f"{predictions}: no case could be scored. Mend the problems above.")
        classes = dict(sorted(classes.items())) or {1: class_name(1)}
        self.settings.check(classes)
        rows = [
            {"case": case} | row
            for case, (found, grid) in scored.items()
            for row in self._with_absent_classes(found, grid, classes)
        ]
        return Scored(pd.DataFrame(rows), [case for case in pairs if case not in scored])

    def _read(self, predicted: ImageSource, label: ImageSource) -> tuple[Mask, Mask]:
        if _covers_its_scan(label):
            reference = read_mask(label, classes=self.classes)
            prediction = self._onto(reference, predicted, label)
        else:
            prediction = read_mask(predicted, classes=self.classes)
            reference = self._onto(prediction, label, predicted)
        if self.voxels:
            reference = replace(reference, grid=replace(reference.grid, measured=False))
        return prediction, reference

    def _onto(self, host: Mask, source: ImageSource, host_source: ImageSource) -> Mask:
        """Read a mask onto the grid of its partner, and with its partner's numbering."""
        classes = self.classes or host.names
        if self.resample or not _covers_its_scan(source):
            return read_mask(source, host.grid, classes=classes, resample=self.resample)
        mask = read_mask(source, classes=classes)
        stored = rearranged(mask.stored, mask.grid, host.grid)
        if stored is None:
            raise InputError(
                f"{source} ({mask.grid}) is on another grid than {host_source} ({host.grid}). "
                "Check that they belong together; if so, add --resample."
            )
        return replace(mask, stored=stored, grid=host.grid)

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


def _covers_its_scan(source: ImageSource) -> bool:
    """DICOM and Slicer segmentations may hold only the part of the grid that they mark."""
    file = files_of(source)[0]
    return not (file.name.lower().endswith(".seg.nrrd") or label_modality(file))


def _occurring(
    prediction: Mask, reference: Mask, sources: tuple[ImageSource, ImageSource]
) -> dict[int, str]:
    values: set[int] = set()
    for mask, source in zip((prediction, reference), sources, strict=True):
        held = mask.values()
        if len(held) > MOST_UNNAMED_CLASSES:
            raise InputError(
                f"{source}: holds {len(held)} different values, like a scan and not a mask. "
                "If it is a mask, name the classes to score with --class."
            )
        values.update(held)
    return {value: class_name(value) for value in sorted(values)}

"""A pipeline's calibration: measured on its source scans, or read from a file that must fit it.

Besides the weights, a calibration records what the preprocessing and the network made of a
phantom, so that it serves no other pipeline.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from pydantic import BaseModel, ValidationError

from medtta.adapter.calibration import Calibration
from medtta.config.study import Evaluation
from medtta.data.cohorts.case import Case
from medtta.engine.failures import reading
from medtta.engine.pipeline import Method, Pipeline, SourceCases
from medtta.engine.prediction import predict
from medtta.errors import InputError
from medtta.evaluation.doubts import check_numbering
from medtta.evaluation.metrics import score_masks
from medtta.models.network import Network, weights_hash
from medtta.preprocessing.phantom import Phantom, PreprocessingRecord, Sample
from medtta.preprocessing.prepared import Prepared
from medtta.training.calibration import calibrate
from medtta.training.cases import SourceCase, SourceData

logger = logging.getLogger(__name__)

_SOURCE_SCANS_TRIED = 3


def calibration_for(
    pipeline: Pipeline, methods: Sequence[Method], most_scans: int | None = None
) -> Calibration | None:
    """The config's calibration or else, in memory only, what these methods need of its source."""
    wanted = wanted_parts(methods)
    if pipeline.spec.calibration:
        return given_calibration(pipeline.spec.calibration, pipeline, needed=bool(wanted))
    return (
        measure_calibration(pipeline, wanted, most_scans)
        if wanted and pipeline.spec.source
        else None
    )


def wanted_parts(methods: Sequence[Method]) -> frozenset[str]:
    return frozenset().union(*(method.wanted_calibration() for method in methods))


def given_calibration(file: Path, pipeline: Pipeline, *, needed: bool) -> Calibration | None:
    """Where no method needs it, one that does not fit changes no mask, and so stops nothing."""
    try:
        return checked_calibration(file, pipeline)
    except InputError as error:
        if needed:
            raise
        logger.warning("%s No method needs it, so Dice is estimated without it.", error)
        return None


def measure_calibration(
    pipeline: Pipeline, parts: frozenset[str] | None, most_scans: int | None = None
) -> Calibration:
    hardware = pipeline.spec.model_dump(include={"device", "precision"})
    model, cases = pipeline.model, pipeline.source_cases().cases[:most_scans]
    pipeline.probe(cases[0])  # which stops if the network's output is misread
    check_source_labels(pipeline, cases)
    measured = calibrate(
        model.network, SourceCases(pipeline, cases), parts, **hardware, **model.source_options
    )
    return _with_origin(measured, pipeline, cases[0])


def check_source_labels(pipeline: Pipeline, cases: Sequence[Case]) -> None:
    """Refuse source labels that are numbered otherwise than the network's own masks of them."""
    labelled = [case for case in cases if case.label and not case.label_map]
    rows, classes = [], {}
    for case in labelled[:: -(-len(labelled) // _SOURCE_SCANS_TRIED) or 1]:
        prepared = pipeline.probe(case)
        classes = pipeline.classes_of(prepared).names
        label = case.read_label(prepared.grid, classes).ignoring(prepared.ignored)
        scores = score_masks(
            predict(prepared, pipeline.baseline).mask, label, classes, Evaluation()
        )
        rows += [row | {"case": case.name} for row in scores]
    try:
        if rows:
            check_numbering(pd.DataFrame(rows), classes)
    except InputError as error:
        raise InputError(f"`{labelled[0].site}`: {error}") from None


def load_calibration(files: tuple[Path, ...]) -> Path | Calibration | None:
    """A lone file stays a path, so that a message about it can name it."""
    if len(files) > 1:
        return reduce(or_, map(Calibration.load, files))
    return files[0] if files else None


def _with_origin(calibration: Calibration, pipeline: Pipeline, case: Case) -> Calibration:
    """`case` is one of the scans that were measured."""
    with reading(case.images[0]):
        phantom = Phantom.like(case.read_scan())
    try:
        prepared = phantom.prepared(pipeline.preprocess)
    except InputError:  # a user's own step may insist on real anatomy
        return calibration
    records = {
        "preprocessing": PreprocessingRecord(phantom=phantom, slices=Sample.of(prepared.slices)),
        "network": NetworkRecord.of(pipeline, prepared),
    }
    return replace(
        calibration, origin={k: record.model_dump_json() for k, record in records.items()}
    )


def checked_calibration(path: Path, pipeline: Pipeline) -> Calibration:
    """Refuses one that describes anything else. Up to 0.2.0, only the weights were recorded."""
    calibration = Calibration.load(path)
    try:
        if calibration.parts and calibration.weights_hash != weights_hash(pipeline.model.network):
            raise InputError("was made for other weights")
        if calibration.origin:
            preprocessing = PreprocessingRecord.model_validate_json(
                calibration.origin["preprocessing"]
            )
            then = NetworkRecord.model_validate_json(calibration.origin["network"])
            now = NetworkRecord.of(pipeline, preprocessing.repeated(pipeline.preprocess))
            if change := now.change_since(then):
                raise InputError(f"was made with {change}")
    except (KeyError, ValidationError) as error:
        raise InputError(
            f"{path}: is damaged. Copy it again, or run `medtta calibrate`."
        ) from error
    except InputError as error:
        raise InputError(
            f"{path}: this calibration {error}. Use the config that it was made with, or run "
            "`medtta calibrate` with this one."
        ) from error
    return calibration


class NetworkRecord(BaseModel):
    """What the network made of one window of the phantom, and how that was read."""

    window: tuple[int, ...]
    kind: str
    labels: tuple[int, ...]
    """The one that each channel draws."""
    classes: dict[int, str]
    logits: Sample
    weights: str
    """Those that gave the logits. A fine-tuned model inherits its calibration, and has others."""

    @classmethod
    @torch.no_grad()
    def of(cls, pipeline: Pipeline, phantom: Prepared) -> Self:
        options = pipeline.model.source_options
        patch, context = options.pop("patch", None), options.pop("context", 0)
        network = Network(pipeline.model.network, **options, device=pipeline.spec.device)
        case, _ = SourceData(network, [SourceCase(phantom.slices)], patch, context)[0]
        logits = network(window := case.inputs(case.windows.spread(1)))
        return cls(
            window=tuple(window.shape[1:]),
            kind=network.output.kind,
            labels=phantom.channel_labels.fitted(
                network.output.kind, network.output.channels
            ).drawn,
            classes=pipeline.classes or {},
            logits=Sample.of(logits),
            weights=weights_hash(pipeline.model.network),
        )

    def change_since(self, then: Self) -> str:
        if self.window != then.window:
            return f"another `patch` or `context`: windows of {then.window}, not {self.window}"
        if self.kind != then.kind:
            return f"`output: {then.kind}`, not {self.kind}"
        if self.labels != then.labels:
            return f"`output_labels` of {list(then.labels)}, not {list(self.labels)}"
        # A class may be renamed, but one that has moved to another label is another structure.
        earlier = {name.casefold(): label for label, name in then.classes.items()}
        for label, name in self.classes.items():
            if (was := earlier.get(name.casefold(), label)) != label:
                return f"other `classes`: {name} was the label {was}, not {label}"
        if self.weights == then.weights and not then.logits.matches(self.logits):
            return "another network, by its code, `args`, `output_key` or `mirror`"
        return ""

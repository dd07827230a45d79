"""What a calibration was measured through besides the weights, so that it serves nothing else."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel, ValidationError

from medtta.adapter.calibration import Calibration
from medtta.data.cohorts.case import Case
from medtta.engine.failures import reading
from medtta.errors import InputError
from medtta.models.network import Network, weights_hash
from medtta.preprocessing.phantom import Phantom, PreprocessingRecord, Sample
from medtta.preprocessing.prepared import Prepared
from medtta.runs.plan.setup import Setup
from medtta.training.cases import SourceCase, SourceData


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
    def of(cls, setup: Setup, phantom: Prepared) -> Self:
        options = setup.model.source_options
        patch, context = options.pop("patch", None), options.pop("context", 0)
        network = Network(setup.model.network, **options, device=setup.spec.device)
        case, _ = SourceData(network, [SourceCase(phantom.slices)], patch, context)[0]
        logits = network(window := case.inputs(case.windows.spread(1)))
        return cls(
            window=tuple(window.shape[1:]),
            kind=network.output.kind,
            labels=phantom.channel_labels.fitted(
                network.output.kind, network.output.channels
            ).drawn,
            classes=setup.classes or {},
            logits=Sample.of(logits),
            weights=weights_hash(setup.model.network),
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


def with_origin(calibration: Calibration, setup: Setup, case: Case) -> Calibration:
    """`case` is one of the scans that were measured."""
    with reading(case.images[0]):
        phantom = Phantom.like(case.read_scan())
    try:
        prepared = phantom.prepared(setup.preprocess)
    except InputError:  # a user's own step may insist on real anatomy
        return calibration
    records = {
        "preprocessing": PreprocessingRecord(phantom=phantom, slices=Sample.of(prepared.slices)),
        "network": NetworkRecord.of(setup, prepared),
    }
    return replace(
        calibration, origin={k: record.model_dump_json() for k, record in records.items()}
    )


def checked_calibration(path: Path, setup: Setup) -> Calibration:
    """Refuses one that describes anything else. Up to 0.2.0, only the weights were recorded."""
    calibration = Calibration.load(path)
    try:
        if calibration.parts and calibration.weights_hash != weights_hash(setup.model.network):
            raise InputError("was made for other weights")
        if calibration.origin:
            preprocessing = PreprocessingRecord.model_validate_json(
                calibration.origin["preprocessing"]
            )
            then = NetworkRecord.model_validate_json(calibration.origin["network"])
            now = NetworkRecord.of(setup, preprocessing.repeated(setup.preprocess))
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

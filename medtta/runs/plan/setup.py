"""What a config stands for in memory: the model, its preprocessing, adapters and source cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

from medtta.adapter.base import Adapter
from medtta.adapter.calibration import Calibration
from medtta.adapter.registry import adapt
from medtta.config.model import ModelSpec
from medtta.config.study import SetupSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import find_cases
from medtta.data.io.mask import Mask
from medtta.engine.failures import blamed_on, reading
from medtta.engine.prediction import check_reading
from medtta.errors import InputError
from medtta.methods.source import FineTuned
from medtta.models.loaded import LoadedModel
from medtta.models.loading import load_model
from medtta.models.outputs import Output
from medtta.models.probing import spatial_dims
from medtta.names import BASELINE, class_name
from medtta.preprocessing.prepared import Prepared
from medtta.preprocessing.preprocess import Preprocess, Preprocessor
from medtta.runs.plan.learnt import LabelLearnt, LearntLabels, as_commissioned
from medtta.runs.plan.resolving import Method
from medtta.training.cases import SourceCase
from medtta.user_code import is_own_module, refresh


@dataclass(frozen=True, eq=False)
class Scan:
    """A case as the network takes it. The voxels that were read are not kept."""

    case: Case
    prepared: Prepared
    mask_suffix: str
    label_learnt: LabelLearnt | None = None


class Setup:
    """Loads the config's model, unless it is given one."""

    def __init__(self, spec: SetupSpec, model: LoadedModel | None = None) -> None:
        self.spec = spec = spec.model_copy(update={"model": as_commissioned(spec.model)})
        self.model = model or _load(spec.model, own_preprocess=spec.preprocess is None)
        self.classes = spec.classes or self.model.classes
        self._learnt = LearntLabels.of(spec.model.path)
        preprocess = self.model.preprocess
        if run_on := getattr(preprocess, "run_on", None):  # a cascade's previous stage
            run_on(spec.device)
        if spec.preprocess:
            dims = spatial_dims(self.model.network)
            preprocess = Preprocess(**dict(spec.preprocess)).for_network(dims)
        if spec.preprocess and self.model.preprocess:
            raise InputError(
                f"{spec.model.path}: this model brings its own preprocessing. "
                "Remove `preprocess` from the config."
            )
        if preprocess is None:
            raise InputError(
                "The config has no `preprocess`, and the model brings none. State how its "
                "training scans were prepared, as in {orientation: LPS, layout: zyx, intensity: "
                "zscore}: a guess would give wrong masks without any sign."
            )
        self.preprocess: Preprocessor = self.model.with_channel_labels(preprocess, spec.model)

    def adapter(
        self, method: Method, seed: int = 0, calibration: Path | Calibration | None = None
    ) -> Adapter[Any]:
        original = self.model.original if method.name == BASELINE else None
        adapter = adapt(
            self.model.network,
            method.name if original is None else FineTuned,
            calibration=calibration,
            precision=self.spec.precision,
            device=self.spec.device,
            seed=seed,
            **self.model.options,
            **method.given,
        )
        if isinstance(adapter, FineTuned) and original is not None:
            adapter.guard_with(original, self.spec.model.reliance)
        return adapter

    def read(self, case: Case) -> Scan:
        with reading(case.images[0]):
            volume = case.read_scan()
            learnt = self._learnt.includes(case.name, volume) if self._learnt else None
            return Scan(case, self.preprocess.prepare(volume), volume.mask_suffix, learnt)

    def output(self, prepared: Prepared) -> Output:
        """What the network makes of this scan; InputError if it cannot take it."""
        self.baseline.inspect(prepared.slices)
        return self.baseline.output

    def probe(self, case: Case) -> tuple[Prepared, Output]:
        """Read a case, and make sure that the network can take it."""
        prepared = self.read(case).prepared
        with blamed_on(case):
            check_reading(prepared, self.baseline)
            return prepared, self.output(prepared)

    def class_names(self, prepared: Prepared) -> dict[int, str]:
        """The config's, or else plain names for whatever the network draws."""
        output = self.output(prepared)
        drawn = prepared.channel_labels.fitted(output.kind, output.channels).labels
        return self.classes or {value: class_name(value) for value in drawn}

    def example(self, prepared: Prepared, label: Mask | None) -> SourceCase:
        """A scan and its label, as training reads them."""
        output = self.output(prepared)
        if label is None:
            return SourceCase(prepared.slices)
        targets = prepared.targets(label, output.kind, output.channels)
        return SourceCase(prepared.slices, targets, prepared.unlabelled(label))

    def source_cases(
        self, split: Literal["train", "val"] = "train", *, labelled: bool = False
    ) -> "SourceCases":
        spec = getattr(self.spec.source, split, None)
        if spec is None:
            raise InputError(
                f"The config has no `source.{split}`. Give it a folder of scans from the hospital "
                "where the model was trained, with images/ and, if possible, labels/."
            )
        cases = find_cases(f"source.{split}", spec)
        if labelled and (lacking := [case.name for case in cases if not case.label]):
            raise InputError(
                f"`source.{split}`: {len(lacking)} of {len(cases)} scans have no label, such as "
                f"{lacking[0]}. Add their labels, or move those scans out."
            )
        return SourceCases(self, cases)

    @cached_property
    def baseline(self) -> Adapter[Any]:
        return self.adapter(Method(BASELINE, BASELINE))


def _load(spec: ModelSpec, own_preprocess: bool) -> LoadedModel:
    """Only loading a pickled network shows which code it needs, and so whether that was edited."""
    model = load_model(spec, own_preprocess=own_preprocess)
    modules = {type(layer).__module__ for layer in model.network.modules()}
    pickled = spec.class_name is None and spec.path.is_file()
    edited = [name for name in modules if pickled and is_own_module(name) and refresh(name)]
    return load_model(spec) if edited else model


class SourceCases(Sequence[SourceCase]):
    """Source scans as the network takes them, each read when it is asked for."""

    def __init__(self, setup: Setup, cases: Sequence[Case]) -> None:
        self._setup = setup
        self.cases = cases

    def __len__(self) -> int:
        return len(self.cases)

    @overload
    def __getitem__(self, index: int) -> SourceCase: ...

    @overload
    def __getitem__(self, index: slice) -> "SourceCases": ...

    def __getitem__(self, index: int | slice) -> "SourceCase | SourceCases":
        if isinstance(index, slice):
            return SourceCases(self._setup, self.cases[index])
        case = self.cases[index]
        prepared = self._setup.read(case).prepared
        with blamed_on(case):
            names = self._setup.class_names(prepared)
        label = case.read_label(prepared.grid, names) if case.label else None
        with blamed_on(case):
            return self._setup.example(prepared, label)

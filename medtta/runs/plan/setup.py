"""What a config stands for in memory: the model, its preprocessing, adapters and source cases."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

from medtta.adapter.base import Adapter
from medtta.adapter.calibration import Calibration
from medtta.adapter.registry import adapt
from medtta.config.study import Config, MethodSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import find_cases
from medtta.data.preprocessing.prepared import Prepared
from medtta.data.preprocessing.preprocess import Preprocess, Preprocessor
from medtta.errors import InputError
from medtta.models.loaded import LoadedModel
from medtta.models.loading import load_model
from medtta.models.outputs import Output
from medtta.names import BASELINE
from medtta.runs.execution.segmenting import Scan
from medtta.runs.failures import blamed_on, reading
from medtta.source.cases import SourceCase


class Setup:
    """Loads the config's model, unless it is given one."""

    def __init__(self, config: Config, model: LoadedModel | None = None) -> None:
        self.config = config
        self.model = model or load_model(config.model)
        self.classes = config.classes or self.model.classes
        declared = Preprocess(**dict(config.preprocess)) if config.preprocess else None
        preprocess = declared or self.model.preprocess
        if config.preprocess and self.model.preprocess:
            raise InputError(
                f"{config.model.path}: this model brings its own preprocessing. "
                "Remove `preprocess` from the config."
            )
        if preprocess is None:
            raise InputError(
                "The config has no `preprocess`, and the model brings none. State how its "
                "training scans were prepared, as in {orientation: LPS, layout: zyx, intensity: "
                "zscore}: a guess would give wrong masks without any sign."
            )
        self.preprocess: Preprocessor = preprocess

    def adapter(
        self, method: MethodSpec, seed: int = 0, calibration: Path | Calibration | None = None
    ) -> Adapter[Any]:
        return adapt(
            self.model.network,
            method.name,
            calibration=calibration,
            precision=self.config.precision,
            device=self.config.device,
            seed=seed,
            **self.model.options,
            **self.config.settings_of(method),
        )

    def read(self, case: Case) -> Scan:
        with reading(case.images[0]):
            volume = case.read_scan()
            return Scan(case, self.preprocess.prepare(volume), volume.mask_suffix)

    def output(self, prepared: Prepared) -> Output:
        """What the network makes of this scan; InputError if it cannot take it."""
        self._baseline.inspect(prepared.slices)
        return self._baseline.output

    def source_cases(self, split: Literal["train", "val"] = "train") -> "SourceCases":
        spec = getattr(self.config.source, split, None)
        if spec is None:
            raise InputError(
                f"The config has no `source.{split}`. Give it a folder of scans from the hospital "
                "where the model was trained, with images/ and, if possible, labels/."
            )
        return SourceCases(self, find_cases(f"source.{split}", spec))

    @cached_property
    def _baseline(self) -> Adapter[Any]:
        return self.adapter(MethodSpec(name=BASELINE, label=BASELINE))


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
        label = case.read_label(prepared.grid, self._setup.classes) if case.label else None
        with blamed_on(case):
            output = self._setup.output(prepared)
            targets = prepared.targets(label, output.kind, output.channels) if label else None
        return SourceCase(prepared.slices, targets)

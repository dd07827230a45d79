"""Digests of what decides a result. They follow content, so that files can move."""

import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from medtta.config.study import SetupSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import find_cases
from medtta.models.loading import model_files
from medtta.runs.plan.resolving import Method
from medtta.user_code import file_of


def digest(*values: Any) -> str:
    text = json.dumps(values, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _plain(value: object) -> object:
    # Without defaults, a digest survives the release that adds a setting.
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_defaults=True)
    return str(value)


def digest_files(paths: Iterable[Path]) -> str:
    return digest([_digest_file(path) for path in paths])


def _digest_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        # Whatever reads it later gives the cause.
        return "unreadable"


def digest_scan(case: Case) -> str:
    return digest(digest_files(case.image_files), case.true_spacing)


def digest_label(case: Case) -> str:
    # With a file for each structure, the names say which is which.
    names = [file.name for file in case.label_files]
    return digest(digest_files(case.label_files), names, case.label_map, case.resample_labels)


class Fingerprints:
    """The inputs of a study, each under the name by which a message calls it."""

    def __init__(self, spec: SetupSpec) -> None:
        self._spec = spec
        self.of_case = cache(lambda case: {"the scan": digest_scan(case)})

    @cached_property
    def shared(self) -> dict[str, str]:
        return {
            "the model": self._model,
            "`preprocess`": self._preprocess,
            "`largest_component`": digest(self._spec.largest_component),
        }

    def of_method(self, method: Method, seed: int) -> dict[str, str]:
        return {
            "the method's settings": digest(_identity(method), method.settings()),
            "the seed": digest(seed),
            "`precision`": digest(self._spec.precision),
            "the calibration": self.calibration if method.wanted_calibration() else "",
        }

    @cached_property
    def calibration(self) -> str:
        if self._spec.calibration:
            return digest_files([self._spec.calibration])
        if self._spec.source is None:
            return ""
        cases = find_cases("source.train", self._spec.source.train)
        material = [(digest_scan(case), digest_label(case)) for case in cases]
        return digest(self._model, self._preprocess, self._spec.precision, material)

    @cached_property
    def _model(self) -> str:
        spec = self._spec.model
        settings = spec.model_dump(exclude={"path", "class_name", "trust"}, exclude_defaults=True)
        class_name = (spec.class_name or "").rpartition(":")[2]
        return digest(digest_files(model_files(spec)), class_name, settings)

    @cached_property
    def _preprocess(self) -> str:
        if self._spec.preprocess is None:
            return ""
        settings = self._spec.preprocess.model_dump(mode="json", exclude_defaults=True)
        return digest(settings | {"intensity": list(map(_by_content, settings["intensity"]))})


def _by_content(step: Any) -> Any:
    """An intensity function from a user's file counts by its code, wherever the file lies."""
    function = step.get("function", "") if isinstance(step, dict) else ""
    file = file_of(function)
    return [digest_files([file]), function.rpartition(":")[2]] if file else step


def _identity(method: Method) -> object:
    """A researcher's own method counts by the code of its classes, wherever that lies."""
    if method.built_in:
        return method.name
    outside = (c.__module__ for c in method.kind.__mro__ if not c.__module__.startswith("medtta."))
    modules = (name for name in outside if name not in sys.stdlib_module_names)
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    return [digest_files(map(Path, filter(None, files))), method.kind.__qualname__]

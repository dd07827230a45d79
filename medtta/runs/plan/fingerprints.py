"""Digests of what decides a result. They follow content, so that files can move."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from medtta.config.study import Config, MethodSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import find_cases
from medtta.models.loading import model_files
from medtta.runs.plan.methods import parsed_settings, wanted_parts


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

    def __init__(self, config: Config) -> None:
        self._config = config
        self._scans: dict[tuple[str, str], str] = {}

    @cached_property
    def shared(self) -> dict[str, str]:
        config = self._config
        return {
            "the model": self._model,
            "`preprocess`": self._preprocess,
            "`largest_component`": digest(config.largest_component),
        }

    def of_method(self, method: MethodSpec, seed: int) -> dict[str, str]:
        config = self._config
        return {
            "the method's settings": digest(method.name, parsed_settings(config, method)),
            "the seed": digest(seed),
            "`precision`": digest(config.precision),
            "the calibration": self.calibration if wanted_parts(config, method) else "",
        }

    def of_case(self, case: Case) -> dict[str, str]:
        key = case.site, case.name
        if key not in self._scans:
            self._scans[key] = digest_scan(case)
        return {"the scan": self._scans[key]}

    @cached_property
    def calibration(self) -> str:
        config = self._config
        if config.calibration:
            return digest_files([config.calibration])
        if config.source is None:
            return ""
        cases = find_cases("source.train", config.source.train)
        material = [(digest_scan(case), digest_label(case)) for case in cases]
        return digest(self._model, self._preprocess, config.precision, material)

    @cached_property
    def _model(self) -> str:
        spec = self._config.model
        settings = spec.model_dump(exclude={"path", "class_name", "trust"}, exclude_defaults=True)
        class_name = (spec.class_name or "").rpartition(":")[2]
        return digest(digest_files(model_files(spec)), class_name, settings)

    @cached_property
    def _preprocess(self) -> str:
        if self._config.preprocess is None:
            return ""
        settings = self._config.preprocess.model_dump(mode="json", exclude_defaults=True)
        return digest(settings | {"intensity": list(map(_by_content, settings["intensity"]))})


def _by_content(step: Any) -> Any:
    """An intensity function from a user's file counts by its code, wherever the file lies."""
    function = step.get("function", "") if isinstance(step, dict) else ""
    file, _, name = function.rpartition(":")
    return [digest_files([Path(file)]), name] if file.endswith(".py") else step

"""Digests of what decides a result. They follow content, so that files can move."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from torch import nn

from medtta.adapter.registry import METHODS
from medtta.config.study import Precision, SetupSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import find_cases
from medtta.errors import InputError
from medtta.models.loading import model_files
from medtta.models.nnunet.folder import results_folder
from medtta.report.results import Digests
from medtta.runs.plan.live_code import digest_live
from medtta.runs.plan.resolving import Method
from medtta.user_code import file_of, is_own_module, resolve, sources

Snapshot = Mapping[Path, str]
"""Files, each with the digest that it had."""

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


class ChangedError(InputError):
    """Stops a run, since carrying on would mix results of the old input and the new."""

    @classmethod
    def of(cls, source: object) -> "ChangedError":
        return cls(
            f"{source}: was changed or removed during the run. What was finished is kept: "
            "run again once nothing writes to it."
        )


def digest(*values: Any) -> str:
    text = _ADDRESS.sub("", json.dumps(values, sort_keys=True, default=_plain))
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


def snapshot(paths: Iterable[Path]) -> dict[Path, str]:
    return {path: _digest_file(path) for path in paths}


def check_unchanged(files: Snapshot) -> None:
    """Call after using the files: if they are as they were, so is what was read."""
    for path, earlier in files.items():
        if _digest_file(path) != earlier:
            raise ChangedError.of(path)


def digest_scan(case: Case) -> str:
    return digest(digest_files(case.image_files), case.true_spacing)


def check_scan(case: Case, inputs: Mapping[str, str]) -> None:
    if digest_scan(case) != inputs["the scan"]:
        raise ChangedError.of(" or ".join(map(str, case.images)))


def digest_label(case: Case) -> str:
    # With a file for each structure, the names say which is which.
    names = [file.name for file in case.label_files]
    ignored = [case.ignore_labels] if case.ignore_labels else []
    files = digest_files(case.label_files)
    return digest(files, names, case.label_map, case.resample_labels, *ignored)


class Fingerprints:
    """The inputs of a study, each under the name by which a message calls it.

    Make it before the model is loaded, so that a file replaced meanwhile cannot go unseen.
    `shared`, `of_method` and `of_case` must stay as 0.1.0 computed them; `code_of` holds the rest.
    """

    def __init__(self, spec: SetupSpec, methods: Sequence[Method]) -> None:
        self._spec = spec
        self._precision = spec.precision
        self.of_case = cache(lambda case: {"the scan": digest_scan(case)})
        self._named_files = model_files(spec.model)
        self.model_files = snapshot([*self._named_files, *sources(spec.model.class_name or "")])
        steps = spec.preprocess.intensity if spec.preprocess else ()
        functions: list[object] = [step.function for step in steps if step.function]
        if spec.preprocess and spec.preprocess.monai is not None:
            functions.append(_without_seed(spec.preprocess.monai))
        self.has_own_preprocessing = bool(functions)
        code = {"`preprocess`": [_code(function) for function in functions]}
        code |= {method.label: [_method_code(method)] for method in methods if not method.built_in}
        files = [file for parts in code.values() for files, _ in parts for file in files]
        self.reread_files = snapshot([*files, *filter(None, [spec.calibration])])
        """Those that are read again as the run goes on."""
        self._code = {
            key: digest([([self.reread_files[f] for f in files], live) for files, live in parts])
            for key, parts in code.items()
            if parts
        }
        self._network_code = ""
        wanted = any(method.wanted_calibration() for method in methods)
        if wanted and spec.calibration and not spec.calibration.is_file():
            raise InputError(f"{spec.calibration}: is missing. Restore it, or check `calibration`.")

    def loaded(self, network: nn.Module) -> None:
        """Take note of the network's code, where its named files do not show it all."""
        check_unchanged(self.model_files)
        spec = self._spec.model
        named = {file.resolve() for file in self._named_files}
        more = [sha for file, sha in self.model_files.items() if file.resolve() not in named]
        if not _is_plain(spec.args):
            more.append(digest_live(spec.args))
        if not (spec.path.is_dir() or sources(spec.class_name or "")):
            kinds = dict.fromkeys(map(type, network.modules()))
            more += [digest_live(kind) for kind in kinds if is_own_module(kind.__module__)]
        self._network_code = digest(more) if more else ""

    def spell_precision(self, word: Precision) -> None:
        """Digest the precision under the word that earlier results have for it. Call it first."""
        self._precision = word

    @cached_property
    def shared(self) -> dict[str, str]:
        return {
            "the model": self._model,
            "`preprocess`": self._preprocess,
            "`largest_component`": digest(self._spec.largest_component),
        }

    def of_method(self, method: Method, seed: int) -> dict[str, str]:
        return {
            "the method's settings": digest(method.name.rpartition(":")[2], method.settings()),
            "the seed": digest(seed),
            "`precision`": digest(self._precision),
            "the calibration": self.calibration if method.wanted_calibration() else "",
        }

    def code_of(self, method: Method | None = None) -> dict[str, str]:
        """The user's code behind a method's results, or behind every method's; "" for none."""
        code = {
            "the network's code": self._network_code,
            "a function of `preprocess`": self._code.get("`preprocess`", ""),
        }
        if method:
            code["the method's code"] = self._code.get(method.label, "")
            # Its fallback has other defaults, so giving auto's own default changes something.
            given = method.given.keys() & {"lr", "steps"} if method.name == "auto" else ()
            code["which settings were given"] = " ".join(sorted(given))
        return code

    def of_study(self, methods: Iterable[Method], cases: Iterable[Case]) -> Digests:
        """For run.json, from which `compare` tells whether two runs differ only in their seeds."""
        digests = Digests()
        for method in methods:
            digests.methods[method.label] = self.shared | self.of_method(method, 0)
            digests.methods[method.label] |= self.code_of(method)
            del digests.methods[method.label]["the seed"]
        for case in cases:
            digests.scans[f"{case.site}/{case.name}"] = self.of_case(case)["the scan"]
            if case.label:
                digests.labels[f"{case.site}/{case.name}"] = digest_label(case)
        return digests

    @cached_property
    def calibration(self) -> str:
        if self._spec.calibration:
            return digest([self.reread_files[self._spec.calibration]])
        if self._spec.source is None:
            return ""
        return digest(self._model, self._preprocess, self._precision, self._source_material)

    def check_source(self) -> None:
        if self._source_material != self._source_now():
            raise ChangedError.of("A scan or label of `source.train`")

    @cached_property
    def _source_material(self) -> list[tuple[str, str]]:
        return self._source_now()

    def _source_now(self) -> list[tuple[str, str]]:
        return [(digest_scan(case), digest_label(case)) for case in self._source_cases]

    @cached_property
    def _source_cases(self) -> list[Case]:
        return find_cases("source.train", self._spec.source.train) if self._spec.source else []

    @cached_property
    def _model(self) -> str:
        spec = self._spec.model
        unlisted = {"path", "class_name", "trust", "original"}
        if results_folder(spec):
            # Its files show the first, and the second is what 0.2.0 fell back on unasked.
            unlisted |= {"postprocessing", *["trainer"] * (spec.trainer == "nnUNetTrainer")}
        settings = spec.model_dump(exclude=unlisted, exclude_defaults=True)
        files = digest([self.model_files[file] for file in self._named_files])
        return digest(files, (spec.class_name or "").rpartition(":")[2], settings)

    @cached_property
    def _preprocess(self) -> str:
        if self._spec.preprocess is None:
            return ""
        settings = self._spec.preprocess.model_dump(mode="json", exclude_defaults=True)
        if pipeline := settings.pop("monai", None):
            settings["monai"] = _by_content({"function": pipeline})
        return digest(settings | {"intensity": list(map(_by_content, settings["intensity"]))})


def with_code(key: str, code: Mapping[str, str]) -> str:
    """The name of something cached, which must not be found again once the code has changed."""
    return digest(key, code) if any(code.values()) else key


def _by_content(step: Any) -> Any:
    """An intensity function from a user's file counts by its code, wherever the file lies."""
    function = step.get("function", "") if isinstance(step, dict) else ""
    file = file_of(function)
    return [digest_files([file]), function.rpartition(":")[2]] if file else step


def _without_seed(pipeline: object) -> object:
    """A Compose holds a random generator, which differs in every process."""
    from medtta.preprocessing.pipeline import steps_of

    return pipeline if isinstance(pipeline, str) else list(steps_of(pipeline))


def _code(code: object, *, installed: bool = False) -> tuple[list[Path], str]:
    """The files behind a reference or, where there are none, a digest of the object itself."""
    if not isinstance(code, str):
        return [], digest_live(code)
    if code.startswith("__main__"):
        with suppress(AttributeError):
            return [], digest_live(resolve(code))
    return sources(code, installed=installed), ""


def _method_code(method: Method) -> tuple[list[Path], str]:
    if method.name in METHODS and is_own_module(method.kind.__module__):
        return _code(method.kind)
    defined = f"{method.kind.__module__}:{method.kind.__qualname__}"
    return _code(method.name if ":" in method.name else defined, installed=True)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)

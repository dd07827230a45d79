"""Finding the files of an nnU-Net: plans, checkpoints, previous stage and post-processing.

This needs no nnunetv2, and runs none of the files' code.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from medtta.config.model import ModelSpec
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Axes
from medtta.errors import InputError
from medtta.models.checkpoints import read_checkpoint
from medtta.models.loaded import read_description

PICKLE = "postprocessing.pkl"
_LARGEST = "remove_all_but_largest_component_from_segmentation"
_WITHOUT = "To go without it, set `postprocessing: false` under `model`."
_NUMBERS = {"numpy.dtype": np.dtype} | {
    f"numpy.{core}.multiarray.scalar": np.float64(0).__reduce__()[0] for core in ("core", "_core")
}

Step = tuple[Callable[..., np.ndarray], dict[str, Any]]
PLANS, DATASET = "plans.json", "dataset.json"
FINAL = "checkpoint_final.pth"
_PREFERRED = (FINAL, "checkpoint_best.pth", "checkpoint_latest.pth")


def results_folder(spec: ModelSpec) -> ResultsFolder | None:
    """The nnU-Net that `path` names, by its configuration, one fold or one checkpoint, if any."""
    path = spec.path.absolute()
    if (path / PLANS).is_file():
        folds = [str(fold) for fold in dict.fromkeys(spec.folds or ())]
        return ResultsFolder(path, _of_folds(path, folds) if folds else _by_default(path), spec)
    fold = path if path.is_dir() else path.parent
    if not (fold.name.startswith("fold_") and (fold.parent / PLANS).is_file()):
        return None
    if spec.folds:
        raise InputError(f"{path}: is one fold already. Remove `folds`, or name {fold.parent}.")
    if path.is_dir():
        return ResultsFolder(fold.parent, (_best_in(fold),), spec)
    if not path.is_file():
        raise _missing(fold.parent, f"{fold.name}/{path.name}")
    return ResultsFolder(fold.parent, (path,), spec)


@dataclass(frozen=True)
class ResultsFolder:
    """One configuration's folder, with the checkpoints that are to be averaged."""

    path: Path
    checkpoints: tuple[Path, ...]
    spec: ModelSpec
    later_stages: tuple[str, ...] = ()
    """The configurations of a cascade that wait for this one's mask."""

    @property
    def plans(self) -> Path:
        return self.path / PLANS

    @property
    def dataset(self) -> Path:
        return self.path / DATASET

    @property
    def folds(self) -> list[str]:
        return [file.parent.name.removeprefix("fold_") for file in self.checkpoints]

    @property
    def files(self) -> tuple[Path, ...]:
        """All that decide the masks."""
        earlier = self.previous.files if self.previous else ()
        after = [self.postprocessing.file] if self.postprocessing else []
        return (self.plans, self.dataset, *self.checkpoints, *earlier, *after)

    @cached_property
    def configuration(self) -> str:
        """By the checkpoint's account, since folders get renamed."""
        checkpoint = read_checkpoint(self.checkpoints[0], trust=self.spec.trust)
        return training_of(checkpoint.path, checkpoint.content)[1]

    @cached_property
    def postprocessing(self) -> Postprocessing | None:
        # nnU-Net hands a stage's mask on to the next as it is.
        if self.later_stages or not self.spec.postprocessing:
            return None
        return _find_postprocessing(self.path, self.folds, self.spec.trust)

    @cached_property
    def previous(self) -> ResultsFolder | None:
        """The stage whose mask a cascade takes as further channels."""
        if b"previous_stage" not in self.plans.read_bytes():
            return None
        lineage = inherited(read_description(self.plans), self.configuration).values()
        name = next((one["previous_stage"] for one in lineage if "previous_stage" in one), None)
        if not name:
            return None
        later = (self.configuration, *self.later_stages)
        if name in later:
            raise InputError(f"{self.plans}: {name} is its own previous stage. Repair the plans.")
        path = self._stage(name)
        earlier = ResultsFolder(path, self._counterparts(path), self.spec, later)
        if earlier.configuration != name:
            raise InputError(
                f"{path}: holds the configuration {earlier.configuration}, but the cascade "
                f"{self.path.name} needs {name}. Put that stage's folder there."
            )
        return earlier

    def _stage(self, name: str) -> Path:
        usual = "__".join([*self.path.name.split("__")[:-1], name])
        parents = dict.fromkeys([self.path.parent, self.path.resolve().parent])
        for folder in (self.path / name, *(parent / usual for parent in parents)):
            if (folder / PLANS).is_file():
                return folder
        # Another training's stage would do for nnU-Net too, but nothing says that it is meant.
        others = sorted(plans.parent for plans in self.path.parent.glob(f"*__{name}/{PLANS}"))
        if len(others) == 1 and "__" not in self.path.name:
            return others[0]
        found = f" If {others[0].name} is that stage, rename it." if others else ""
        raise InputError(
            f"{self.path}: is a cascade, and its previous stage, {name}, is missing. "
            f"Copy that stage's results folder to {self.path.parent / usual}.{found}"
        )

    def _counterparts(self, path: Path) -> tuple[Path, ...]:
        """Folds and a checkpoint that were named hold for both stages."""
        named = self.spec.path.absolute()
        if named.is_file() and (same := path / named.parent.name / named.name).is_file():
            return (same,)
        # A cascade's fold_all is trained on the masks of the previous stage's numbered folds.
        lacks_all = self.folds == ["all"] and not (path / "fold_all").is_dir()
        chosen = self.spec.folds or not (named / PLANS).is_file()
        return _of_folds(path, self.folds) if chosen and not lacks_all else _by_default(path)


def training_of(path: Path, checkpoint: Any) -> tuple[str, str]:
    """The names of a checkpoint's trainer and configuration."""
    try:
        return checkpoint["trainer_name"], checkpoint["init_args"]["configuration"]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path}: does not name its trainer and configuration, so nnU-Net v2 did not write "
            "it. Give the checkpoint as nnU-Net saved it."
        ) from error


def inherited(plans: dict[str, Any], name: str) -> dict[str, dict[str, Any]]:
    """A configuration as it is written, then each one that it inherits from."""
    written, lineage = plans.get("configurations", {}), {}
    while name in written and name not in lineage:
        lineage[name] = written[name]
        name = written[name].get("inherits_from")
    return lineage


def _by_default(path: Path) -> tuple[Path, ...]:
    """Like nnU-Net, every numbered fold that has the checkpoint: the final one, if any does."""
    numbered = sorted(fold for fold in path.iterdir() if re.fullmatch(r"fold_\d+", fold.name))
    for name in _PREFERRED:
        for folds in (numbered, [path / "fold_all"]):
            if found := tuple(fold / name for fold in folds if (fold / name).is_file()):
                return found
    trained = [fold for fold in numbered if any(fold.glob("*.pth"))]
    return tuple(map(_best_in, trained or [path / "fold_all"]))


def _of_folds(path: Path, folds: Sequence[str]) -> tuple[Path, ...]:
    """The checkpoint that they all have, which is what nnU-Net could use, or else each one's."""
    folders = [path / f"fold_{fold}" for fold in folds]
    for name in _PREFERRED:
        if all((folder / name).is_file() for folder in folders):
            return tuple(folder / name for folder in folders)
    return tuple(map(_best_in, folders))


def _best_in(fold: Path) -> Path:
    for name in _PREFERRED:
        if (fold / name).is_file():
            return fold / name
    renamed = list(fold.glob("[!.]*.pth"))
    if len(renamed) != 1:
        raise _missing(fold.parent, f"{fold.name}/{FINAL}")
    return renamed[0]


def _missing(folder: Path, checkpoint: str) -> InputError:
    present = [str(file.relative_to(folder)) for file in sorted(folder.glob("fold_*/*.pth"))]
    return InputError(
        f"{folder}: has no {checkpoint}. It holds {', '.join(present) or 'no checkpoint'}. "
        "Under `model`, choose `folds` that were trained or let `path` name one checkpoint."
    )


@dataclass(frozen=True)
class Postprocessing:
    """Functions of a label map, each with its arguments."""

    file: Path
    steps: tuple[Step, ...]

    def apply(self, mask: Mask, axes: Axes) -> Mask:
        """`axes` gives the order in which nnU-Net's reader would hand the mask over."""
        labels = np.array(axes.apply(mask.array))
        for function, arguments in self.steps:
            labels = function(labels, **arguments)
        return replace(mask, stored=axes.undo(labels.astype(np.uint8, copy=False)))


def _find_postprocessing(folder: Path, folds: Sequence[str], trust: bool) -> Postprocessing | None:
    """None also where nnU-Net found that no step helps."""
    # A file beside the plans was put there on purpose. nnU-Net itself writes to the others.
    for pattern in (
        "",
        f"crossval_results_folds_{'_'.join(sorted(folds, key=lambda n: (len(n), n)))}/",
        "crossval_results_folds_*/",
        *[f"fold_{fold}/validation/" for fold in folds if len(folds) == 1],
    ):
        files = sorted(folder.glob(pattern + PICKLE))
        files = files or sorted(folder.glob(pattern + "postprocessing.json"))
        if not files:
            continue
        first, *others = (Postprocessing(file, _read(file, trust)) for file in files)
        if any(other.steps != first.steps for other in others):
            raise InputError(
                f"{folder}: {' and '.join(str(file.relative_to(folder)) for file in files)} "
                f"differ. Copy the one that you want beside plans.json. {_WITHOUT}"
            )
        return first if first.steps else None
    return None


def keep_largest(labels: np.ndarray, **arguments: Any) -> np.ndarray:
    """nnU-Net's one step. Finding a model's files must not need nnunetv2."""
    from nnunetv2.postprocessing import remove_connected_components

    return getattr(remove_connected_components, _LARGEST)(labels, **arguments)


def _read(file: Path, trust: bool) -> tuple[Step, ...]:
    try:
        if file.suffix == ".json":
            summary = read_description(file)
            functions = [{_LARGEST: keep_largest}[name] for name in summary["postprocessing_fns"]]
            arguments = summary["postprocessing_kwargs"]
        else:
            with file.open("rb") as stream:
                functions, arguments = _Unpickler(stream, file, trust).load()
        return tuple((step, dict(own)) for step, own in zip(functions, arguments, strict=True))
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{file}: cannot be read as nnU-Net's post-processing ({error!r}). "
            f"Copy {PICKLE} again. {_WITHOUT}"
        ) from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any, file: Path, trust: bool) -> None:
        super().__init__(stream)
        self._file, self._trust = file, trust

    def find_class(self, module: str, name: str) -> Any:
        # The module is `__main__` where nnU-Net's file was run as a script.
        if name == _LARGEST and module.partition(".")[0] in ("nnunetv2", "__main__"):
            return keep_largest
        if self._trust or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        if f"{module}.{name}" in _NUMBERS:
            return _NUMBERS[f"{module}.{name}"]
        raise InputError(
            f"{self._file}: names {module}.{name}, which is not nnU-Net's own step and could run "
            f"any code. If you trust its origin, set `trust: true` under `model`. {_WITHOUT}"
        )

"""The post-processing that nnU-Net chose for a model, read without running the file's code."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medtta.data.io.mask import Mask
from medtta.data.io.volume import Axes
from medtta.errors import InputError
from medtta.models.loaded import read_description

PICKLE = "postprocessing.pkl"
_LARGEST = "remove_all_but_largest_component_from_segmentation"
_WITHOUT = "To go without it, set `postprocessing: false` under `model`."
_NUMBERS = {"numpy.dtype": np.dtype} | {
    f"numpy.{core}.multiarray.scalar": np.float64(0).__reduce__()[0] for core in ("core", "_core")
}

Step = tuple[Callable[..., np.ndarray], dict[str, Any]]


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


def find_postprocessing(folder: Path, folds: Sequence[str], trust: bool) -> Postprocessing | None:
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

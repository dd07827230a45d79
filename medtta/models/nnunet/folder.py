"""Finding the plans and the chosen checkpoints of an nnU-Net. This needs no nnunetv2."""

from dataclasses import dataclass
from pathlib import Path

from medtta.config.model import ModelSpec
from medtta.errors import InputError

FINAL = "checkpoint_final.pth"


@dataclass(frozen=True)
class ResultsFolder:
    path: Path
    checkpoints: tuple[Path, ...]

    @property
    def plans(self) -> Path:
        return self.path / "plans.json"

    @property
    def dataset(self) -> Path:
        return self.path / "dataset.json"

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.plans, self.dataset, *self.checkpoints)


def results_folder(spec: ModelSpec) -> ResultsFolder | None:
    """The nnU-Net that `path` names, by its configuration, one fold or one checkpoint, if any."""
    path = spec.path.absolute()
    if (path / "plans.json").is_file():
        return ResultsFolder(path, _chosen_checkpoints(path, spec))
    checkpoint = path / FINAL if path.is_dir() else path
    fold = checkpoint.parent
    if not (fold.name.startswith("fold_") and (fold.parent / "plans.json").is_file()):
        return None
    if spec.folds:
        raise InputError(f"{path}: is one fold already. Remove `folds`, or name {fold.parent}.")
    return ResultsFolder(fold.parent, (_existing(checkpoint),))


def _chosen_checkpoints(path: Path, spec: ModelSpec) -> tuple[Path, ...]:
    """Like nnU-Net, default to every finished fold of the cross-validation."""
    if spec.folds:
        return tuple(_existing(path / f"fold_{fold}" / FINAL) for fold in dict.fromkeys(spec.folds))
    finished = sorted(path.glob(f"fold_[0-9]*/{FINAL}"))
    return tuple(finished) or (_existing(path / "fold_all" / FINAL),)


def _existing(checkpoint: Path) -> Path:
    if checkpoint.is_file():
        return checkpoint
    folder = checkpoint.parent.parent
    present = [str(file.relative_to(folder)) for file in sorted(folder.glob("fold_*/*.pth"))]
    raise InputError(
        f"{folder}: has no {checkpoint.relative_to(folder)}. It holds "
        f"{', '.join(present) or 'no checkpoint'}. Under `model`, choose finished `folds` or "
        "let `path` name one checkpoint."
    )

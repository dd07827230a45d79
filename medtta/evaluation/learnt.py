"""Masks of scans whose labels the model was fine-tuned on, as medtta's own cases.csv says."""

from dataclasses import dataclass, field
from pathlib import Path

from medtta.data.io.formats.suffixes import stem_of
from medtta.data.io.sources import ImageSource, files_of
from medtta.errors import InputError
from medtta.evaluation.tables import read_table

_KINDS = ("masks", "dicom_seg", "rtstruct")
_DEEPEST = 5  # masks/<method>/<site>/, and one more for seeds

Place = tuple[tuple[str, ...], str]
"""A mask's folders below its kind, and its name without a suffix."""


@dataclass(frozen=True)
class LearntLabels:
    _tables: dict[Path, dict[Place, bool]] = field(default_factory=dict)

    def check(self, prediction: ImageSource) -> None:
        file = files_of(prediction)[0].absolute()
        for root in file.parents[:_DEEPEST]:
            if root not in self._tables:
                self._tables[root] = _rows(root / "cases.csv")
            rows, (folders, stem) = self._tables[root], _place(file.relative_to(root))
            # An overlapping class has a file of its own, `<case>_<class>`.
            while stem and (folders, stem) not in rows:
                stem = stem.rpartition("_")[0]
            if rows.get((folders, stem)):
                raise InputError(
                    f"{file}: was made by a model that was fine-tuned on this scan's label, so its "
                    "score would flatter the model. Score it on scans that it has not learnt from."
                )


def _rows(path: Path) -> dict[Place, bool]:
    try:
        table = read_table(path)
        rows = zip(table["mask"], table["label_learnt"], strict=True)
    except (InputError, KeyError):  # there is none, or it is someone else's
        return {}
    return {_place(Path(mask)): learnt == "yes" for mask, learnt in rows if mask}


def _place(mask: Path) -> Place:
    folders = mask.parts[:-1]
    return folders[1:] if folders and folders[0] in _KINDS else folders, stem_of(mask)

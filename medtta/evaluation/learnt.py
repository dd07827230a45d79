"""Masks of scans whose labels the model was fine-tuned on, as medtta's own cases.csv says."""

from dataclasses import dataclass, field
from pathlib import Path

from medtta.data.cohorts.table import read_table
from medtta.data.io.formats.suffixes import stem_of
from medtta.data.io.sources import ImageSource, files_of
from medtta.errors import InputError

_COLUMN = "label_learnt"
_KINDS = ("masks", "dicom_seg", "rtstruct")
_DEEPEST = 5  # masks/<method>/<site>/, and one more for seeds

Place = tuple[tuple[str, ...], str]
"""A mask's folders below its kind, and its name without a suffix."""


@dataclass(frozen=True)
class LearntMasks:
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
        if _COLUMN.encode() not in path.read_bytes().lower().replace(b"\0", b""):
            return {}  # it is someone else's
    except OSError:
        return {}
    return {
        _place(Path(row["mask"].removeprefix("'"))): row[_COLUMN].lower() == "yes"
        for row in read_table(path, _COLUMN.__eq__, _COLUMN).values()
        if row.get("mask")
    }


def _place(mask: Path) -> Place:
    folders = mask.parts[:-1]
    return folders[1:] if folders and folders[0] in _KINDS else folders, stem_of(mask)

"""A folder of masks with their cases.csv, in which only medtta's own files are ever replaced."""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from medtta.atomic import write_text
from medtta.data.io.files import stem_of, suffix_of
from medtta.errors import InputError
from medtta.evaluation.tables import write_table
from medtta.names import file_safe, some_of
from medtta.runs.plan.fingerprints import digest_files
from medtta.runs.plan.schedule import Visit
from medtta.service.receipts import OutputSettings, Receipt, read_receipt, receipts_in
from medtta.service.state import locked, unwritable

logger = logging.getLogger(__name__)

# Hidden, so that nothing in it is ever listed as a scan or a mask.
_PRIVATE = ".medtta"


class MaskFolder:
    """Make one with `opened`. cases.csv is made from receipts, since spreadsheets alter cells."""

    def __init__(self, root: Path) -> None:
        self.root, self.private = root, root / _PRIVATE
        self._table, self._table_checksum = root / "cases.csv", self.private / "table"
        self._receipts = receipts_in(self.private / "cases")
        self.staging = self.private / "staging"
        """Where a case's files are written, for `add` to move."""
        self._pledge = self.private / "staged.json"
        """The receipt of the staged files, from when they are complete until they are in place."""

    def clear_staging(self) -> None:
        """Put a stopped case's files in place if they were complete, and else remove them."""
        if self._pledge.exists():
            self._put_in_place(read_receipt(self._pledge))
        if self.staging.exists():
            shutil.rmtree(self.staging)

    def staged(self, case: str, kind: str, suffix: str) -> Path:
        return self.staging / ("" if kind == "masks" else kind) / f"{case}{suffix}"

    def check_free(
        self, visits: Iterable[Visit], structures: Collection[str], extras: Collection[str]
    ) -> None:
        """Refuse, before any work, cases whose names are taken.

        `structures` names the classes that have a file each, if any do.
        """
        present = defaultdict(list)
        for kind in ("", *extras):
            for file in filter(suffix_of, (self.root / kind).glob("*")):
                present[kind, stem_of(file).casefold()].append(file)
        problems = []
        for visit in visits:
            name = visit.case.name
            masks = [f"{name}_{file_safe(structure)}" for structure in structures] or [name]
            places = [("", stem) for stem in masks] + [(kind, name) for kind in extras]
            files = [file for kind, stem in places for file in present[kind, stem.casefold()]]
            problems += self._obstacles(visit, files)
        self._refuse(problems)

    def receipt(self, case: str) -> Receipt | None:
        return self._receipts.get(case.casefold())

    def row_if_whole(self, visit: Visit, recipe: OutputSettings) -> dict[str, Any] | None:
        """The case's row, if all its files are here as they would be made again now."""
        receipt = self.receipt(visit.case.name)
        if not receipt or (receipt.inputs, receipt.row["status"]) != (visit.inputs, "ok"):
            return None
        now = {name: digest_files([self.root / name]) for name in receipt.checksums}
        if now != receipt.checksums or not receipt.follows(recipe):
            return None
        if receipt.failed_repeat:
            self._store(receipt.model_copy(update={"failed_repeat": ""}))
        return receipt.row

    def holds_another(self, visit: Visit) -> bool:
        """Whether this case's name is taken by the files of another scan."""
        receipt = self.receipt(visit.case.name)
        other = receipt and receipt.inputs["the scan"] != visit.inputs["the scan"]
        return bool(receipt and other and self._files_of(receipt))

    def add(
        self, visit: Visit, row: dict[str, Any], recipe: OutputSettings, *, grown: bool = False
    ) -> None:
        """Put the staged files and this row in place of all that the case had.

        With `grown`, the scan may have gained slices since. A failure replaces no mask.
        """
        earlier = self.receipt(visit.case.name)
        if earlier and self._files_of(earlier) and row["status"] == "failed":
            note = f"This mask was kept, as a later try with {row['method']} failed. {row['error']}"
            self._store(earlier.model_copy(update={"failed_repeat": note}))
            return
        files = self._staged_files()
        self._refuse(self._obstacles(visit, [self.root / name for name in files], grown))
        if earlier and self._files_of(earlier):
            self._write_table()  # if that cannot be done, find out while the earlier mask is there
            logger.info("%s: replaces the earlier mask, by %s.", row["case"], earlier.row["method"])
        receipt = Receipt(
            number=1 + max((other.number for other in self._receipts.values()), default=0),
            inputs=visit.inputs,
            checksums={name: digest_files([file]) for name, file in files.items()},
            row=row,
            **dict(recipe),
        )
        receipt.write(self._pledge)
        self._put_in_place(receipt)

    def _put_in_place(self, receipt: Receipt) -> None:
        """Can be killed anywhere and done again. No mask ever stands beside another's row."""
        earlier = self.receipt(receipt.row["case"])
        if earlier and earlier.number != receipt.number:
            for file in self._files_of(earlier):
                file.unlink()
        self._store(receipt)
        for name, file in self._staged_files().items():
            (self.root / name).parent.mkdir(exist_ok=True)
            file.replace(self.root / name)
        self._pledge.unlink()

    def _store(self, receipt: Receipt) -> None:
        key = receipt.row["case"].casefold()
        receipt.write(self.private / "cases" / f"{key}.json")
        self._receipts[key] = receipt
        self._write_table()

    def _staged_files(self) -> dict[str, Path]:
        # In reverse, so that a header follows its voxel data.
        staged = sorted(filter(Path.is_file, self.staging.rglob("*")), reverse=True)
        return {file.relative_to(self.staging).as_posix(): file for file in staged}

    def _files_of(self, receipt: Receipt) -> list[Path]:
        return [file for name in receipt.checksums if (file := self.root / name).exists()]

    def _obstacles(self, visit: Visit, wanted: Iterable[Path], grown: bool = False) -> list[str]:
        case, receipt = visit.case, self.receipt(visit.case.name)
        own = self._files_of(receipt) if receipt else []
        if not grown and self.holds_another(visit):
            names = some_of(sorted(map(str, own)))
            return [f"{names}: made from another scan than {case.images[0]}, of the same name."]
        checksums = receipt.checksums if receipt else {}
        edited = [
            f"{file}: has been edited or replaced since medtta wrote it."
            for name, checksum in checksums.items()
            if (file := self.root / name) in own and digest_files([file]) != checksum
        ]
        return edited + [
            f"{file}: has a name that the case {case.name} needs, but was not written for it."
            for file in wanted
            if os.path.lexists(file) and file not in own
        ]

    def _refuse(self, problems: list[str]) -> None:
        if problems:
            raise InputError(
                f"{self.root}: holds files that medtta will not replace:\n  "
                + "\n  ".join(problems[:10])
                + (f"\n  and {len(problems) - 10} more." if problems[10:] else "")
                + "\nMove them away, rename or leave out those scans, or choose another --out."
            )

    def _write_table(self) -> None:
        ours = self._table_checksum.read_text().split() if self._table_checksum.exists() else []
        present = digest_files([self._table])
        if self._table.exists() and present not in ours:
            names = (self.root / f"cases.edited{number}.csv" for number in count(1))
            kept = self._table.rename(next(name for name in names if not os.path.lexists(name)))
            logger.warning(
                "%s was changed by another program. That version is kept as %s.",
                *(self._table, kept.name),
            )
            present = ""
        receipts = sorted(self._receipts.values(), key=lambda receipt: receipt.number)
        # As objects, or an empty cell would turn its column's whole numbers into decimals.
        table = pd.DataFrame([receipt.cells for receipt in receipts], dtype=object)
        write_table(table, new := self.private / "next.csv")
        # Both count as ours, since a kill may come before the new one is in place.
        write_text(self._table_checksum, f"{present} {digest_files([new])}")
        new.replace(self._table)


@contextmanager
def opened(root: Path, *, wait: bool = True) -> Iterator[MaskFolder]:
    """The folder, with this process as its only writer."""
    try:
        if (root / "run.json").exists():
            raise InputError(f"{root}: is a run's folder. Choose another --out.")
        if (root / "cases.csv").exists() and not (root / _PRIVATE / "cases").is_dir():
            raise InputError(
                f"{root}: holds a cases.csv, but not the {_PRIVATE} folder in which "
                "`medtta segment` keeps its rows. Choose another --out, or move that file away."
            )
        with locked(root, f"{_PRIVATE}/lock", wait=wait):
            folder = MaskFolder(root)
            folder.clear_staging()
            yield folder
    except OSError as error:
        raise unwritable(error, root) from error


def output_test() -> Callable[[Path], bool]:
    """A function that tells whether a file is listed as a result in the folder that holds it."""

    @cache
    def listed(root: Path) -> set[Path]:
        receipts = receipts_in(root / _PRIVATE / "cases").values()
        return {root / name for receipt in receipts for name in receipt.checksums}

    return lambda file: any(file in listed(root) for root in file.parents[:2])

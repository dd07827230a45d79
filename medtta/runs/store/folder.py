"""A run's folder: where each file lies, and who may write there."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args
from uuid import uuid4

from filelock import FileLock, Timeout

from medtta.adapter.state_file import holds_slices
from medtta.atomic import PARTIAL_PREFIX, write_text
from medtta.config.study import Extra
from medtta.data.io.files import files_of
from medtta.errors import InputError
from medtta.runs.plan.fingerprints import digest_files
from medtta.runs.plan.schedule import Slot
from medtta.runs.store.record import Record

logger = logging.getLogger(__name__)

TABLES = ("cases.csv", "scores.csv", "summary.csv", "report.html")
ASIDE = "outdated"
IMAGE_FOLDERS = ("masks", *get_args(Extra))


@dataclass(frozen=True)
class RunFolder:
    root: Path
    token: str = field(default_factory=lambda: uuid4().hex)
    """Tells this run's workers from those that outlived a killed run."""

    @property
    def state(self) -> Path:
        """Everything that resuming needs and users do not."""
        return self.root / "state"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Become the folder's only writer. The lock ends with the process, however that ends."""
        self._refuse_foreign_files()
        lock = FileLock(self.state / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"{self.root}: another run is writing to this folder. "
                "Wait for it to finish, or choose another --out."
            ) from error
        except OSError as error:
            raise InputError(
                f"{self.root}: cannot be written ({error.strerror}). Choose another --out."
            ) from error
        try:
            write_text(self.state / "owner", self.token)
            self._remove_partial_files()
            yield
        finally:
            # Any worker that is still busy stops at its next write.
            (self.state / "owner").unlink(missing_ok=True)
            lock.release()

    def path(self, kind: str, slot: Slot, suffix: str) -> Path:
        base = self.state / "rounds" / str(slot.earlier_round) if slot.earlier_round else self.root
        return base / kind / slot.lane / slot.site / f"{slot.case}{suffix}"

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def records(self) -> dict[Slot, Record]:
        found = map(self._read_record, sorted(self.state.glob("records/*/*/*/*.json")))
        return {record.slot: record for record in found if record}

    def record(self, slot: Slot) -> Record | None:
        path = self._record_path(slot)
        return self._read_record(path) if path.exists() else None

    def write(self, record: Record) -> None:
        self.check_ownership()
        write_text(self._record_path(record.slot), json.dumps(record.model_dump()))

    def files(self, record: Record) -> list[Path]:
        return [self.root / name for name in record.files]

    def masks(self, record: Record) -> list[Path]:
        """The mask's file, or those of its overlapping classes, in the order of their values."""
        return [
            file for file in self.files(record) if file.parent == (self.root / record.mask).parent
        ]

    def sealed(self, record: Record) -> Record:
        """The record, with the checksums that its files have now."""
        files = {name: self.root / name for name in record.files}
        sums = {name: digest_files(files_of(file)) for name, file in files.items() if file.exists()}
        return record.model_copy(update={"checksums": sums})

    def set_aside(self, record: Record) -> None:
        """Make way for a result's replacement, which may yet fail, without losing its files."""
        self.remove([])
        for name in () if record.slot.earlier_round else record.files:
            if (self.root / name).exists():
                aside = self.aside(record.slot) / Path(name).parts[0] / Path(name).name
                aside.parent.mkdir(parents=True, exist_ok=True)
                (self.root / name).replace(aside)
        self.remove([*self.files(record), self._record_path(record.slot)])

    def aside(self, slot: Slot) -> Path:
        return self.root.joinpath(ASIDE, *slot[:3])

    def tidy(self, records: Iterable[Record]) -> None:
        """Remove what these results have replaced, and any saved state that shows a patient."""
        self.check_ownership()
        for record in records:
            whole = not (record.error or record.extras_error or record.slot.earlier_round)
            if whole and (aside := self.aside(record.slot)).exists():
                shutil.rmtree(aside)
                with suppress(OSError):  # up to the first folder that holds something else
                    os.removedirs(aside.parent)
        for file in filter(holds_slices, self.state.glob("adapters/**/*.safetensors")):
            file.unlink()

    def remove(self, files: Iterable[Path]) -> None:
        """Remove parts of results, and the tables that count them."""
        self.check_ownership()
        for path in (*(self.root / name for name in TABLES), *files):
            path.unlink(missing_ok=True)

    def check_ownership(self) -> None:
        owner = self.state / "owner"
        if not owner.exists() or owner.read_text() != self.token:
            raise InputError(
                f"{self.root}: this run no longer holds the folder, or a worker cannot see it. "
                "Every worker must reach it under the same path."
            )

    def _record_path(self, slot: Slot) -> Path:
        round_name = str(slot.earlier_round or "last")
        return self.state / "records" / round_name / slot.lane / slot.site / f"{slot.case}.json"

    def _read_record(self, path: Path) -> Record | None:
        content = None
        try:
            content = json.loads(path.read_bytes())
            record = Record.model_validate(content)
            if path.samefile(self._record_path(record.slot)):
                return record
        except (FileNotFoundError, ValueError):
            if isinstance(content, dict) and content.get("format", 1) != 1:
                raise InputError(f"{path}: written by a newer medtta. Upgrade medtta.") from None
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
        logger.warning("%s: is damaged, so its case is computed again.", path)
        self.remove([path])
        return None

    def _refuse_foreign_files(self) -> None:
        ours = ("run.json", ASIDE, *TABLES, *IMAGE_FOLDERS)
        taken = [name for name in ours if (self.root / name).exists()]
        if taken and not self.state.is_dir():
            raise InputError(
                f"{self.root}: already holds {', '.join(taken)}, but not the state/ folder of a "
                "run that made them. Choose another --out, or move those files away."
            )

    def _remove_partial_files(self) -> None:
        pattern = f"{PARTIAL_PREFIX}{'?' * 8}"
        below = (self.root / name for name in ("state", *IMAGE_FOLDERS))
        for scratch in [*self.root.glob(pattern), *(p for f in below for p in f.rglob(pattern))]:
            shutil.rmtree(scratch, ignore_errors=True)

"""What a method has learnt so far, in a folder that outlasts the scans and survives a kill."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from medtta.adapter.base import Adapter
from medtta.atomic import write_text
from medtta.errors import InputError
from medtta.preprocessing.prepared import Prepared
from medtta.runs.plan.fingerprints import digest, digest_files

logger = logging.getLogger(__name__)


class Ledger(BaseModel):
    """state.json. Replacing it is the one step at which a scan counts as learnt."""

    format: Literal[1] = 1
    inputs: dict[str, str]
    """A digest of each thing besides the scans that decides what is learnt."""
    seen: list[list[str]] = []
    """For each scan in turn, the digests by which it is known."""
    now: str = ""
    """The checksum, and the name, of the adapter's file; empty before it has learnt anything."""
    before_last: str = ""
    """The same from before the last scan, so that this can be done again."""


class StateFolder:
    """Its caller holds the lock."""

    def __init__(self, root: Path, inputs: dict[str, str]) -> None:
        self._root, self._file = root, root / "state.json"
        self._ledger = self._read() if self._file.exists() else Ledger(inputs=inputs)
        stored = self._ledger.inputs
        if changed := [name for name in inputs if stored.get(name, inputs[name]) != inputs[name]]:
            raise InputError(
                f"{root}: holds what was learnt before {changed[0]} changed. Put that back to "
                "carry on, or move this folder away to start afresh."
            )
        for checksum in filter(None, (self._ledger.now, self._ledger.before_last)):
            if digest_files([file := self._adapter_file(checksum)]) != checksum:
                raise InputError(
                    f"{file}: is missing or damaged. Restore it, or move its folder away to "
                    "start afresh."
                )
            _keep_private(file)

    def __len__(self) -> int:
        return len(self._ledger.seen)

    def position(self, names: set[str]) -> int:
        """The place in the stream of the scan with any of these digests; the end if it is new."""
        known = (n for n, earlier in enumerate(self._ledger.seen) if names.intersection(earlier))
        return next(known, len(self))

    def teaches(self, position: int) -> bool:
        """A new scan does, and the last one can take the place of its own earlier lesson."""
        return position >= len(self) - 1

    def restore(self, adapter: Adapter[Any], position: int) -> None:
        checksum = self._ledger.before_last if position == len(self) - 1 else self._ledger.now
        if checksum:
            adapter.load(self._adapter_file(checksum))
        else:
            adapter.reset()

    def record(self, adapter: Adapter[Any] | None, position: int, names: set[str]) -> None:
        """Take in what `adapter` has just learnt from the scan at `position`."""
        old, now = self._ledger, ""
        if adapter:
            adapter.save(new := self._adapter_file("new"))
            _keep_private(new)
            new.replace(self._adapter_file(now := digest_files([new])))
        ledger = Ledger(
            inputs=old.inputs,
            seen=[*old.seen[:position], sorted(names.union(*old.seen[position:]))],
            now=now,
            before_last=old.now if position == len(self) else old.before_last,
        )
        write_text(self._file, ledger.model_dump_json())
        self._ledger = ledger
        needed = {self._adapter_file(ledger.now), self._adapter_file(ledger.before_last)}
        for file in set(self._root.glob(self._adapter_file("*").name)) - needed:
            file.unlink()

    def _adapter_file(self, checksum: str) -> Path:
        return self._root / f"learnt-{checksum}.safetensors"

    def _read(self) -> Ledger:
        try:
            return Ledger.model_validate_json(self._file.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self._file}: cannot be read, or was written by a newer medtta. Restore it, "
                "upgrade medtta, or move its folder away to start afresh."
            ) from error


def _keep_private(file: Path) -> None:
    """It is made from patients' scans, and 0.2.0's may hold their slices."""
    with suppress(OSError):
        file.chmod(0o600)


def digest_voxels(scan: Prepared) -> str:
    """The same for a scan that was renamed, compressed or given other identifiers."""
    voxels = hashlib.sha256(scan.slices.contiguous().numpy().data).hexdigest()
    return digest(voxels, scan.slices.shape)


@contextmanager
def locked(folder: Path, name: str, *, wait: bool = True) -> Iterator[None]:
    """Be the folder's only writer. The lock ends with the process, however that ends."""
    lock = FileLock(folder / name)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise InputError(
                f"{folder}: another medtta is writing there. Stop it, or choose another folder."
            ) from None
        logger.info("%s: waiting for another call that is writing there.", folder)
        lock.acquire()
    except OSError as error:
        raise unwritable(error, folder) from error
    try:
        yield
    finally:
        lock.release()


def unwritable(error: OSError, folder: Path) -> InputError:
    return InputError(
        f"{error.filename or folder}: cannot be written ({error.strerror}). "
        "Close any program that has it open, free some space, or choose another folder."
    )

"""Where DICOM files wait, one folder for each series, until a while after their mask is made."""

import logging
import os
import shutil
import time
from collections import deque
from pathlib import Path
from threading import Lock

from medtta.atomic import written_whole
from medtta.config.serve import ServeSpec
from medtta.errors import InputError
from medtta.service.node.arrivals import Arrival, Arrivals
from medtta.service.node.headers import Instance, describe

logger = logging.getLogger(__name__)

MEGABYTE = 2**20
_LACKING = "{} of its files could not be stored, so send it again. {}"


class NoRoomError(InputError):
    """The file is sound, and may be offered again."""


class TooLargeError(NoRoomError):
    """It is past a limit of size."""


class Inbox:
    def __init__(self, root: Path, arrivals: Arrivals, settings: ServeSpec) -> None:
        self._root, self._arrivals, self._settings = root, arrivals, settings
        self._lock = Lock()
        # In memory first, since the cause may be a disk too full for the record.
        self._refusals: deque[tuple[Instance, str]] = deque()

    def files(self, key: str) -> list[Path]:
        return sorted((self._root / key).glob("*.dcm"))

    def store(self, content: bytes, patience: float) -> str:
        """Put one file safely on disk, and return the key of its series."""
        instance = describe(content, self._settings)
        with self._lock:
            if instance.unwanted:
                self._skip(instance)
                return instance.series
            try:
                self.check_room(instance.series)
                self._write(instance, content)
                self._record_refusals()
                statement = "DELETE FROM refused WHERE key = ? AND instance = ?"
                self._arrivals.query(statement, instance.series, instance.name)
                self._record(instance, patience)
            except InputError as error:
                self._refusals.append((instance, str(error)))
                if isinstance(error, NoRoomError):
                    raise
                raise NoRoomError(str(error)) from error
        return instance.series

    def check_room(self, key: str) -> None:
        known = self._arrivals.get(key)
        waits = known and known["status"] == "waiting"
        if not waits and self._arrivals.waiting() >= self._settings.max_waiting:
            raise NoRoomError("The queue was at `serve.max_waiting`.")

    def _record_refusals(self) -> None:
        """A series that lacks a file must fail, not get the mask of its other slices."""
        while self._refusals:
            instance, reason = self._refusals[0]
            statement = "INSERT OR REPLACE INTO refused VALUES (?, ?, ?)"
            self._arrivals.query(statement, instance.series, instance.name, reason)
            lacking = self._arrivals.query("SELECT 1 FROM refused WHERE key = ?", instance.series)
            reason = _LACKING.format(len(lacking), reason)
            self._record(instance, 0, status="failed", reason=reason, finished=time.time())
            self._refusals.popleft()

    def tidy(self) -> None:
        """Record what is still only in memory, and delete the scans whose time is up."""
        with self._lock:
            self._record_refusals()
            if (hours := self._settings.keep_hours) == "forever":
                return
            statement = (
                "SELECT key FROM arrivals WHERE held = 1 AND status != 'waiting' AND finished < ?"
            )
            for (key,) in self._arrivals.query(statement, time.time() - 3600 * hours):
                shutil.rmtree(self._root / key, ignore_errors=True)
                self._arrivals.update(key, held=(self._root / key).exists())

    def check_whole(self, arrival: Arrival, files: list[Path]) -> None:
        refused = self._arrivals.query("SELECT reason FROM refused WHERE key = ?", arrival["key"])
        if refused:
            raise InputError(_LACKING.format(len(refused), refused[0]["reason"]))
        if len(files) < arrival["instances"]:
            raise InputError(
                "More of it came after its earlier files had been deleted, so its mask is still "
                "that of the earlier ones. Send the whole series again."
            )

    def _write(self, instance: Instance, content: bytes) -> None:
        file, limits = self._root / instance.series / f"{instance.name}.dcm", self._settings
        others = sum(one.stat().st_size for one in self.files(instance.series) if one != file)
        if len(content) > limits.max_instance_mb * MEGABYTE:
            raise TooLargeError("A file is larger than `serve.max_instance_mb`.")
        if others + len(content) > limits.max_series_mb * MEGABYTE:
            raise TooLargeError("The series is larger than `serve.max_series_mb`.")
        with written_whole(file) as scratch:
            scratch.write_bytes(content)
        # A file's name outlasts a power cut only once its folder is written too.
        for folder in (file.parent, self._root) if os.name == "posix" else ():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _skip(self, instance: Instance) -> None:
        """A reformatted series may start with one localiser; the rest of it still counts."""
        if self._arrivals.get(instance.series) is None:
            skipped = {"status": "skipped", "reason": instance.unwanted, "held": False}
            self._record(instance, 0, **skipped)
            logger.info("%s (skipped): %s", instance.series, instance.unwanted)

    def _record(self, instance: Instance, patience: float, **columns: object) -> None:
        scanner = {key: getattr(instance, key) for key in ("scanner", "scanner_name", "software")}
        known = {"name": instance.series, "held": True, **scanner}
        self._arrivals.add(instance.series, patience, **(known | columns))

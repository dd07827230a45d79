"""Running streams: whatever of each is not on disk yet, as if nothing had interrupted it."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from medtta.adapter.state_file import UnsavableError
from medtta.config.study import Extra
from medtta.data.io.mask import structure_path
from medtta.engine.fingerprints import ChangedError, digest_files
from medtta.engine.pipeline import Scan
from medtta.engine.session import ResultFiles, Segmented
from medtta.engine.store import Record
from medtta.errors import InputError
from medtta.runs.schedule import Visit, streams_of
from medtta.runs.workers import Job, LoadedJob, Task, Tick

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 10.0
# A state can be far larger than a scan. Waiting this many times as long as the last save took
# keeps saving to a twentieth of the run.
WAIT_PER_SAVE = 20
# A case of this size has the memory to itself.
LARGE_VOXELS = 2**25


def adapting_tasks(job: Job, visits: Sequence[Visit], *, split: bool) -> dict[Task, int]:
    """A task for each unfinished stream."""
    records = job.folder.records()
    tasks: dict[Task, int] = {}
    for stream in streams_of(visits, split=split):
        if left := sum(not _is_finished(job, records.get(visit.slot)) for visit in stream):
            tasks[partial(_run_stream, stream)] = left
    return tasks


def _run_stream(visits: Sequence[Visit], loaded: LoadedJob, tick: Tick) -> None:
    _StreamRun(loaded, visits).run(tick)


class _StreamRun:
    """Follows what one stream has learnt from, whether in this process or in an earlier one.

    The state is saved from time to time under the digest of that history. Restoring loads the
    latest save and streams the cases since then again, which is exact because adapters are seeded.
    A state that cannot be saved whole, as when it holds slices, is made again from the scans.
    """

    def __init__(self, loaded: LoadedJob, visits: Sequence[Visit]) -> None:
        job, first = loaded.job, visits[0]
        self._job, self._read, self._visits = job, loaded.read, visits
        self._session = loaded.session(first.replicate)
        self._adapter = self._session.adapter
        self._learns = first.reset != "case"
        self._records = [job.folder.record(visit.slot) for visit in visits]
        self._finished = [_is_finished(job, record) for record in self._records]
        self._files = _BackgroundFiles(loaded.read)
        self._saves = job.folder.saved_states(first)
        self._learnt_from: list[Visit] = []
        self._histories = [""]
        self._held: str | None = None
        """The history that the adapter in memory reflects; None if unknown."""
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES

    def run(self, tick: Tick) -> None:
        with self._files:
            for index, visit in enumerate(self._visits):
                if self._finished[index]:
                    self._advance(visit)
                else:
                    self._attempt(index, visit)
                    tick(1)
            self._save_state()

    def _attempt(self, index: int, visit: Visit) -> None:
        job, previous = self._job, self._records[index]
        record = Record(
            slot=visit.slot,
            fingerprint=visit.fingerprint,
            precision=job.setup.number_format,
            history=self._histories[-1],
        )
        extras = _extras_for(job, previous)
        result = self._segment(index, extras)
        if isinstance(result, str) and previous and _has_mask(job, previous):
            # Only an extra file was lacking, which is no reason to lose the mask.
            self._files.write(partial(job.folder.write, previous.replacing(extras_error=result)))
            self._advance(visit)
            return
        if self._learns and isinstance(result, str) != bool(previous and previous.error):
            self._forget_after(index)
        if previous and not previous.error:
            job.folder.set_aside(previous)
        if isinstance(result, str):
            self._files.write(partial(job.folder.write, record.replacing(error=result)))
            return
        self._files.write(partial(_save_result, job, record, result, extras))
        if math.prod(result.mask.grid.shape) >= LARGE_VOXELS:
            self._files.finish_writing()
        self._advance(visit)
        self._held = self._histories[-1]
        if time.monotonic() >= self._next_save:
            self._save_state()

    def _segment(self, index: int, extras: set[Extra]) -> Segmented | str:
        """The result, or why there is none."""
        later = range(index + 1, len(self._visits))
        upcoming = next((self._visits[i] for i in later if not self._finished[i]), None)
        try:
            scan = self._files.read(self._visits[index], upcoming)
        except ChangedError:
            raise
        except InputError as error:
            return str(error)
        if self._held != self._histories[-1]:
            self._restore()
        try:
            return self._session.segment(scan, extras)
        except InputError as error:
            return str(error)

    def _advance(self, visit: Visit) -> None:
        if self._learns:
            self._learnt_from.append(visit)
            self._histories.append(visit.added_to(self._histories[-1]))

    def _forget_after(self, index: int) -> None:
        """A case has joined or left the history, so the later results no longer follow from it."""
        later = {
            position: record
            for position, record in enumerate(self._records[index + 1 :], index + 1)
            if record and not record.error
        }
        for position, record in later.items():
            self._job.folder.set_aside(record)
            self._records[position], self._finished[position] = None, False
        if later:
            slot = self._visits[index].slot
            logger.warning(
                "%s learns from case to case, so the %d result(s) after %s/%s are computed again.",
                *(slot.replicate, len(later), slot.site, slot.case),
            )

    def _save_state(self) -> None:
        if not self._held or self._held != self._histories[-1] or self._saved_at(-1):
            return
        # The earlier saves go, so every result so far must be on disk.
        self._files.finish_writing()
        self._job.folder.check_ownership()
        started, name = time.monotonic(), self._held
        if self._saved_whole(path := self._saves / f"{name}.safetensors"):
            path = path.replace(path.with_stem(f"{name}.{digest_files([path])}"))
        for earlier in set(self._saves.glob("*.safetensors")) - {path}:
            earlier.unlink(missing_ok=True)
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, WAIT_PER_SAVE * (now - started))

    def _saved_whole(self, path: Path) -> bool:
        if not self._adapter.holds_scans:
            with suppress(UnsavableError):
                self._adapter.save(path)
                return True
        return False

    def _restore(self) -> None:
        steps = reversed(range(1, len(self._histories)))
        saved = next((step for step in steps if self._loads(step)), 0)
        if not saved:
            self._adapter.reset()
        for visit in self._learnt_from[saved:]:
            self._session.segment(self._read(visit))
        self._held = self._histories[-1]

    def _loads(self, step: int) -> bool:
        """A saved state only spares time, so one that is unusable is done without."""
        if self._held == self._histories[step]:
            return True
        if path := self._saved_at(step):
            checksum = path.stem.partition(".")[2]  # 0.1.0 gave none
            with suppress(InputError):
                if checksum in ("", digest_files([path])):
                    self._adapter.reset()
                    self._adapter.load(path)
                    return True
            logger.warning("%s: cannot be used, so the earlier cases are learnt again.", path)
            path.unlink()
        return False

    def _saved_at(self, step: int) -> Path | None:
        return next(self._saves.glob(f"{self._histories[step]}.*"), None)


def _has_mask(job: Job, record: Record) -> bool:
    """Whether the mask is there, with today's label values and each class's file named rightly."""
    if record.columns.volumes.keys() != job.classes.names.keys():
        return False
    wanted = [job.folder.root / record.mask]
    if job.classes.overlapping:
        wanted = [structure_path(wanted[0], name) for name in job.classes.names.values()]
    written = set(map(job.folder.relative, wanted)) <= set(record.checksums or ())
    return written and wanted == job.folder.masks(record) and all(map(Path.exists, wanted))


def _is_finished(job: Job, record: Record | None) -> bool:
    """Whether everything that the config asks for is there."""
    if record is None or record.error or record.extras_error:
        return False
    has_names = any(name.startswith(("dicom_seg/", "rtstruct/")) for name in record.files)
    return (
        _has_mask(job, record)
        and _extras_for(job, record) == set(record.extras)
        and all(map(Path.exists, job.folder.files(record)))
        and (record.classes == job.classes.names or not has_names)
    )


def _extras_for(job: Job, previous: Record | None) -> set[Extra]:
    """What is asked for now, and what an earlier run saved."""
    return {*job.save, *(previous.extras if previous else ())}


def _save_result(job: Job, record: Record, result: Segmented, extras: Collection[Extra]) -> None:
    """Complete the record, and write it with its files."""
    folder, slot = job.folder, record.slot
    saved = () if slot.earlier_round else extras
    files = ResultFiles(result, saved, slot.replicate, partial(folder.path, slot))
    record = record.replacing(
        mask=folder.relative(files.mask),
        files=tuple(map(folder.relative, files.paths)),
        checksums={},
        classes=job.classes.names,
        extras=tuple(sorted(extras)),
        columns=result.columns,
    )
    folder.write(record)
    folder.write(folder.sealed(record.replacing(extras_error=files.write())))


class _BackgroundFiles:
    """Reads the next scan and writes the last mask while the network works, one of each at most."""

    def __init__(self, read: Callable[[Visit], Scan]) -> None:
        self._read = read
        self._threads = ThreadPoolExecutor(max_workers=2, thread_name_prefix="medtta-files")
        self._reading: tuple[Visit, Future[Scan]] | None = None
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(cancel_futures=error_type is not None)
        if error_type is None:
            self.finish_writing()

    def read(self, visit: Visit, upcoming: Visit | None) -> Scan:
        ahead, self._reading = self._reading, None
        scan = ahead[1].result() if ahead and ahead[0] is visit else self._read(visit)
        if upcoming and math.prod(scan.prepared.grid.shape) < LARGE_VOXELS:
            self._reading = upcoming, self._threads.submit(self._read, upcoming)
        return scan

    def write(self, save: Callable[[], None]) -> None:
        self.finish_writing()
        self._writing = self._threads.submit(save)

    def finish_writing(self) -> None:
        """Raises what the last write raised."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

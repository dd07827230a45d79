"""Running streams: whatever of each is not on disk yet."""

import logging
from functools import partial
from typing import Any

from medtta.adapter.base import Adapter
from medtta.config.study import Extra
from medtta.data.cohorts.case import Case
from medtta.errors import InputError
from medtta.runs.execution.continuity import Continuity
from medtta.runs.execution.executors import Task, Tick
from medtta.runs.execution.overlap import Overlap, is_large
from medtta.runs.execution.saving import extras_for, is_finished, save_failure, save_result
from medtta.runs.execution.segmenting import Segmented, segment_scan
from medtta.runs.execution.workbench import Job, Workbench
from medtta.runs.plan.schedule import Plan, Stream, Visit

logger = logging.getLogger(__name__)


def adapting_tasks(job: Job, plan: Plan, *, split: bool) -> dict[Task, int]:
    """A task for each unfinished stream or, if `split`, for each independent case."""
    records = job.folder.records()
    tasks: dict[Task, int] = {}
    for stream in plan.streams:
        for piece in stream.pieces() if split else [stream]:
            if left := sum(not is_finished(job, records.get(v.slot)) for v in piece.visits):
                tasks[partial(_run_stream, piece)] = left
    return tasks


def _run_stream(stream: Stream, bench: Workbench, tick: Tick) -> None:
    _StreamRun(bench, stream).run(tick)


class _StreamRun:
    def __init__(self, bench: Workbench, stream: Stream) -> None:
        self._bench = bench
        self._job = job = bench.job
        self._stream = stream
        self._records = [job.folder.record(visit.slot) for visit in stream.visits]
        self._finished = [is_finished(job, record) for record in self._records]
        self._files = Overlap(bench.setup.read)
        scope = f"sites/{stream.visits[0].slot.site}" if stream.reset == "site" else "all"
        saves = job.folder.state / "adapters" / stream.lane.name / scope
        self._continuity = Continuity(saves, relearn=self._relearn)

    @property
    def _adapter(self) -> Adapter[Any]:
        return self._bench.adapter(self._stream.lane)

    def run(self, tick: Tick) -> None:
        with self._files:
            for index, visit in enumerate(self._stream.visits):
                if not self._finished[index]:
                    self._attempt(index, visit)
                    tick(1)
                elif self._stream.carries_state:
                    self._continuity.advance(visit, in_memory=False)
            if self._stream.carries_state and not all(self._finished):
                self._save_state()

    def _attempt(self, index: int, visit: Visit) -> None:
        job, history = self._job, self._continuity.history
        previous = self._records[index]
        extras = extras_for(job, previous)
        result = self._segment(visit.case, self._upcoming(index), extras)
        failed = isinstance(result, str)
        if self._stream.carries_state and failed != bool(previous and previous.error):
            self._forget_after(index)
        if previous and not previous.error:
            job.folder.forget(previous)
        if isinstance(result, str):
            self._files.write(partial(save_failure, job, visit, history, result))
            return
        self._files.write(partial(save_result, job, visit, history, result, extras))
        if is_large(result.mask.grid):
            self._files.finish_writing()
        if self._stream.carries_state:
            self._continuity.advance(visit, in_memory=True)
            if self._continuity.save_is_due:
                self._save_state()

    def _segment(self, case: Case, upcoming: Case | None, extras: set[Extra]) -> Segmented | str:
        """The result, or why there is none. A failed case leaves no trace in the adapter."""
        adapter = self._adapter
        try:
            scan = self._files.read(case, upcoming)
        except InputError as error:
            return str(error)
        self._continuity.lend(adapter)
        try:
            return segment_scan(scan, adapter, self._job.classes.names, extras)
        except InputError as error:
            return str(error)

    def _upcoming(self, index: int) -> Case | None:
        later = range(index + 1, len(self._finished))
        return next((self._stream.visits[i].case for i in later if not self._finished[i]), None)

    def _forget_after(self, index: int) -> None:
        """A case has joined or left the history, so the later results no longer follow from it."""
        later = {
            position: record
            for position, record in enumerate(self._records[index + 1 :], index + 1)
            if record and not record.error
        }
        for position, record in later.items():
            self._job.folder.forget(record)
            self._records[position], self._finished[position] = None, False
        if later:
            slot = self._stream.visits[index].slot
            logger.warning(
                "%s learns from case to case, so the %d result(s) after %s/%s are computed again.",
                *(slot.lane, len(later), slot.site, slot.case),
            )

    def _save_state(self) -> None:
        self._files.finish_writing()
        self._job.folder.check_ownership()
        self._continuity.save(self._adapter)

    def _relearn(self, case: Case) -> None:
        segment_scan(self._bench.setup.read(case), self._adapter, self._job.classes.names)

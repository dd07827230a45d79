"""Where a study's tasks run: in this process, in several local ones, or on a Dask cluster."""

import logging
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from medtta.adapter.base import Adapter
from medtta.adapter.registry import METHODS
from medtta.config.study import Evaluation, Extra, SetupSpec
from medtta.engine.calibration import load_calibration
from medtta.engine.failures import memory_explained
from medtta.engine.fingerprints import Snapshot, check_scan, check_unchanged
from medtta.engine.pipeline import Classes, Pipeline, Scan
from medtta.engine.session import Session
from medtta.errors import InputError
from medtta.runs.folder import RunFolder
from medtta.runs.schedule import Replicate, Visit

_RESUME = "What was finished is kept: run the same command again to resume."


@dataclass(frozen=True)
class Job:
    """All that a worker needs besides its task. It travels with each task, so it is small."""

    setup: SetupSpec
    save: list[Extra]
    evaluation: Evaluation
    folder: RunFolder
    classes: Classes
    calibration_files: tuple[Path, ...]
    model_files: Snapshot
    reread_files: Snapshot
    assigned_classes: dict[str, type[Adapter[Any]]]


class LoadedJob:
    """A job in one process. It loads the model when first needed, and keeps the latest session."""

    def __init__(self, job: Job, pipeline: Pipeline | None = None) -> None:
        self.job, self._pipeline = job, pipeline
        self._sessions: dict[str, Session] = {}

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            try:
                pipeline = Pipeline(self.job.setup)
            finally:
                check_unchanged(self.job.model_files)
            self._pipeline = pipeline
        return self._pipeline

    def read(self, visit: Visit) -> Scan:
        """The very scan that was fingerprinted, through the very code."""
        try:
            return self.pipeline.read(visit.case)
        finally:
            check_scan(visit.case, visit.fingerprint.scan)
            check_unchanged(self.job.reread_files)

    def session(self, replicate: Replicate) -> Session:
        """In whatever state the last task left it."""
        method, seed, name = replicate
        if name not in self._sessions:
            self._sessions.clear()
            try:
                calibration = load_calibration(self.job.calibration_files)
                session = Session(self.pipeline, method, seed, calibration)
            finally:
                check_unchanged(self.job.reread_files)
            self._sessions[name] = session
        return self._sessions[name]


Tick = Callable[[int], object]


Task = Callable[[LoadedJob, Tick], None]
"""Does its work on disk, and may be repeated. It reports each step by calling `tick(1)`."""


def execute(
    title: str, tasks: Mapping[Task, int], loaded: LoadedJob, pool: futures.Executor | None
) -> None:
    """Run each task, which has the given number of steps, and return when all are done."""
    total = sum(tasks.values())
    with tqdm(
        desc=title, total=total, unit="case", mininterval=1, leave=False, disable=not tasks
    ) as bar:
        if pool is None:
            for task in tasks:
                task(loaded, bar.update)
            return
        longest_first = sorted(tasks, key=tasks.__getitem__, reverse=True)
        steps = {pool.submit(_work, loaded.job, task): tasks[task] for task in longest_first}
        for future in futures.as_completed(steps):
            for name, level, message in future.result():
                logging.getLogger(name).log(level, "%s", message)
            bar.update(steps[future])


def worker_pool(
    workers: int, scheduler: str | None, code: Mapping[str, Any]
) -> AbstractContextManager[futures.Executor | None]:
    """None stands for this process. Workers load the model themselves, but are sent `code`."""
    if workers < 1:
        raise InputError(f"--workers is {workers}. Give 1 or more.")
    if scheduler and workers > 1:
        raise InputError("A Dask cluster has its own workers. Give --workers or --scheduler.")
    if scheduler:
        return _cluster(scheduler)
    return _processes(workers, code) if workers > 1 else nullcontext()


@contextmanager
def _processes(workers: int, code: Mapping[str, Any]) -> Iterator[futures.Executor]:
    # A forked process cannot use CUDA, and can hang in OpenMP.
    context = multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // workers)
    pool = futures.ProcessPoolExecutor(
        workers, context, initializer=_start_worker, initargs=(context.Value("i"), threads)
    )
    try:
        for name, item in code.items():
            _check_portable(name, item, pool)
        yield pool
    except BrokenProcessPool as error:
        raise InputError(
            "A worker process died, most often for want of memory, or because a script calls "
            f'medtta.run outside `if __name__ == "__main__":`. {_RESUME}'
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _check_portable(name: str, item: object, pool: futures.Executor) -> None:
    try:
        pool.submit(pickle.loads, pickle.dumps(item)).result()
    except (pickle.PicklingError, AttributeError, ImportError, TypeError) as error:
        raise InputError(
            f"{name} exists only in this process, so workers cannot use it ({error}). Put it in "
            "a file, and name it in the config as file.py:name; or run with one worker."
        ) from error


def _start_worker(started: "Synchronized[int]", threads: int) -> None:
    with started.get_lock():
        number = started.value
        started.value += 1
    torch.set_num_threads(threads)
    if torch.cuda.is_available():
        torch.cuda.set_device(number % torch.cuda.device_count())
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _cluster(address: str) -> Iterator[futures.Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise InputError("--scheduler needs Dask: pip install 'medtta[cluster]'.") from error
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--scheduler {address}: cannot connect ({error}). Give the address that "
            "`dask scheduler` prints, such as tcp://127.0.0.1:8786."
        ) from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise InputError(
                "The same task was running on several workers when they died, most often for "
                f"want of memory. Give them more. {_RESUME}"
            ) from error


# A Dask worker may run tasks in several threads, which must not share an adapter.
_thread = threading.local()


def _work(job: Job, task: Task) -> list[tuple[str, int, str]]:
    """Run a task in a worker, and hand its notices back to where the user is looking."""
    job.folder.check_ownership()
    if not hasattr(_thread, "loaded") or _thread.loaded.job.folder != job.folder:
        METHODS.update(job.assigned_classes)
        _thread.loaded = LoadedJob(job)
    notices = BufferingHandler(capacity=10_000)
    logging.getLogger("medtta").addHandler(notices)
    try:
        with memory_explained():
            task(_thread.loaded, lambda steps: None)
    finally:
        logging.getLogger("medtta").removeHandler(notices)
    return [(notice.name, notice.levelno, notice.getMessage()) for notice in notices.buffer]

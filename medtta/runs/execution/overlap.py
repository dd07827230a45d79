"""Reading the next scan and writing the last mask while the network works."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from medtta.data.cohorts.case import Case
from medtta.data.io.volume import Grid
from medtta.runs.execution.segmenting import Scan

LARGE_VOXELS = 2**25


def is_large(grid: Grid) -> bool:
    """Whether a case should have the memory to itself."""
    return math.prod(grid.shape) >= LARGE_VOXELS


class Overlap:
    """At most one read and one write are under way, which bounds memory and keeps their order."""

    def __init__(self, read: Callable[[Case], Scan]) -> None:
        self._read = read
        self._threads = ThreadPoolExecutor(max_workers=2, thread_name_prefix="medtta-files")
        self._reading: tuple[Case, Future[Scan]] | None = None
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(cancel_futures=error_type is not None)
        if error_type is None:
            self.finish_writing()

    def read(self, case: Case, upcoming: Case | None) -> Scan:
        ahead, self._reading = self._reading, None
        scan = ahead[1].result() if ahead and ahead[0] is case else self._read(case)
        if upcoming and not is_large(scan.prepared.grid):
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

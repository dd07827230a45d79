"""Results that wait to be sent. The folder is the queue, so a kill loses none."""

import logging
import shutil
import time
from pathlib import Path
from threading import Event

from medtta.atomic import written_whole
from medtta.errors import InputError
from medtta.service.node.arrivals import Arrivals
from medtta.service.node.privacy import make_private, without_text
from medtta.service.node.sending import Sender

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 60


class Outbox:
    """Without a sender, it only keeps what an earlier start of the node left unsent."""

    def __init__(self, root: Path, arrivals: Arrivals, sender: Sender | None) -> None:
        self._root, self._arrivals, self.sender = root, arrivals, sender
        self._retries: dict[Path, tuple[float, float]] = {}
        """For each file that failed: when to try again, and the pause before that."""
        self.problem = ""

    def files(self, case: str = "*") -> list[Path]:
        return sorted(self._root.glob(f"{case}.*.dcm"))

    def cases(self) -> set[str]:
        return {file.name.partition(".")[0] for file in self.files()}

    def put(self, case: str, version: str, files: list[Path]) -> None:
        """These take the place of the case's earlier results that have not left yet."""
        for outdated in self.files(case):
            outdated.unlink(missing_ok=True)
        for file in files:
            with written_whole(self._root / f"{case}.{version}.{file.parent.name}.dcm") as scratch:
                shutil.copyfile(file, scratch)
                make_private(scratch)

    def send_until(self, stop: Event) -> None:
        while not stop.wait(0.2):
            self.send_due(stop)

    def send_due(self, stop: Event) -> None:
        files = self.files()
        self._retries = {file: self._retries[file] for file in files if file in self._retries}
        self.problem = self.problem if self._retries else ""
        for file in files:
            if not stop.is_set() and self._retries.get(file, (0, 0))[0] <= time.monotonic():
                self._try(file, files)

    def _try(self, file: Path, queue: list[Path]) -> None:
        case, _, kind, _ = file.name.split(".")
        assert self.sender
        try:
            arrival = self._arrivals.get(case)
            status = arrival["status"] if arrival else "ok"
            if status in ("unsuitable", "discarded"):
                file.unlink(missing_ok=True)
            # While it waits or has failed, a later file may have shown this result to be partial.
            elif status in ("ok", "incomplete") and file.exists():
                self.sender.send(file)
                file.unlink(missing_ok=True)
                logger.info("%s: its %s has been sent.", case, kind)
        except Exception as error:
            cause = str(error) if isinstance(error, InputError | OSError) else without_text(error)
            problem = (
                f"Cannot send to {self.sender.destination}: {cause.rstrip('.')}. Trying again."
            )
            if problem != self.problem:
                logger.error("%s", problem)
            self.problem = problem
            pause = min(2 * self._retries.get(file, (0, 0.5))[1], _LONGEST_PAUSE)
            # A file that is refused holds up no other, but a peer that is away is away for all.
            for waiting in queue if isinstance(error, OSError) else [file]:
                self._retries[waiting] = time.monotonic() + pause, pause

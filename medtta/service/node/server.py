"""The node itself: it takes the complete scans one at a time, while others arrive and leave."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any

from medtta.config.loading import ConfigSource
from medtta.config.serve import ServeSpec
from medtta.data.cohorts.case import Case
from medtta.data.io.sources import Series
from medtta.errors import InputError
from medtta.names import checked_name
from medtta.runs.failures import memory_explained
from medtta.runs.plan.fingerprints import digest_files
from medtta.runs.plan.schedule import Visit
from medtta.service.mask_folder import MaskFolder, opened
from medtta.service.node.arrivals import Arrival, Arrivals
from medtta.service.node.drift import appearance
from medtta.service.node.inbox import Inbox
from medtta.service.node.network import Destination, Receiver, Sender
from medtta.service.node.outbox import Outbox
from medtta.service.node.status import StatusPage
from medtta.service.node.watching import Watcher, channels_of
from medtta.service.scans import path_argument
from medtta.service.segmenter import Segmenter, daily_config
from medtta.service.state import StateFolder, unwritable

logger = logging.getLogger(__name__)

_FOR_ARCHIVES = ("dicom_seg", "rtstruct")
_IDLE_SECONDS = 0.1
_RETRY_SECONDS = 10


@memory_explained()
def serve(
    config: ConfigSource,
    out: str | Path,
    *,
    watch: str | Path | None = None,
    dicom_port: int | None = None,
    send: str | None = None,
    method: str | None = None,
    stop: Event | None = None,
) -> None:
    """`medtta serve`, until `stop` is set."""
    loaded, root, stop = daily_config(config, method), path_argument(out, "--out"), stop or Event()
    settings = loaded.serve
    watched = None if watch is None else _watched(path_argument(watch, "--watch"), root)
    if not (watched or dicom_port):
        raise InputError("No scan could arrive. Give --watch DIR, --dicom-port N, or both.")
    sender = None if send is None else Sender(Destination.parse(send), settings)
    if set(loaded.save).isdisjoint(_FOR_ARCHIVES):
        loaded = loaded.model_copy(update={"save": [*loaded.save, *_FOR_ARCHIVES]})
    segmenter = Segmenter(loaded, method)

    with ExitStack() as stack:
        node = Node(segmenter, stack.enter_context(opened(root, wait=False)), settings, sender)
        helpers: list[Callable[[Event], None]] = [node.outbox.send_until] if node.outbox else []
        if dicom_port:
            stack.enter_context(Receiver(node.inbox, node.arrivals, settings).listening(dicom_port))
            logger.info("Listening as %s@%s:%d.", settings.ae_title, settings.host, dicom_port)
        if watched:
            watcher = Watcher(watched, root.resolve(), node.inbox, node.arrivals, settings)
            helpers.append(watcher.watch_until)
            logger.info("Watching %s.", watched)
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        threads = [pool.submit(helper, stop) for helper in helpers]
        while not (stop.is_set() or any(thread.done() for thread in threads)):
            stop.wait(node.work())
    for thread in threads:
        thread.result()


def _watched(folder: Path, out: Path) -> Path:
    if not folder.is_dir():
        raise InputError(f"--watch {folder}: is not a folder. Create it, or check the path.")
    if folder.resolve().is_relative_to(out.resolve()):
        raise InputError(
            f"--watch {folder}: lies within --out, where masks would be taken for scans. "
            f"Choose another --out, such as {folder / 'segmented'}."
        )
    return folder.resolve()


class Node:
    def __init__(
        self, segmenter: Segmenter, folder: MaskFolder, settings: ServeSpec, sender: Sender | None
    ) -> None:
        self._segmenter, self._folder = segmenter, folder
        self._states = folder.private / "state"
        # A changed model is refused now, not at each scanner's next scan.
        for earlier in self._states.glob("*"):
            StateFolder(earlier, segmenter.state_inputs)
        segmenter.start(folder.private / "calibration")
        self.arrivals = Arrivals(folder.private / "arrivals.sqlite")
        self.inbox = Inbox(folder.private / "inbox", self.arrivals, settings)
        self.outbox = Outbox(folder.private / "outbox", sender) if sender else None
        self._page = StatusPage(folder.root / "status.html", self.arrivals, self.outbox)
        self._started = time.time()

    def work(self) -> float:
        """Deal with one scan if one is complete. Returns the seconds to pause for."""
        try:
            self.inbox.tidy()
            if arrival := self.arrivals.next_complete(self._started):
                self._deal_with(arrival)
            self._page.refresh()
        except InputError as error:
            logger.error("%s", error)
            return _RETRY_SECONDS
        return 0 if arrival else _IDLE_SECONDS

    def _deal_with(self, arrival: Arrival) -> None:
        key, name = arrival["key"], arrival["name"]
        self.arrivals.update(key, attempts=arrival["attempts"] + 1)
        try:
            row = self._segment(arrival)
        except (InputError, OSError) as error:
            if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
                # The scan is sound, so it gets its mask once there is room.
                cause = (
                    unwritable(error, self._folder.root) if isinstance(error, OSError) else error
                )
                logger.error("%s (waiting): %s", name, cause)
                with suppress(OSError):
                    self._folder.clear_staging()
                self.arrivals.add(key, _RETRY_SECONDS, reason=str(cause), attempts=0)
                return
            row = {"status": "failed", "error": str(error)}
        self.arrivals.finish(arrival, row["status"], row["error"] or row["unsuitable"] or "")
        if row["error"]:
            logger.error("%s (%s): %s", name, row["status"], row["error"])
        elif row["unsuitable"]:
            logger.warning("%s (unsuitable): %s", row["case"], row["unsuitable"])
        else:
            logger.info(
                "%s: estimated Dice %.2f, decision: %s",
                *(row["case"], row["estimated_dice"], row["decision"]),
            )

    def _segment(self, arrival: Arrival) -> dict[str, Any]:
        key, files = arrival["key"], self.inbox.files(arrival["key"])
        if arrival["files"]:
            visit, series = self._under_free_name(arrival), ""
        else:
            self.inbox.check_whole(arrival, files)
            case = Case(arrival["scanner_name"], key, key, (Series(tuple(files)),))
            visit, series = self._segmenter.visit(case), key
        state = StateFolder(self._states / arrival["scanner"], self._segmenter.state_inputs)
        measured: dict[str, float] = {}
        row = self._segmenter.segment(
            visit, self._folder, state, series, lambda scan: measured.update(appearance(scan))
        )
        estimates = [row[c] for c in row if c.startswith("estimated_dice") and row[c] is not None]
        self.arrivals.update(
            key,
            instances=len(files) if row["mask"] else 0,
            estimate=row["estimated_dice"],
            lowest_estimate=min(estimates, default=None),
            **measured,
        )
        if self.outbox and series:
            results = (self._folder.root / kind / f"{key}.dcm" for kind in _FOR_ARCHIVES)
            written = list(filter(Path.exists, results))
            if (version := digest_files(written)) != arrival["sent"]:
                self.outbox.put(key, version, written)
                self.arrivals.update(key, sent=version)
        return row

    def _under_free_name(self, arrival: Arrival) -> Visit:
        """A file that was overwritten may be another patient's, so the earlier mask stays."""
        first = checked_name(arrival["name"], "case name")
        for number in count(1):
            name = f"{first}-{number}" if number > 1 else first
            visit = self._segmenter.visit(Case("", name, name, channels_of(arrival)))
            if not self._folder.holds_another(visit):
                break
        return visit

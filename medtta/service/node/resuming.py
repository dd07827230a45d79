"""What the node does with its folder at each start, whichever release last wrote there."""

from contextlib import suppress
from math import isclose
from pathlib import Path

from medtta.config.study import ServeSpec
from medtta.errors import InputError
from medtta.service.mask_folder import MaskFolder
from medtta.service.node.arrivals import Arrivals
from medtta.service.node.assembling import candidates_of
from medtta.service.node.headers import describe
from medtta.service.node.inbox import Inbox
from medtta.service.node.outbox import Outbox
from medtta.service.node.retrying import queue_again

_STOPPED = "The node has stopped several times while at work on it, perhaps for lack of memory."
_RENAMED = "`classes` changed before its result was sent. Send the whole series again."
_BROKEN_OFF = 6
"""0.2.0 marked a transfer that had not ended properly by waiting this much longer."""


def list_older_files(root: Path, arrivals: Arrivals, settings: ServeSpec) -> None:
    """0.2.0 kept neither a list of a series' files nor its study."""
    for arrival in arrivals.where("held AND study IS NULL"):
        key, study = arrival["key"], arrival["key"]
        files = sorted((root / key).glob("*.dcm"), key=lambda file: file.stat().st_mtime_ns)
        with suppress(InputError, IndexError):
            study = describe(files[0].read_bytes(), settings).study
        broken_off = isclose(arrival["patience"], _BROKEN_OFF * settings.quiet_seconds)
        with arrivals.transaction():
            for file in files:
                entry = key, file.name, file.stem, file.stat().st_size
                arrivals.query("INSERT INTO received VALUES (NULL, ?, ?, ?, '', '', ?)", *entry)
            if broken_off and not arrival["instances"]:
                arrivals.query("INSERT INTO unfinished VALUES (?, '', ?)", key, arrival["arrived"])
            arrivals.update(key, study=study)


def queue_failures(arrivals: Arrivals, settings: ServeSpec) -> None:
    """The config, the software or the disk may have been mended since."""
    with arrivals.transaction():
        for arrival in arrivals.where("status = 'failed' AND (held OR scanner = 'files')"):
            queue_again(arrivals, arrival, settings.quiet_seconds)
        waiting = "UPDATE arrivals SET {} WHERE status = 'waiting'"
        arrivals.query(waiting.format("patience = MIN(patience, ?)"), settings.quiet_seconds)
        arrivals.query(waiting.format("reason = ?") + " AND attempts > 2", _STOPPED)


def check_unsent(
    outbox: Outbox, inbox: Inbox, arrivals: Arrivals, folder: MaskFolder, classes: dict[int, str]
) -> None:
    """Hold back the results that would not be sent if they were made now."""
    for key in outbox.cases():
        arrival, receipt = arrivals.get(key), folder.receipt(key)
        if not (arrival and receipt and arrival["status"] in ("ok", "incomplete")):
            continue
        is_current = receipt.names_classes_as(classes)
        if receipt.row["unsuitable"]:
            arrivals.update(key, status="unsuitable", reason=receipt.row["unsuitable"])
        elif not (arrival["held"] or is_current):
            arrivals.update(key, status="failed", reason=_RENAMED)
        elif not is_current or (arrival["held"] and candidates_of(inbox.deliveries(key))[0].flaw):
            queue_again(arrivals, arrival)

"""status.html: each scanner's recent cases and estimates, and whatever needs a person."""

import logging
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from threading import Event
from typing import Any

from medtta.errors import InputError
from medtta.report.page import write_page
from medtta.runs.store.record import LOW_ESTIMATE
from medtta.service.node.arrivals import FAILED, Arrivals
from medtta.service.node.drift import HISTORY, signs_of_drift
from medtta.service.node.outbox import Outbox

logger = logging.getLogger(__name__)

_RECENT = 20
_MOST_FAILURES = 1000
_NEEDS_A_PERSON = f"{FAILED} OR status = 'waiting' AND reason != ''"
_SOONEST_SECONDS, _LATEST_SECONDS = 2, 60


@dataclass(frozen=True)
class ScannerStatus:
    name: str
    recent: list[dict[str, Any]]
    """The newest first."""
    rated: list[dict[str, Any]]
    """The earliest first."""
    drift: list[str]


class StatusPage:
    def __init__(self, file: Path, arrivals: Arrivals, outbox: Outbox) -> None:
        self._file, self._arrivals, self._outbox = file, arrivals, outbox
        self._written, self._shown = -float("inf"), object()
        self._drifting: set[str] = set()

    def refresh_until(self, stop: Event) -> None:
        while not stop.wait(0.1):
            try:
                self.refresh()
            except InputError as error:
                logger.error("%s", error)
                stop.wait(_LATEST_SECONDS)

    def refresh(self) -> None:
        """Write the page if there is news, and once a minute to show that the node is alive."""
        age = time.monotonic() - self._written
        if age < _SOONEST_SECONDS:
            return
        unsent, problem = self._outbox.cases(), self._outbox.problem
        news = self._arrivals.changes, unsent, problem
        if news == self._shown and age < _LATEST_SECONDS:
            return
        self._written, self._shown = time.monotonic(), news
        names = "SELECT DISTINCT scanner, scanner_name FROM arrivals WHERE status != 'skipped'"
        scanners = [self._scanner(*row) for row in sorted(map(tuple, self._arrivals.query(names)))]
        for scanner in scanners:
            if scanner.drift and scanner.name not in self._drifting:
                logger.warning("%s may have drifted. %s", scanner.name, " ".join(scanner.drift))
        self._drifting = {scanner.name for scanner in scanners if scanner.drift}
        write_page(
            self._file,
            "status.html",
            scanners=scanners,
            failures=self._newest(_NEEDS_A_PERSON, _MOST_FAILURES),
            failed=self._arrivals.query(f"SELECT COUNT(*) FROM arrivals WHERE {FAILED}")[0][0],
            skipped=self._newest("status = 'skipped'", _RECENT),
            waiting=self._arrivals.waiting(),
            unsent=unsent,
            sending=bool(self._outbox.sender),
            problem=problem,
            now=_clock(time.time()),
            LOW_ESTIMATE=LOW_ESTIMATE,
        )

    def _scanner(self, key: str, name: str) -> ScannerStatus:
        rated = self._newest("scanner = ? AND estimate IS NOT NULL", HISTORY, key)[::-1]
        recent = self._newest("scanner = ? AND status != 'skipped'", _RECENT, key)
        return ScannerStatus(name, recent, rated, list(signs_of_drift(rated)))

    def _newest(self, condition: str, most: int, *values: object) -> list[dict[str, Any]]:
        statement = f"SELECT * FROM arrivals WHERE {condition} ORDER BY first_arrived DESC LIMIT ?"
        rows = self._arrivals.query(statement, *values, most)
        return [dict(row) | {"time": _clock(row["first_arrived"])} for row in rows]


def _clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"

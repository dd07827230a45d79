"""Putting an adapter back in the state that it would have had without an interruption."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from medtta.adapter.base import Adapter
from medtta.data.cohorts.case import Case
from medtta.runs.plan.schedule import Visit

SECONDS_BETWEEN_SAVES = 10.0
# A state can be far larger than a scan. Waiting this many times as long as the last save took
# keeps saving to a twentieth of the run.
WAIT_PER_SAVE = 20


class Continuity:
    """Follows what one stream has learnt from, whether in this process or in an earlier one.

    The state is saved from time to time under the digest of that history. Restoring loads the
    latest save and streams the cases since then again, which is exact because adapters are seeded.
    """

    def __init__(self, saves: Path, relearn: Callable[[Case], object]) -> None:
        self._saves = saves
        self._relearn = relearn
        self._cases: list[Case] = []
        self._histories = [""]
        self._held: str | None = None
        """The history that the adapter in memory reflects; None if unknown."""
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES

    @property
    def history(self) -> str:
        return self._histories[-1]

    def lend(self, adapter: Adapter[Any]) -> None:
        """Bring the adapter up to the history, for a case that may fail half-way through."""
        if self._held != self.history:
            self._restore(adapter)
        self._held = None

    def advance(self, visit: Visit, *, in_memory: bool) -> None:
        self._cases.append(visit.case)
        self._histories.append(visit.added_to(self.history))
        if in_memory:
            self._held = self.history

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, adapter: Adapter[Any]) -> None:
        """Call once every result so far is on disk: the earlier saves go."""
        path = self._path(self.history)
        if self._held != self.history or path.exists():
            return
        started = time.monotonic()
        adapter.save(path)
        for earlier in set(self._saves.glob("*.safetensors")) - {path}:
            earlier.unlink(missing_ok=True)
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, WAIT_PER_SAVE * (now - started))

    def _restore(self, adapter: Adapter[Any]) -> None:
        steps = reversed(range(1, len(self._histories)))
        saved = next((step for step in steps if self._path(self._histories[step]).exists()), 0)
        adapter.reset()
        if saved:
            adapter.load(self._path(self._histories[saved]))
        for case in self._cases[saved:]:
            self._relearn(case)

    def _path(self, history: str) -> Path:
        return self._saves / f"{history}.safetensors"

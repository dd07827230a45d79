"""One adapter meeting scans in turn."""

from collections.abc import Collection
from typing import Any

from medtta.adapter.base import Adapter
from medtta.config.study import Extra, Reset
from medtta.errors import InputError
from medtta.runs.execution.segmenting import Segmented, segment_scan
from medtta.runs.plan.setup import Scan


class Stream:
    """Gives the masks that a run gives a site, carrying on from whatever the adapter has learnt."""

    def __init__(
        self,
        adapter: Adapter[Any],
        reset: Reset,
        names: dict[int, str],
        extras: Collection[Extra] = (),
        largest_component: bool = False,
    ) -> None:
        self.adapter = adapter
        self.reset: Reset = reset if adapter.learns else "case"
        self._names, self._extras, self._largest = names, extras, largest_component

    def segment(self, scan: Scan) -> Segmented:
        """A scan that fails raises InputError, and leaves no trace in the adapter."""
        if self.reset == "case":
            self.adapter.reset()
        # A run can read the earlier scans again to undo a failure. Here they may be gone.
        undo = self.adapter.bookmark()
        try:
            return segment_scan(scan, self.adapter, self._names, self._extras, self._largest)
        except InputError:
            undo()
            raise

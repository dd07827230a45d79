"""Giving failed scans another turn: at each start of the node, or by `medtta retry`."""

from collections.abc import Sequence
from pathlib import Path

from medtta.errors import InputError
from medtta.service.node.arrivals import FAILED, FILE, Arrival, Arrivals

_OPEN_TO_RETRY = f"({FAILED} OR status = 'waiting' OR status = 'skipped' AND held)"


def retry(
    out: Path, cases: Sequence[str] = (), *, whole: bool = False, discard: bool = False
) -> list[str]:
    """Returns the cases' names. A node that is running notices by itself."""
    file = out / ".medtta" / FILE
    try:
        file.stat()
    except OSError as error:
        raise InputError(
            f"{out}: cannot be opened as the --out of `medtta serve` ({error.strerror}). "
            "Check the path, and run this as the node's own user."
        ) from error
    if whole and discard:
        raise InputError("--whole keeps a series and --discard deletes it. Give only one.")
    if (whole or discard) and not cases:
        raise InputError("--whole and --discard need the cases' names, as status.html shows them.")
    arrivals = Arrivals(file)
    chosen = [] if cases else arrivals.where(FAILED)
    for case in cases:
        found = arrivals.where(f"?1 IN (key, name) AND {_OPEN_TO_RETRY}", case)
        if not found:
            raise InputError(f"{case}: is not among the failed cases in {out / 'status.html'}.")
        chosen += found
    for arrival in chosen:
        if discard:
            arrivals.add(arrival["key"], 0, status="discarded")
        else:
            queue_again(arrivals, arrival, vouched=whole or arrival["vouched"], attempts=0)
    return [arrival["name"] for arrival in chosen]


def queue_again(arrivals: Arrivals, arrival: Arrival, patience: float = 0, **columns: int) -> None:
    if arrival["scanner"] == "files" and not arrival["files"]:
        # A watched file that could not be taken in. Forgetting it makes the watcher look again.
        arrivals.query("DELETE FROM watched WHERE path = ?", arrival["key"])
    else:
        arrivals.add(arrival["key"], patience, **columns)

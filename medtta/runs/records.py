"""What a run remembers about each case that it has attempted."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from medtta import __version__
from medtta.runs.config import Extra


class Slot(NamedTuple):
    """The place of one result in a run's folder."""

    lane: str
    """The method's label, with `.seed<N>` where there are several seeds."""
    site: str
    case: str
    earlier_round: int | None = None
    """None for the last round, whose masks are the ones that users see."""


class Record(BaseModel):
    """Written before the files that it lists, so that no mask exists without its provenance.

    A result is finished once all of those files exist.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    version: str = __version__
    """Of the medtta that made the result."""
    slot: Slot
    inputs: dict[str, str]
    """A digest of each thing that decided the mask."""
    history: str
    """A digest of the scans that the method had learnt from by then."""

    error: str = ""
    """Why there is no mask."""
    mask: str = ""
    files: tuple[str, ...] = ()
    extras: tuple[Extra, ...] = ()
    extras_error: str = ""
    """Why the mask lacks a file that `save` asked for."""
    columns: dict[str, Any] = {}
    """Its share of a row of cases.csv."""

    scored_against: str = ""
    """A digest of the label and the evaluation settings behind `scores`."""
    scores: list[dict[str, Any]] = []
    label_error: str = ""

    def status(self, *, labelled: bool) -> tuple[str, str]:
        """The `status` and `error` of cases.csv."""
        problems = {
            "failed": self.error,
            "incomplete": self.extras_error,
            "unscored": self.label_error if labelled else "",
        }
        return next(((status, error) for status, error in problems.items() if error), ("ok", ""))

"""The time that a site may take."""

import time


class OutOfTimeError(Exception):
    """Ends an optional step. What was finished stays cached."""


class Budget:
    def __init__(self, seconds: float) -> None:
        self.asked = seconds
        """By the user, of which this may be a share."""
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def share(self, fraction: float) -> "Budget":
        part = Budget(fraction * self.left)
        part.asked = self.asked
        return part

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTimeError

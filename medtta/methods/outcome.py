from dataclasses import dataclass
from typing import Literal

Decision = Literal["source", "adapted", "blended", "fallback", "rolled back"]


@dataclass(frozen=True)
class Outcome:
    """Whose mask a case got, and why."""

    decision: Decision
    reason: str = ""

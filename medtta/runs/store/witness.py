"""One scan as the user's own preprocessing left it, which shows what no digest of code can.

That code may read a file of constants, an environment variable or a random number.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal, Self

from pydantic import BaseModel
from torch import Tensor

from medtta.atomic import write_text
from medtta.data.cohorts.case import Case
from medtta.errors import InputError
from medtta.runs.plan.fingerprints import Fingerprints
from medtta.runs.store.folder import RunFolder

_ROUNDING = 1e-4  # of the values' size


class Witness(BaseModel):
    """state/witness.json. It holds a few means, and no picture."""

    format: Literal[1] = 1
    scan: str
    shape: tuple[int, ...]
    moments: list[float]

    @classmethod
    def of(cls, scan: str, slices: Tensor) -> Self:
        """The halves along each axis tell a flip, which leaves the whole's moments as they are."""
        parts = [slices, *(slices.tensor_split(2, axis)[0] for axis in range(slices.dim()))]
        moments = [float(one) for part in parts for one in (part.mean(), part.std(correction=0))]
        return cls(scan=scan, shape=tuple(slices.shape), moments=moments)

    def matches(self, other: Self) -> bool:
        gaps = (
            abs(ours - theirs) for ours, theirs in zip(self.moments, other.moments, strict=False)
        )
        return self.shape == other.shape and max(gaps) <= _ROUNDING * max(map(abs, self.moments))

    def write(self, folder: RunFolder) -> None:
        write_text(folder.state / "witness.json", self.model_dump_json())


def witnesses(
    folder: RunFolder,
    cases: Iterable[Case],
    fingerprints: Fingerprints,
    read: Callable[[Case], Tensor],
) -> tuple[Witness | None, Witness | None]:
    """The stored one, if its scan is still among the cases, and the one that holds now."""
    stored = None
    with suppress(OSError, ValueError):
        stored = Witness.model_validate_json((folder.state / "witness.json").read_bytes())
    scans = {fingerprints.of_case(case)["the scan"]: case for case in cases}
    for scan in sorted(scans, key=lambda scan: not stored or scan != stored.scan):
        with suppress(InputError):
            now = Witness.of(scan, read(scans[scan]))
            return stored if stored and stored.scan == scan else None, now
    return None, None

"""Telling a scanner from anatomy: a site's scans share the one, and not the other."""

from typing import NamedTuple

import torch

from medtta.adapter.calibration import Calibration
from medtta.adapter.reference import SHIFT, Gap, appended


class Shift(NamedTuple):
    found: bool
    evidence: str


class RecentGaps:
    """Judges whether scans come from another scanner than the source's."""

    def __init__(self, calibration: Calibration, device: torch.device) -> None:
        self.limit = float(calibration["shift"]["limit"]) if "shift" in calibration else None
        self.gaps = torch.empty(0, device=device)

    def judge(self, gap: Gap) -> Shift:
        if self.limit is None:
            size = float(gap.size())
            evidence = f"Its statistics are {size:.2f} from the source's"
            return Shift(size > SHIFT.usual_gap, f"{evidence} (limit {SHIFT.usual_gap})")
        earlier, self.gaps = self.gaps, appended(self.gaps, gap.values)
        own = gap.in_spreads(gap.values) / self.limit
        # Anatomy averages out as 1/√n, and a scanner does not.
        site = gap.in_spreads(self.gaps.mean(0)) * len(self.gaps) ** 0.5 / self.limit
        # An ordinary scan that is unlike the site's others must not inherit their shift.
        unlike_site = len(earlier) and gap.in_spreads(gap.values - earlier.mean(0)) > self.limit
        if not len(earlier) or own > SHIFT.alone or (unlike_site and own <= 1):
            return Shift(own > 1, f"Its shift is {own:.2f} times the range among source scans")
        scans = f"The last {len(self.gaps)} scans'"
        return Shift(site > 1, f"{scans} shift is {site:.2f} times the range among source scans")

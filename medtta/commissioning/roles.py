"""Which of a site's scans are learnt from, which are scored, and which are kept aside."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from medtta.data.cohorts.case import Case
from medtta.runs.plan.fingerprints import digest

FOLDS = 3
FEWEST_KEPT_ASIDE = 9  # patients; a bound from n of them holds n times in n + 1
_MOST_SLICES, _FEWEST_SCANS, _MOST_SCANS = 1024, 16, 256

Item = TypeVar("Item")


@dataclass(frozen=True)
class Roles:
    working: list[Case]
    """In name order: every scan of the patients who are not kept aside."""
    kept_aside: list[Case]
    """Scored once the choice is made. No scan of these patients has any other part."""

    @classmethod
    def of(cls, cases: Sequence[Case], keep_aside: int | None, seed: int) -> "Roles":
        """By default, patients are kept aside once enough others remain to cross-validate."""
        patients = _shuffled({case.patient for case in cases if case.label}, seed)
        if keep_aside is None:
            keep_aside = FEWEST_KEPT_ASIDE * (len(patients) >= FEWEST_KEPT_ASIDE + FOLDS)
        aside = set(patients[:keep_aside])
        return cls(
            [case for case in cases if case.patient not in aside],
            [case for case in cases if case.label and case.patient in aside],
        )


def folds(cases: Collection[Case], seed: int) -> list[set[str]]:
    """The patients that each round of cross-validation leaves out; none if there are too few."""
    patients = _shuffled({case.patient for case in cases}, seed)
    return [set(patients[start::FOLDS]) for start in range(FOLDS) if len(patients) >= FOLDS]


def bounded_sample(items: Sequence[Item], slices: int) -> list[Item]:
    """Evenly spread, and few enough that time and memory do not grow with the cohort."""
    count = min(len(items), max(_FEWEST_SCANS, _MOST_SLICES // slices), _MOST_SCANS)
    return [items[index * len(items) // count] for index in range(count)]


def without_copies(cases: Sequence[Case], content: Callable[[Case], str]) -> list[Case]:
    """One case for each file's content, and a labelled one if there is any."""
    kept: dict[str, Case] = {}
    for case in sorted(cases, key=lambda case: not case.label):
        kept.setdefault(content(case), case)
    return sorted(kept.values(), key=lambda case: case.name)


def _shuffled(patients: Collection[str], seed: int) -> list[str]:
    """In an order that a new patient does not disturb."""
    return sorted(patients, key=lambda patient: digest(seed, patient))

"""Telling that two files hold the same scan, by the noise in its voxels.

Patients share their anatomy, but never their noise. It outlasts a new header, another format,
rescaled values, and turned or flipped axes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from medtta.data.cohorts.case import Case
from medtta.data.io.volume import Volume

# Stored signatures depend on these places, which are shares of each axis.
_PLACES = np.arange(1, 1025) * np.sqrt([[2], [3], [5]]) % 1
_SYMBOLS = "-0+"
_LEAST_CORRELATION = 0.7
_LEAST_AGREEING = 40  # signs; over six standard deviations of chance


@dataclass(frozen=True, eq=False)
class Signature:
    """The sign of the finest detail at fixed places, from which no picture can be made."""

    signs: np.ndarray
    """A row for each order and direction of the axes. The first is the scan as it is stored."""

    @classmethod
    def of(cls, volume: Volume) -> Self:
        turned = (volume.array[0].transpose(order) for order in permutations(range(3)))
        steps = list(product((1, -1), repeat=3))
        return cls(np.stack([_signs(v[::x, ::y, ::z]) for v in turned for x, y, z in steps]))

    def __str__(self) -> str:
        return "".join(_SYMBOLS[sign + 1] for sign in self.signs[0])

    def matches(self, others: np.ndarray) -> np.ndarray:
        """For each row that `signs_of` gave, whether it is this scan."""
        ours = self.signs.astype(np.float32)
        agreeing = others @ ours.T
        most = np.sqrt(np.outer(np.abs(others).sum(1), np.abs(ours).sum(1)))
        return (agreeing >= np.maximum(_LEAST_CORRELATION * most, _LEAST_AGREEING)).any(1)


def signs_of(texts: Iterable[str]) -> np.ndarray:
    """Signatures that were written as text, a row for each."""
    rows = [[_SYMBOLS.index(symbol) - 1 for symbol in text] for text in texts]
    return np.array(rows, np.float32).reshape(-1, _PLACES.shape[1])


def as_one_patient(cases: Sequence[Case], signatures: Sequence[Signature]) -> list[Case]:
    """The cases, with the patients who share a scan joined under the first one's name."""
    signs, patients = signs_of(map(str, signatures)), np.array([case.patient for case in cases])
    linked = np.array([one.matches(signs) for one in signatures]) | (patients == patients[:, None])
    _, groups = connected_components(linked, directed=False)
    names: dict[int, str] = {}
    return [
        replace(case, patient=names.setdefault(group, case.patient))
        for case, group in zip(cases, groups, strict=True)
    ]


def _signs(voxels: np.ndarray) -> np.ndarray:
    """Of the difference along every axis at once, in which shading and straight edges cancel."""
    sides = np.array(voxels.shape)[:, None]
    corners = (_PLACES * (sides - 1)).astype(int)
    detail = np.zeros(_PLACES.shape[1])
    for step in product(*((0, 1)[:side] for side in voxels.shape)):
        values = voxels[*(corners + np.array(step)[:, None])].astype(float)
        detail += (-1) ** sum(step) * values
    rounding = 1e-5 * np.abs(values).max()
    return (detail > rounding).astype(np.int8) - (detail < -rounding)

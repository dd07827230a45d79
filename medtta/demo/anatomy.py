"""A geometric phantom of the chest, cut along the short axis of the heart."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

FIELD_OF_VIEW_MM = 208.0
STACK_MM = 100.0


class Tissue(IntEnum):
    """The first three after air are the structures to segment, under these label values."""

    AIR = 0
    LEFT_VENTRICLE = 1
    MYOCARDIUM = 2
    RIGHT_VENTRICLE = 3
    MUSCLE = 4
    FAT = 5
    LUNG = 6
    LIVER = 7
    BONE = 8
    AORTA = 9


STRUCTURES = (Tissue.LEFT_VENTRICLE, Tissue.MYOCARDIUM, Tissue.RIGHT_VENTRICLE)


@dataclass(frozen=True)
class Space:
    """Each voxel's position in millimetres, towards the left, the back and the head."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    z: NDArray[np.float64]

    @classmethod
    def of(cls, shape: tuple[int, int, int]) -> "Space":
        extents = (FIELD_OF_VIEW_MM, FIELD_OF_VIEW_MM, STACK_MM)
        axes = [((np.arange(n) + 0.5) / n - 0.5) * mm for n, mm in zip(shape, extents, strict=True)]
        return cls(*np.meshgrid(*axes, indexing="ij"))

    def ellipse(
        self, x: float, y: float, width: float, height: float, scale: NDArray | float = 1.0
    ) -> NDArray[np.bool_]:
        """Inside an ellipse with these half-axes, which `scale` may shrink from slice to slice."""
        return np.hypot((self.x - x) / width, (self.y - y) / height) < scale

    def dome(self, centre: float, height: float) -> NDArray[np.float64]:
        """The `scale` that turns an ellipse into an ellipsoid about the level `centre`."""
        return np.sqrt(np.clip(1 - ((self.z - centre) / height) ** 2, 0, None))


def smooth_noise(shape: tuple[int, ...], knots: int, rng: np.random.Generator) -> NDArray:
    """A random field of about unit deviation, which varies over 1/`knots` of each slice."""
    coarse = rng.normal(size=(knots, knots, shape[2]))
    coarse = ndimage.gaussian_filter1d(coarse, shape[2] / knots, axis=2)
    field = ndimage.zoom(coarse / coarse.std(), np.divide(shape, coarse.shape), order=1)
    return ndimage.gaussian_filter(field, (shape[0] / knots / 3, shape[1] / knots / 3, 0))


def random_chest(shape: tuple[int, int, int], rng: np.random.Generator) -> NDArray[np.uint8]:
    """One patient's `Tissue` in every voxel."""
    space = _posture(Space.of(shape), rng)
    tissues = np.zeros(shape, np.uint8)
    for tissue, region in (*_torso(space, rng), *_heart(space, rng)):
        tissues[region] = tissue
    return tissues


def _posture(space: Space, rng: np.random.Generator) -> Space:
    """Turn, scale and bend the patient a little, so that no outline is a true ellipse."""
    angle, size = rng.uniform(-0.2, 0.2), rng.uniform(0.92, 1.08)
    x, y = (axis + 3 * smooth_noise(axis.shape, 6, rng) for axis in (space.x, space.y))
    cos, sin = np.cos(angle) / size, np.sin(angle) / size
    return Space(cos * x - sin * y, sin * x + cos * y, space.z + rng.uniform(-6, 6))


def _torso(space: Space, rng: np.random.Generator) -> list[tuple[Tissue, NDArray[np.bool_]]]:
    fat = rng.uniform(4, 11)
    cavity = space.ellipse(0, -2, 92, 66)
    return [
        (Tissue.FAT, space.ellipse(0, 0, 104 + fat, 80 + fat)),
        (Tissue.MUSCLE, space.ellipse(0, 0, 104, 80)),
        (Tissue.LUNG, cavity & (np.abs(space.x) > 12)),
        (
            Tissue.LIVER,
            cavity & space.ellipse(-45, 5, 62, 62, space.dome(-60, rng.uniform(45, 70))),
        ),
        (Tissue.BONE, space.ellipse(0, 62, 15, 13)),
        (Tissue.AORTA, space.ellipse(20, 46, 10, 10, rng.uniform(0.85, 1.15))),
    ]


def _heart(space: Space, rng: np.random.Generator) -> list[tuple[Tissue, NDArray[np.bool_]]]:
    x, y = rng.normal((24, -12), 4)
    radius, wall = rng.uniform(19, 27), rng.uniform(8, 12)
    outer = radius + wall
    right = (x - outer * 0.85, y - 8, rng.uniform(30, 38), outer * rng.uniform(0.85, 1.05))
    left_taper, right_taper = space.dome(30, 66), space.dome(35, 60)
    return [
        (Tissue.FAT, space.ellipse(x - 12, y - 3, outer + 24, outer + 5, left_taper)),
        (Tissue.MUSCLE, space.ellipse(*right, right_taper * 1.1)),
        (Tissue.RIGHT_VENTRICLE, space.ellipse(*right, right_taper)),
        (Tissue.MYOCARDIUM, space.ellipse(x, y, outer, outer, left_taper)),
        (Tissue.LEFT_VENTRICLE, space.ellipse(x, y, radius, radius, space.dome(30, 66 - wall))),
    ]

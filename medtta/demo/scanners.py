"""Simulated MRI scanners: tissue contrast, coil sensitivity, resolution and noise."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from medtta.demo.anatomy import FIELD_OF_VIEW_MM, Space, Tissue, smooth_noise

# Roughly a bright-blood cine sequence, relative to blood.
SIGNAL = {
    Tissue.AIR: 0.0,
    Tissue.LEFT_VENTRICLE: 1.0,
    Tissue.MYOCARDIUM: 0.33,
    Tissue.RIGHT_VENTRICLE: 0.95,
    Tissue.MUSCLE: 0.28,
    Tissue.FAT: 1.05,
    Tissue.LUNG: 0.06,
    Tissue.LIVER: 0.42,
    Tissue.BONE: 0.5,
    Tissue.AORTA: 0.95,
}


@dataclass(frozen=True)
class Scanner:
    """`falloff` is the log gain from back to front, and `shading` that of smooth patches."""

    matrix: int = 80
    blur_mm: float = 1.5
    noise: float = 0.03
    falloff: float = 0.2
    shading: float = 0.08
    signal: dict[Tissue, float] = field(default_factory=dict)

    def scan(self, tissues: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.int16]:
        signal = np.array([(SIGNAL | self.signal)[tissue] for tissue in Tissue])
        image = (signal * rng.normal(1, 0.05, len(signal)))[tissues]
        image *= 1 + 0.1 * smooth_noise(tissues.shape, 20, rng)
        image *= self._sensitivity(tissues.shape, rng)
        blur = self.blur_mm * self.matrix / FIELD_OF_VIEW_MM
        image = ndimage.gaussian_filter(image, (blur, blur, 0))
        real, imaginary = rng.normal(0, self.noise, (2, *image.shape))
        return np.rint(np.hypot(image + real, imaginary) * rng.uniform(600, 1200)).astype(np.int16)

    def _sensitivity(self, shape: tuple[int, int, int], rng: np.random.Generator) -> NDArray:
        depth = Space.of(shape).y / FIELD_OF_VIEW_MM
        falloff = self.falloff * rng.uniform(0.75, 1.25)
        return np.exp(-falloff * depth + self.shading * smooth_noise(shape, 3, rng))


SOURCE_SCANNER = Scanner()
SITE_SCANNERS = {
    "same_scanner": SOURCE_SCANNER,
    "surface_coil": Scanner(falloff=3.0),
    "low_field": Scanner(matrix=64, blur_mm=3.0, noise=0.13),
    "high_field": Scanner(
        matrix=96,
        blur_mm=1.0,
        noise=0.02,
        shading=0.35,
        signal={Tissue.FAT: 1.6, Tissue.MYOCARDIUM: 0.45, Tissue.MUSCLE: 0.4},
    ),
}

"""Simulating the demo's cohort, and training its model."""

import logging
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from medtta.atomic import write_text
from medtta.config.loading import load_config
from medtta.data.io.mask import write_image
from medtta.data.io.volume import LPS_TO_RAS, Grid
from medtta.demo.anatomy import FIELD_OF_VIEW_MM, STACK_MM, STRUCTURES, random_chest
from medtta.demo.scanners import SITE_SCANNERS, SOURCE_SCANNER, Scanner
from medtta.errors import InputError

logger = logging.getLogger(__name__)

SLICES = 10
MARKER = "SIMULATED.txt"
NOTICE = "The demo's scans are simulated phantoms. Their scores say nothing about real patients."


@dataclass(frozen=True)
class Size:
    train: int
    val: int
    per_site: int
    steps: int


FULL = Size(train=12, val=3, per_site=6, steps=200)
SMALL = Size(train=4, val=1, per_site=2, steps=60)


def prepare_demo(folder: str | Path, *, small: bool = False) -> Path:
    """Fill `folder` with simulated scans, a model trained on them and a config; return the config.

    `small` makes fewer scans and a much weaker model. Whatever an earlier call made is kept.
    """
    folder, size = Path(folder), SMALL if small else FULL
    _claim(folder, size)
    logger.info(NOTICE)
    config_file = folder / "config.yaml"
    if not config_file.exists():
        _simulate(folder / "data", size)
        write_text(config_file, files("medtta.demo").joinpath("config.yaml").read_text("utf-8"))
    config = load_config(config_file)
    if not config.model.path.exists():
        from medtta.runs.training import train_model
        from medtta.training.fitting import Recipe

        train_model(config, Recipe(size.steps, batch_size=8, lr=2e-2))
    return config_file


def _claim(folder: Path, size: Size) -> None:
    """Never mix the demo with a user's files, or with a demo of the other size."""
    marker, text = folder / MARKER, f"{NOTICE}\nEach site has {size.per_site} scans.\n"
    if marker.is_file():
        if marker.read_text() != text:
            raise InputError(f"{folder}: holds a demo of another size. Choose another folder.")
    elif folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"{folder}: holds other files. Give the demo a new or empty folder.")
    write_text(marker, text)


def _simulate(data: Path, size: Size) -> None:
    sites = {"train": (SOURCE_SCANNER, size.train), "val": (SOURCE_SCANNER, size.val)}
    sites |= {name: (scanner, size.per_site) for name, scanner in SITE_SCANNERS.items()}
    for number, (site, (scanner, count)) in enumerate(sites.items()):
        for patient in range(1, count + 1):
            rng = np.random.default_rng([number, patient])
            _write_patient(data / site, f"phantom{number}{patient:02}.nii.gz", scanner, rng)


def _write_patient(site: Path, name: str, scanner: Scanner, rng: np.random.Generator) -> None:
    shape, pixel = (scanner.matrix, scanner.matrix, SLICES), FIELD_OF_VIEW_MM / scanner.matrix
    grid = Grid(shape, LPS_TO_RAS @ np.diag([pixel, pixel, STACK_MM / SLICES, 1]))
    tissues = random_chest(shape, rng)
    write_image(scanner.scan(tissues, rng), grid, site / "images" / name)
    write_image(tissues * np.isin(tissues, STRUCTURES), grid, site / "labels" / name)

"""One scan of a site, and how to read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from medtta.data.io.labels import ignored_by_dataset, read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.reading import read_scan
from medtta.data.io.sources import ImageSource, files_of
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError


@dataclass(frozen=True)
class Case:
    """Paths and settings only, so that a cohort of any size fits in memory."""

    site: str
    name: str
    patient: str
    images: tuple[ImageSource, ...]
    """One for each channel, or one for all."""
    label: ImageSource | None = None
    label_map: dict[str, int] = field(default_factory=dict, hash=False)
    resample_labels: bool = False
    true_spacing: bool = True
    ignore_labels: tuple[int | str, ...] = ()
    problem: str = ""
    """Why its scan cannot be read, where the listing already shows it: it fails alone, in turn."""

    @property
    def image_files(self) -> tuple[Path, ...]:
        return tuple(file for image in self.images for file in files_of(image))

    @property
    def label_files(self) -> tuple[Path, ...]:
        return files_of(self.label) if self.label else ()

    def read_scan(self) -> Volume:
        if self.problem:
            raise InputError(f"{self.images[0]}: {self.problem}")
        volume = read_scan(self.images)
        return replace(volume, grid=self._as_declared(volume.grid))

    def read_label(self, grid: Grid, classes: Mapping[int, str] | None = None) -> Mask:
        """The label, in the model's numbering, on the grid of this case's scan or mask."""
        if self.label is None:
            raise InputError(f"{self.images[0]}: has no label. Add one to the site {self.site}.")
        return read_mask(
            self.label,
            self._as_declared(grid),
            classes=classes,
            label_map=self.label_map,
            ignored=(*self.ignore_labels, *ignored_by_dataset(self.label, self.label_map)),
            resample=self.resample_labels,
        )

    def _as_declared(self, grid: Grid) -> Grid:
        return grid if self.true_spacing else replace(grid, measured=False)

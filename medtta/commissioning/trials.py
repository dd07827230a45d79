"""Each contender's masks of a site's scans, cached on disk under a digest of what decided them."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from tqdm import tqdm

from medtta.adapter.calibration import Calibration
from medtta.atomic import write_text, written_whole
from medtta.commissioning.budget import Budget
from medtta.commissioning.site import SiteScans
from medtta.data.cohorts.case import Case
from medtta.data.io.mask import Mask
from medtta.runs.plan.fingerprints import digest
from medtta.runs.plan.resolving import Method
from medtta.runs.plan.setup import Setup
from medtta.runs.store.record import Columns
from medtta.service.stream import Stream

_ROWS = TypeAdapter(list[Columns])


@dataclass(frozen=True)
class Contender:
    """A network and a method, which the site could end up with."""

    method: Method
    setup: Setup
    calibration: Calibration
    key: str
    """A digest of all three."""


@dataclass(frozen=True)
class TrialMasks:
    folder: Path
    columns: dict[Case, Columns]
    site: SiteScans

    def mask(self, case: Case) -> Mask:
        surveyed = self.site.surveyed[case.name]
        with np.load(self.folder / f"{surveyed.scan_digest}.npz") as file:
            bits = tuple(file["bits"].tolist())
            return Mask(file["stored"], surveyed.grid, self.site.classes.names, bits)


class Trials:
    def __init__(self, site: SiteScans, cache: Path, seed: int) -> None:
        self._site, self._cache, self._seed = site, cache, seed
        self._used: set[Path] = set()

    def place(self, key: str) -> Path:
        self._used.add(self._cache / key)
        return self._cache / key

    def run(
        self, contender: Contender, cases: Sequence[Case], budget: Budget | None = None
    ) -> TrialMasks:
        """The cases are one stream. Once `budget` is spent, the rest of them are left out."""
        site, method, setup = self._site, contender.method, contender.setup
        scans = [site.surveyed[case.name].scan_digest for case in cases]
        folder = self.place(digest(contender.key, method.reset, scans))
        table = folder / "columns.json"
        rows = _ROWS.validate_json(table.read_bytes()) if table.exists() else []
        if len(rows) < len(cases):
            adapter = setup.adapter(method, self._seed, contender.calibration)
            largest = setup.spec.largest_component
            stream, rows = Stream(adapter, method.reset, site.classes.names, (), largest), []
            progress = tqdm(cases, method.label, unit="scan", disable=None, leave=False)
            for case, scan in zip(progress, scans, strict=True):
                if rows and budget and budget.left <= 0:
                    break
                result = stream.segment(site.read(case))
                with written_whole(folder / f"{scan}.npz") as scratch:
                    np.savez_compressed(scratch, stored=result.mask.stored, bits=result.mask.bits)
                rows.append(result.columns)
            write_text(table, _ROWS.dump_json(rows).decode())
        return TrialMasks(folder, dict(zip(cases, rows, strict=False)), site)

    def discard_unused(self) -> None:
        for folder in set(self._cache.iterdir()) - self._used:
            shutil.rmtree(folder)

"""Each candidate's masks of a site's scans, cached on disk under a digest of what decided them."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from medtta.errors import InputError
from medtta.quality.anatomy import Anatomy
from medtta.runs.plan.fingerprints import ChangedError, digest
from medtta.runs.plan.resolving import Method
from medtta.runs.plan.setup import Setup
from medtta.runs.store.record import Columns
from medtta.service.stream import Stream

_ROWS = TypeAdapter(list[Columns | str])  # a text says why the scan failed


@dataclass(frozen=True)
class CandidateModel:
    """A network and a method, which the site could end up with."""

    method: Method
    setup: Setup
    calibration: Calibration
    key: str
    """A digest of all three."""

    @property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.calibration.tensors.get("anatomy", {}))


@dataclass(frozen=True)
class TrialMasks:
    folder: Path
    columns: dict[Case, Columns]
    site: SiteScans
    failures: dict[Case, str]
    """Why these scans have no mask. They count as having an empty one."""

    def of(self, cases: Mapping[Case, Case]) -> "TrialMasks":
        """Only these cases' masks, each under the case that takes its place."""
        return replace(self, columns={new: self.columns[old] for old, new in cases.items()})

    def mask(self, case: Case) -> Mask:
        surveyed = self.site.surveyed[case.name]
        if case in self.failures:
            return Mask(np.zeros(surveyed.grid.shape, np.uint8), surveyed.grid)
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
        self, candidate: CandidateModel, cases: Sequence[Case], budget: Budget | None = None
    ) -> TrialMasks:
        """The cases are one stream. Once `budget` is spent, the rest of them are left out."""
        site, method, setup = self._site, candidate.method, candidate.setup
        scans = [site.surveyed[case.name].scan_digest for case in cases]
        folder = self.place(digest(candidate.key, method.reset, scans))
        table = folder / "columns.json"
        rows = _ROWS.validate_json(table.read_bytes()) if table.exists() else []
        if len(rows) < len(cases) or any(isinstance(row, str) for row in rows):
            adapter = setup.adapter(method, self._seed, candidate.calibration)
            largest = setup.spec.largest_component
            stream, rows = Stream(adapter, method.reset, site.classes.names, (), largest), []
            progress = tqdm(cases, method.label, unit="scan", disable=None, leave=False)
            for case, scan in zip(progress, scans, strict=True):
                if rows and budget and budget.left <= 0:
                    break
                rows.append(self._segment(stream, case, folder / f"{scan}.npz"))
            write_text(table, _ROWS.dump_json(rows).decode())
        made, nothing = dict(zip(cases, rows, strict=False)), dict.fromkeys(site.classes.names, 0.0)
        empty = Columns(estimates=nothing, volumes=nothing)
        columns = {case: empty if isinstance(row, str) else row for case, row in made.items()}
        failures = {case: row for case, row in made.items() if isinstance(row, str)}
        return TrialMasks(folder, columns, site, failures)

    def _segment(self, stream: Stream, case: Case, file: Path) -> Columns | str:
        try:
            result = stream.segment(self._site.read(case))
        except ChangedError:
            raise
        except InputError as error:
            return str(error)
        with written_whole(file) as scratch:
            np.savez_compressed(scratch, stored=result.mask.stored, bits=result.mask.bits)
        return result.columns

    def discard_unused(self) -> None:
        for folder in set(self._cache.iterdir()) - self._used:
            shutil.rmtree(folder)

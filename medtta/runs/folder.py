"""A run's folder: who may write there, where each file lies, and which results are out of date."""

import gzip
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, get_args
from uuid import uuid4

from pydantic import BaseModel
from torch import Tensor

from medtta.adapter.state_file import holds_slices
from medtta.atomic import PARTIAL_PREFIX, write_text
from medtta.config.study import Extra
from medtta.data.cohorts.case import Case
from medtta.data.io.files import files_of, stem_of
from medtta.data.io.reading import read_image
from medtta.engine import migration
from medtta.engine.failures import reading
from medtta.engine.fingerprints import WORDING, digest_files
from medtta.engine.store import CASES, PROVENANCE, RUN_RECORDS, Record, Slot, locked
from medtta.engine.tracking import TrackedPipeline
from medtta.errors import InputError
from medtta.names import file_safe, some_of
from medtta.runs.schedule import Replicate, Visit, streams_of

logger = logging.getLogger(__name__)

TABLES = (CASES, "scores.csv", "summary.csv", "report.html")
ASIDE = "outdated"
_IMAGE_FOLDERS = ("masks", *get_args(Extra))
_ROUNDING = 1e-4  # of the values' size
_HISTORY = "what the method learnt beforehand (the earlier cases, their order or `reset`)"
_PREPROCESSING = "what your code in `preprocess` does, perhaps through a file that it reads"
_USE_SEGMENT = "For scans that come and go, `medtta segment --state DIR` keeps what was learnt."


@dataclass(frozen=True)
class RunFolder:
    root: Path
    token: str = field(default_factory=lambda: uuid4().hex)
    """Tells this run's workers from those that outlived a killed run."""

    @property
    def state(self) -> Path:
        """Everything that resuming needs and users do not."""
        return self.root / "state"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Become the folder's only writer. The lock ends with the process, however that ends."""
        self._refuse_foreign_files()
        with locked(self.root, "state/lock", wait=False):
            try:
                write_text(self.state / "owner", self.token)
                self._remove_partial_files()
                yield
            finally:
                # Any worker that is still busy stops at its next write.
                (self.state / "owner").unlink(missing_ok=True)

    def saved_states(self, visit: Visit) -> Path:
        """The folder for what this visit's stream has learnt."""
        scope = f"sites/{visit.slot.site}" if visit.reset == "site" else "all"
        return self.state / "adapters" / visit.slot.replicate / scope

    def path(self, slot: Slot, kind: str, suffix: str) -> Path:
        base = self.state / "rounds" / str(slot.earlier_round) if slot.earlier_round else self.root
        return base / kind / slot.replicate / slot.site / f"{slot.case}{suffix}"

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def records(self) -> dict[Slot, Record]:
        found = map(self._read_record, sorted(self.root.glob(f"{RUN_RECORDS}/*/*/*/*.json")))
        return {record.slot: record for record in found if record}

    def record(self, slot: Slot) -> Record | None:
        path = self._record_path(slot)
        return self._read_record(path) if path.exists() else None

    def write(self, record: Record) -> None:
        self.check_ownership()
        record.write(self._record_path(record.slot))

    def files(self, record: Record) -> list[Path]:
        return [self.root / name for name in record.files]

    def masks(self, record: Record) -> list[Path]:
        """The mask's file, or those of its overlapping classes, in the order of their values."""
        return [
            file for file in self.files(record) if file.parent == (self.root / record.mask).parent
        ]

    def sealed(self, record: Record) -> Record:
        """The record, with the checksums that its files have now."""
        files = {name: self.root / name for name in record.files}
        sums = {name: digest_files(files_of(file)) for name, file in files.items() if file.exists()}
        return record.replacing(checksums=sums)

    def set_aside(self, record: Record) -> None:
        """Make way for a result's replacement, which may yet fail, without losing its files."""
        self.remove([])
        for name in () if record.slot.earlier_round else record.files:
            if (self.root / name).exists():
                aside = self.aside(record.slot) / Path(name).parts[0] / Path(name).name
                aside.parent.mkdir(parents=True, exist_ok=True)
                (self.root / name).replace(aside)
        self.remove([*self.files(record), self._record_path(record.slot)])

    def aside(self, slot: Slot) -> Path:
        return self.root.joinpath(ASIDE, *slot[:3])

    def tidy(self, records: Iterable[Record]) -> None:
        """Remove what these results have replaced, and any saved state that shows a patient."""
        self.check_ownership()
        for record in records:
            whole = not (record.error or record.extras_error or record.slot.earlier_round)
            if whole and (aside := self.aside(record.slot)).exists():
                shutil.rmtree(aside)
                with suppress(OSError):  # up to the first folder that holds something else
                    os.removedirs(aside.parent)
        for file in filter(holds_slices, self.state.glob("adapters/**/*.safetensors")):
            file.unlink()

    def remove(self, files: Iterable[Path]) -> None:
        """Remove parts of results, and the tables that count them."""
        self.check_ownership()
        for path in (*(self.root / name for name in TABLES), *files):
            path.unlink(missing_ok=True)

    def check_ownership(self) -> None:
        owner = self.state / "owner"
        if not owner.exists() or owner.read_text() != self.token:
            raise InputError(
                f"{self.root}: this run no longer holds the folder, or a worker cannot see it. "
                "Every worker must reach it under the same path."
            )

    def _record_path(self, slot: Slot) -> Path:
        round_name = str(slot.earlier_round or "last")
        return self.root.joinpath(RUN_RECORDS, round_name, *slot[:2], f"{slot.case}.json")

    def _read_record(self, path: Path) -> Record | None:
        record = Record.read(path)
        with suppress(FileNotFoundError):
            if record and path.samefile(self._record_path(record.slot)):
                return record
        logger.warning("%s: is damaged, so its case is computed again.", path)
        self.remove([path])
        return None

    def _refuse_foreign_files(self) -> None:
        ours = (PROVENANCE, ASIDE, *TABLES, *_IMAGE_FOLDERS)
        taken = [name for name in ours if (self.root / name).exists()]
        if taken and not self.state.is_dir():
            raise InputError(
                f"{self.root}: already holds {', '.join(taken)}, but not the state/ folder of a "
                "run that made them. Choose another --out, or move those files away."
            )

    def _remove_partial_files(self) -> None:
        pattern = f"{PARTIAL_PREFIX}{'?' * 8}"
        below = (self.root / name for name in ("state", *_IMAGE_FOLDERS))
        for scratch in [*self.root.glob(pattern), *(p for f in below for p in f.rglob(pattern))]:
            shutil.rmtree(scratch, ignore_errors=True)


class Changes:
    """Finds outdated results and refuses them at once, or with `overwrite` sets them aside."""

    def __init__(self, folder: RunFolder, pipeline: TrackedPipeline, overwrite: bool) -> None:
        self._folder, self._pipeline, self._overwrite = folder, pipeline, overwrite
        self._records = folder.records()
        self._made = {slot: record for slot, record in self._records.items() if not record.error}
        self._outdated: dict[Slot, str] = {}
        """What has changed since each was made."""
        self._damaged: list[Path] = []
        self._prepared: _PreparedScan | None = None
        self._prepared_file = folder.state / "prepared.json"

    def find_in_inputs(self, replicates: Sequence[Replicate], scans: Mapping[Case, str]) -> None:
        """Methods and sites that the config no longer lists count too: they share masks/."""
        pipeline = self._pipeline
        self._find_in_precision()
        methods = {name: pipeline.fingerprint(method, seed) for method, seed, name in replicates}
        cases = {(case.site, case.name): case for case in scans}
        replaced: dict[Case, None] = {}
        for slot, record in self._made.items():
            case = cases.get((slot.site, slot.case))
            now = methods.get(slot.replicate, pipeline.fingerprint())
            changed = record.fingerprint.changes(now.replacing(scan=scans[case] if case else None))
            if changed:
                self._outdated.setdefault(slot, WORDING[changed[0]])
            if case and "scan" in changed and self._has_files(slot):
                replaced[case] = None
        _refuse_lost_scans(replaced, pipeline)
        if pipeline.has_own_preprocessing:
            self._find_in_preprocessing({scan: case for case, scan in scans.items()})
        self._refuse()

    def _find_in_precision(self) -> None:
        """By what was used, since one precision has several spellings in a config."""
        used = self._pipeline.precision_word = self._pipeline.spec.number_format
        for slot, record in self._made.items():
            word = record.fingerprint.precision or used
            # Up to 0.2.0, `auto` chose by the hardware, and nothing recorded its choice.
            if (record.precision or word) in ("auto", used):
                self._pipeline.precision_word = word
            else:
                self._outdated[slot] = WORDING["precision"]

    def _find_in_preprocessing(self, cases: Mapping[str, Case]) -> None:
        """Prepares the stored scan again if it is still there, and else the first usable one."""
        then = now = None
        with suppress(OSError, ValueError):
            then = _PreparedScan.model_validate_json(self._prepared_file.read_bytes())
        for scan in sorted(cases, key=lambda scan: not then or scan != then.scan):
            with suppress(InputError):
                now = self._prepared = _PreparedScan.of(
                    scan, self._pipeline.probe(cases[scan]).slices
                )
                break
        if then and now and then.scan == now.scan and not then.matches(now):
            self._outdated = dict.fromkeys(self._made, _PREPROCESSING) | self._outdated
            self._refuse()
            # Their names follow the code, which may be as it was.
            for cache in ("adapters", "calibration"):
                shutil.rmtree(self._folder.state / cache, ignore_errors=True)

    def find_in_results(self, visits: Sequence[Visit], structures: Collection[str]) -> None:
        """`structures` names the classes that have a file each, if any do."""
        listed = {visit.slot for visit in visits}
        self._find_other_histories(visits)
        self._find_shared_files(visits, structures)
        for slot, record in self._made.items():
            for file in self._altered(record) if slot in listed else ():
                if file in self._folder.masks(record) and _opens(file):
                    self._outdated.setdefault(slot, "the mask's own file, edited or replaced")
                else:
                    self._damaged.append(file)
        self._refuse()

    def apply(self, visits: Iterable[Visit], classes: Mapping[int, str]) -> None:
        for slot in self._outdated:
            self._folder.set_aside(self._made.pop(slot))
        if self._outdated:
            logger.info("Set aside %d result(s) that were out of date.", len(self._outdated))
        if self._prepared:
            write_text(self._prepared_file, self._prepared.model_dump_json())
        if self._damaged:
            names = some_of([self._folder.relative(file) for file in self._damaged])
            logger.warning("Damaged or altered, and so made again: %s.", names)
            self._folder.remove(self._damaged)
        # What 0.1.0 did not record is taken as it is now, so that later changes are noticed.
        for slot, now in {visit.slot: visit.fingerprint for visit in visits}.items():
            if (record := self._made.get(slot)) and record.checksums is None:
                known = record.replacing(fingerprint=now, classes=dict(classes))
                self._folder.write(self._folder.sealed(known))

    def _find_other_histories(self, visits: Sequence[Visit]) -> None:
        """Assumes that a case which failed will fail again, and that a new one will not."""
        unlisted = self._made.keys() - {visit.slot for visit in visits}
        failed = self._records.keys() - self._made.keys()
        for stream in streams_of(visits):
            places, history = {visit.slot[:2] for visit in stream}, ""
            gone = sorted({s.case for s in unlisted if s[:2] in places})
            cause = f"{_HISTORY}, as {some_of(gone)} is missing" if gone else _HISTORY
            new = any(visit.slot not in self._made for visit in stream)
            if gone and new and stream[0].reset != "case":
                logger.warning(
                    "%s: what it learnt from %s is not carried on, as a run learns only from the "
                    "scans that its sites hold now. %s",
                    *(stream[0].slot.replicate, some_of(gone, 3), _USE_SEGMENT),
                )
            segmented = [visit for visit in stream if visit.slot not in failed]
            learnt = [visit.fingerprint for visit in segmented if visit.reset != "case"]
            renamed = migration.renamed_histories(learnt, self._folder.saved_states(stream[0]))
            for visit in segmented:
                record = self._made.get(visit.slot)
                if record and renamed.get(record.history, record.history) != history:
                    self._outdated.setdefault(visit.slot, cause)
                history = visit.added_to(history)

    def _find_shared_files(self, visits: Sequence[Visit], structures: Collection[str]) -> None:
        """A case that is no longer listed can hold a file name that another one needs."""
        owners = {
            (*slot[:2], f"{slot.case}_{file_safe(name)}".casefold()): slot.case
            for slot in (visit.slot for visit in visits)
            for name in structures
        }
        for slot, record in self._made.items() if structures else ():
            for file in self._folder.masks(record):
                owner = owners.get((*slot[:2], stem_of(file).casefold()), slot.case)
                if owner != slot.case:
                    self._outdated.setdefault(slot, f"the case {owner} needs the same file name")
                    # 0.1.0 let one of the two overwrite the other.
                    rival = self._made.get(slot._replace(case=owner))
                    if rival and file in self._folder.masks(rival):
                        self._outdated.setdefault(rival.slot, self._outdated[slot])

    def _altered(self, record: Record) -> Iterator[Path]:
        now = self._folder.sealed(record).checksums or {}
        for name, checksum in now.items():
            file = self._folder.root / name
            if record.checksums is None:
                if not (_opens if file in self._folder.masks(record) else _is_whole)(file):
                    yield file
            elif record.checksums.get(name, checksum) != checksum:
                yield file

    def _has_files(self, slot: Slot) -> bool:
        return any(file.exists() for file in self._folder.files(self._made[slot]))

    def _refuse(self) -> None:
        """Stop if an outdated result still has a file that carrying on would replace."""
        examples: dict[str, list[str]] = {}
        for slot in filter(self._has_files, self._outdated):
            examples.setdefault(self._outdated[slot], []).append("/".join(slot[:3]))
        if examples and not self._overwrite:
            causes = (
                f"  {cause}: {len(names)} result(s), such as {names[0]}"
                for cause, names in examples.items()
            )
            raise InputError(
                f"{self._folder.root}: holds results that are out of date. What has changed:\n"
                + "\n".join(causes)
                + "\nChoose another --out to keep them, or add --overwrite to replace them."
                + (f" {_USE_SEGMENT}" if any(_HISTORY in cause for cause in examples) else "")
            )


def _refuse_lost_scans(cases: Iterable[Case], pipeline: TrackedPipeline) -> None:
    """Masks that could not be made again are kept, even under `overwrite`."""
    problems = []
    for case in cases:
        try:
            pipeline.probe(case)
        except InputError as error:
            absent = [file for file in case.image_files if not file.exists()]
            why = f"{absent[0]} is missing." if absent else error
            problems.append(f"  {case.site}/{case.name}: {why}")
    if problems:
        raise InputError(
            f"{len(problems)} scan(s) that have masks can no longer be used:\n"
            + "\n".join(problems[:10])
            + "\nTheir masks are kept. Restore the scans, or take them out of their site."
        )


def _opens(mask: Path) -> bool:
    try:
        with reading(mask):
            read_image(mask, indices=True)
    except InputError:
        return False
    return True


def _is_whole(extra: Path) -> bool:
    """As far as can be told without a checksum. A map may be too large to read at once."""
    try:
        with reading(extra), (gzip.open if extra.suffix == ".gz" else open)(extra, "rb") as file:
            return file.seek(0, os.SEEK_END) > 0
    except InputError:
        return False


class _PreparedScan(BaseModel):
    """A few means of one scan, and no picture, as the user's own preprocessing left it.

    They show what no digest of code can: that code may read a file, a variable or a random number.
    """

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

"""Results in a folder that the present study would not have produced."""

import gzip
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from medtta.config.study import Precision, SetupSpec
from medtta.data.cohorts.case import Case
from medtta.data.io.files import stem_of
from medtta.data.io.reading import read_image
from medtta.engine.failures import reading
from medtta.errors import InputError
from medtta.names import file_safe, some_of
from medtta.preprocessing.prepared import Prepared
from medtta.runs.plan.fingerprints import Fingerprints, digest
from medtta.runs.plan.schedule import Cohort, Lane, Slot, Visit, streams_of
from medtta.runs.store.folder import RunFolder
from medtta.runs.store.record import Record
from medtta.runs.store.witness import Witness, witnesses

logger = logging.getLogger(__name__)

_HISTORY = "what the method learnt beforehand (the earlier cases, their order or `reset`)"
_PREPROCESSING = "what your code in `preprocess` does, perhaps through a file that it reads"
_USE_SEGMENT = "For scans that come and go, `medtta segment --state DIR` keeps what was learnt."

Probe = Callable[[Case], tuple[Prepared, object]]


class Changes:
    """Finds outdated results and refuses them at once, or with `overwrite` sets them aside."""

    def __init__(self, folder: RunFolder, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._records = folder.records()
        self._made = {slot: record for slot, record in self._records.items() if not record.error}
        self._outdated: dict[Slot, str] = {}
        """What has changed since each was made."""
        self._damaged: list[Path] = []
        self._witness: Witness | None = None

    def find_in_precision(self, spec: SetupSpec, fingerprints: Fingerprints) -> None:
        """By what was used, since one precision has several spellings in a config."""
        words = {digest(word): word for word in get_args(Precision)}
        fingerprints.spell_precision(spec.number_format)
        for slot, record in self._made.items():
            word = words.get(record.inputs.get("`precision`", ""), spec.precision)
            # Up to 0.2.0, `auto` chose by the hardware, and nothing recorded its choice.
            if (record.precision or word) in ("auto", spec.number_format):
                fingerprints.spell_precision(word)
            else:
                self._outdated[slot] = "`precision`"

    def find_in_inputs(
        self,
        lanes: Sequence[Lane],
        cohort: Cohort,
        fingerprints: Fingerprints,
        probe: Probe,
    ) -> None:
        """Methods and sites that the config no longer lists count too: they share masks/."""
        methods = {lane.name: fingerprints.of_method(lane.method, lane.seed) for lane in lanes}
        code = {lane.name: fingerprints.code_of(lane.method) for lane in lanes}
        cases = {(case.site, case.name): case for site in cohort.values() for case in site}
        replaced: dict[Case, None] = {}
        for slot, record in self._made.items():
            case = cases.get((slot.site, slot.case))
            scan = fingerprints.of_case(case) if case else {}
            now = fingerprints.shared | methods.get(slot.lane, {}) | scan
            changed = [name for name in now if record.inputs.get(name) != now[name]]
            now = code.get(slot.lane, fingerprints.code_of())
            changed += [name for name in now if record.code.get(name, now[name]) != now[name]]
            if changed:
                self._outdated.setdefault(slot, changed[0])
            if case and scan.keys() & changed and self._has_files(slot):
                replaced[case] = None
        _refuse_lost_scans(replaced, probe)
        if fingerprints.has_own_preprocessing:
            self._find_in_preprocessing(cases.values(), fingerprints, probe)
        self._refuse()

    def _find_in_preprocessing(
        self, cases: Iterable[Case], fingerprints: Fingerprints, probe: Probe
    ) -> None:
        then, now = witnesses(self._folder, cases, fingerprints, lambda case: probe(case)[0].slices)
        if then and now and not then.matches(now):
            self._outdated = dict.fromkeys(self._made, _PREPROCESSING) | self._outdated
            self._refuse()
            # Their names follow the code, which may be as it was.
            for cache in ("adapters", "calibration"):
                shutil.rmtree(self._folder.state / cache, ignore_errors=True)
        self._witness = now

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
        if self._witness:
            self._witness.write(self._folder)
        if self._damaged:
            names = some_of([self._folder.relative(file) for file in self._damaged])
            logger.warning("Damaged or altered, and so made again: %s.", names)
            self._folder.remove(self._damaged)
        # What 0.1.0 did not record is taken as it is now, so that later changes are noticed.
        for slot, code in {visit.slot: visit.code for visit in visits}.items():
            if (record := self._made.get(slot)) and record.checksums is None:
                known = {"code": code, "classes": dict(classes)}
                self._folder.write(self._folder.sealed(record.model_copy(update=known)))

    def _find_other_histories(self, visits: Sequence[Visit]) -> None:
        """Assumes that a case which failed will fail again, and that a new one will not."""
        unlisted = self._made.keys() - {visit.slot for visit in visits}
        for stream in streams_of(visits):
            places, history = {visit.slot[:2] for visit in stream}, ""
            gone = sorted({s.case for s in unlisted if s[:2] in places})
            cause = f"{_HISTORY}, as {some_of(gone)} is missing" if gone else _HISTORY
            new = any(visit.slot not in self._made for visit in stream)
            if gone and new and stream[0].reset != "case":
                logger.warning(
                    "%s: what it learnt from %s is not carried on, as a run learns only from the "
                    "scans that its sites hold now. %s",
                    *(stream[0].lane.name, some_of(gone, 3), _USE_SEGMENT),
                )
            for visit in stream:
                record = self._records.get(visit.slot)
                if record and record.error:
                    continue
                if record and record.history != history:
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


def _refuse_lost_scans(cases: Iterable[Case], probe: Probe) -> None:
    """Masks that could not be made again are kept, even under `overwrite`."""
    problems = []
    for case in cases:
        try:
            probe(case)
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

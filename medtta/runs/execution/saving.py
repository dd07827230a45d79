"""One case's result on disk."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from medtta.config.study import Extra
from medtta.data.cohorts.case import Case
from medtta.data.io.dicom.rtstruct import write_rtstruct
from medtta.data.io.dicom.seg import write_seg
from medtta.data.io.mask import map_suffix, structure_path, write_image
from medtta.data.io.reading import dicom_series
from medtta.errors import InputError
from medtta.runs.execution.segmenting import Segmented
from medtta.runs.execution.workbench import Job
from medtta.runs.store.record import LOW_ESTIMATE, Columns, Record


def has_mask(job: Job, record: Record) -> bool:
    """Whether the mask is there, with today's label values and each class's file named rightly."""
    if record.columns.volumes.keys() != job.classes.names.keys():
        return False
    wanted = [job.folder.root / record.mask]
    if job.classes.overlapping:
        wanted = [structure_path(wanted[0], name) for name in job.classes.names.values()]
    written = set(map(job.folder.relative, wanted)) <= set(record.checksums or ())
    return written and wanted == job.folder.masks(record) and all(map(Path.exists, wanted))


def is_finished(job: Job, record: Record | None) -> bool:
    """Whether everything that the config asks for is there."""
    if record is None or record.error or record.extras_error:
        return False
    has_names = any(name.startswith(("dicom_seg/", "rtstruct/")) for name in record.files)
    return (
        has_mask(job, record)
        and extras_for(job, record) == set(record.extras)
        and all(map(Path.exists, job.folder.files(record)))
        and (record.classes == job.classes.names or not has_names)
    )


def extras_for(job: Job, previous: Record | None) -> set[Extra]:
    """What is asked for now, and what an earlier run saved."""
    return {*job.save, *(previous.extras if previous else ())}


def save_result(
    job: Job, case: Case, record: Record, result: Segmented, extras: Collection[Extra]
) -> None:
    """Complete the record, and write it with its files."""
    folder, slot = job.folder, record.slot
    files = ResultFiles(
        case,
        result,
        () if slot.earlier_round else extras,
        slot.lane,
        lambda kind, suffix: folder.path(kind, slot, suffix),
    )
    made = {
        "mask": folder.relative(files.mask),
        "files": tuple(map(folder.relative, files.paths)),
        "checksums": {},
        "classes": job.classes.names,
        "extras": tuple(sorted(extras)),
        "columns": result.columns,
    }
    record = record.model_copy(update=made)
    folder.write(record)
    folder.write(folder.sealed(record.model_copy(update={"extras_error": files.write()})))


class ResultFiles:
    """A mask's files and those that `save` adds, whatever command asks for them.

    `place` gives the path for a kind of file, which is "masks" or an extra, and a suffix.
    """

    def __init__(
        self,
        case: Case,
        result: Segmented,
        extras: Collection[Extra],
        method: str,
        place: Callable[[str, str], Path],
    ) -> None:
        self._mask = mask = result.mask
        self.mask = place("masks", result.mask_suffix)
        self._extras: dict[Path, Callable[[Path], None]] = {
            place(kind, map_suffix(result.mask_suffix)): partial(write_image, array, mask.grid)
            for kind, array in result.maps.items()
            if kind in extras
        }
        writers = {"dicom_seg": write_seg} | (
            {"rtstruct": write_rtstruct} if mask.grid.oriented else {}
        )
        kinds = [kind for kind in writers if kind in extras]
        if kinds and (series := dicom_series(case.images[0])):
            text = _description(method, result.columns)
            for kind in kinds:
                self._extras[place(kind, ".dcm")] = partial(
                    writers[kind], mask, series, classes=mask.names, description=text
                )
        self.paths = [*mask.files(self.mask), *self._extras]

    def write(self) -> str:
        """Returns why an extra file could not be made, or ""."""
        self._mask.save(self.mask)
        problem = ""
        for path, write in self._extras.items():
            try:
                write(path)
            except InputError as error:
                # A full disk concerns every case; a series that no SEG can refer to, only this one.
                if isinstance(error.__cause__, OSError):
                    raise
                problem = str(error)
        return problem


def _description(method: str, columns: Columns) -> str:
    """The warning comes first, since an archive's list of series cuts long descriptions short."""
    if columns.unsuitable:
        return f"DO NOT USE: unsuitable scan. medtta {method}"
    if (lowest := min(columns.estimates.values(), default=1)) < LOW_ESTIMATE:
        return f"CHECK: low estimated Dice {lowest:.2f}. medtta {method}"
    return f"medtta {method}"

"""One case's result on disk."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from medtta.config.study import Extra
from medtta.data.cohorts.case import Case
from medtta.data.io.dicom.seg_writing import write_seg
from medtta.data.io.mask import structure_path
from medtta.data.io.reading import dicom_series
from medtta.data.io.writing import map_suffix, write_image
from medtta.errors import InputError
from medtta.runs.execution.segmenting import Segmented
from medtta.runs.execution.workbench import Job
from medtta.runs.store.record import Record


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
    has_names = any(name.startswith("dicom_seg/") for name in record.files)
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
    folder, slot, mask = job.folder, record.slot, result.mask
    path = folder.path("masks", slot, result.mask_suffix)
    writers: dict[Path, Callable[[Path], None]] = {}
    if not slot.earlier_round:
        for kind, array in result.maps.items():
            file = folder.path(kind, slot, map_suffix(result.mask_suffix))
            writers[file] = partial(write_image, array, mask.grid)
        if "dicom_seg" in extras and (series := dicom_series(case.images[0])):
            writers[folder.path("dicom_seg", slot, ".dcm")] = partial(
                write_seg,
                mask,
                series,
                classes=job.classes.names,
                description=f"medtta {slot.lane}",
            )
    made = {
        "mask": folder.relative(path),
        "files": tuple(map(folder.relative, [*mask.files(path), *writers])),
        "checksums": {},
        "classes": job.classes.names,
        "extras": tuple(sorted(extras)),
        "columns": result.columns,
    }
    record = record.model_copy(update=made)
    folder.write(record)
    mask.save(path)
    for extra_path, write in writers.items():
        try:
            write(extra_path)
        except InputError as error:
            # A full disk concerns every case; a series that no SEG can refer to, only this one.
            if isinstance(error.__cause__, OSError):
                raise
            record = record.model_copy(update={"extras_error": str(error)})
    folder.write(folder.sealed(record))

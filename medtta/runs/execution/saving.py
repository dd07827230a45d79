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


def is_finished(job: Job, record: Record | None) -> bool:
    """Whether everything that the config asks for is there."""
    if record is None or record.error:
        return False
    files, mask = job.folder.files(record), job.folder.root / record.mask
    structures = {structure_path(mask, name) for name in job.classes.names.values()}
    return (
        extras_for(job, record) == set(record.extras)
        and (structures if job.classes.overlapping else {mask}) <= set(files)
        and all(file.exists() for file in files)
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
            folder.write(record.model_copy(update={"extras_error": str(error)}))

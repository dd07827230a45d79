"""One case's result on disk."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medtta.config.study import Extra
from medtta.data.io.dicom.seg_writing import write_seg
from medtta.data.io.mask import Mask, structure_path
from medtta.data.io.reading import dicom_series
from medtta.data.io.writing import map_suffix, write_image
from medtta.errors import InputError
from medtta.runs.execution.segmenting import Segmented, largest_components
from medtta.runs.execution.workbench import Job
from medtta.runs.plan.schedule import Visit
from medtta.runs.store.folder import Record


def is_finished(job: Job, record: Record | None) -> bool:
    """Whether everything that the config asks for is there."""
    if record is None or record.error:
        return False
    files = job.folder.files(record)
    return (
        extras_for(job, record) == set(record.extras)
        and set(_mask_files(job, job.folder.root / record.mask)) <= set(files)
        and all(file.exists() for file in files)
    )


def extras_for(job: Job, previous: Record | None) -> set[Extra]:
    """What is asked for now, and what an earlier run saved."""
    return {*job.config.save, *(previous.extras if previous else ())}


def _mask_files(job: Job, path: Path) -> list[Path]:
    if job.classes.overlapping:
        return [structure_path(path, name) for name in job.classes.names.values()]
    return [path]


def save_result(
    job: Job, visit: Visit, history: str, result: Segmented, extras: Collection[Extra]
) -> None:
    folder = job.folder
    mask = largest_components(result.mask) if job.config.largest_component else result.mask
    path = folder.path("masks", visit.slot, result.mask_suffix)
    writers = {} if visit.slot.earlier_round else _extra_writers(job, visit, mask, result, extras)
    record = Record(
        slot=visit.slot,
        inputs=visit.inputs,
        history=history,
        mask=folder.relative(path),
        files=tuple(map(folder.relative, [*mask.files(path), *writers])),
        extras=tuple(sorted(extras)),
        columns=result.columns | _volumes(mask, job.classes.names),
    )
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


def _extra_writers(
    job: Job, visit: Visit, mask: Mask, result: Segmented, extras: Collection[Extra]
) -> dict[Path, Callable[[Path], None]]:
    suffix = map_suffix(result.mask_suffix)
    writers: dict[Path, Callable[[Path], None]] = {
        job.folder.path(kind, visit.slot, suffix): partial(write_image, array, mask.grid)
        for kind, array in result.maps.items()
    }
    if "dicom_seg" in extras and (series := dicom_series(visit.case.images[0])):
        writers[job.folder.path("dicom_seg", visit.slot, ".dcm")] = partial(
            write_seg,
            mask,
            series,
            classes=job.classes.names,
            description=f"medtta {visit.slot.lane}",
        )
    return writers


def save_failure(job: Job, visit: Visit, history: str, error: str) -> None:
    job.folder.write(Record(slot=visit.slot, inputs=visit.inputs, history=history, error=error))


def _volumes(mask: Mask, values: Collection[int]) -> dict[str, Any]:
    """Keyed by label value, so that classes can be renamed without computing anything again."""
    spacing = mask.grid.spacing
    unit, per_voxel = ("ml", float(np.prod(spacing)) / 1000) if spacing else ("voxels", 1)
    volumes = {
        str(value): int(np.count_nonzero(mask.select(value))) * per_voxel for value in values
    }
    return {"volume_unit": unit, "volumes": volumes}

"""Results in a folder that the present study would not have produced."""

import logging
from collections.abc import Iterable, Iterator, Mapping

from medtta.errors import InputError
from medtta.runs.plan.fingerprints import Fingerprints
from medtta.runs.plan.schedule import Cohort, Lane, Slot, Visit, streams_of
from medtta.runs.store.folder import RunFolder
from medtta.runs.store.record import Record

logger = logging.getLogger(__name__)

_HISTORY = "what the method learnt beforehand (the earlier cases, their order or `reset`)"
Outdated = tuple[Record, str]
"""A result, and what has changed since it was made."""


def changed_inputs(
    records: Iterable[Record], lanes: Iterable[Lane], cohort: Cohort, fingerprints: Fingerprints
) -> Iterator[Outdated]:
    """Results of methods and sites that the config no longer lists count too: they share masks/."""
    methods = {lane.name: fingerprints.of_method(lane.method, lane.seed) for lane in lanes}
    scans = {
        (site, case.name): fingerprints.of_case(case) for site in cohort for case in cohort[site]
    }
    for record in records:
        lane, site, case, _ = record.slot
        expected = fingerprints.shared | methods.get(lane, {}) | scans.get((site, case), {})
        changed = [name for name in expected if record.inputs.get(name) != expected[name]]
        if changed and not record.error:
            yield record, changed[0]


def changed_histories(
    records: Mapping[Slot, Record], visits: Iterable[Visit]
) -> Iterator[Outdated]:
    """Assumes that a case which failed will fail again, and that a new one will not."""
    for stream in streams_of(visits):
        history = ""
        for visit in stream:
            record = records.get(visit.slot)
            if record and record.error:
                continue
            if record and record.history != history:
                yield record, _HISTORY
            history = visit.added_to(history)


def refuse(folder: RunFolder, outdated: Iterable[Outdated]) -> None:
    """Stop if any of these results still has a file that carrying on would replace."""
    examples: dict[str, list[str]] = {}
    for record, cause in outdated:
        if any(file.exists() for file in folder.files(record)):
            examples.setdefault(cause, []).append("/".join(record.slot[:3]))
    if examples:
        causes = (
            f"  {cause}: {len(names)} result(s), such as {names[0]}"
            for cause, names in examples.items()
        )
        raise InputError(
            f"{folder.root}: holds results whose inputs have since changed.\n"
            + "\n".join(causes)
            + "\nChoose another --out to keep them, or add --overwrite to replace them."
        )


def discard(folder: RunFolder, outdated: Iterable[Outdated]) -> None:
    records = {record.slot: record for record, _ in outdated}
    for record in records.values():
        folder.forget(record)
    if records:
        logger.info("Removed %d result(s) whose inputs have changed.", len(records))

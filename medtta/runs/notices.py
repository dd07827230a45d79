"""What a user should hear at the end of a run, besides the table."""

import logging
from collections.abc import Mapping

import pandas as pd

from medtta.config.study import Config, Extra
from medtta.runs.plan.schedule import Plan
from medtta.runs.store.folder import Record, Slot
from medtta.version import __version__

logger = logging.getLogger(__name__)

_WHY_NONE: dict[Extra, str] = {
    "corrected": "no method changed its input",
    "dicom_seg": "no scan is DICOM",
}


def log_failures(cases: pd.DataFrame) -> None:
    """One message for a bad scan, however many methods met it."""
    problems = cases.loc[cases["status"] != "ok", ["site", "case", "status", "error"]]
    for problem in problems.drop_duplicates().itertuples(index=False):
        logger.error("%s/%s (%s): %s", *problem)


def log_surprises(config: Config, plan: Plan, records: Mapping[Slot, Record]) -> None:
    """Where the folder is not quite what the config would lead one to expect."""
    listed = {visit.slot for stream in plan.streams for visit in stream.visits}
    if unlisted := [slot for slot in records if slot not in listed and not records[slot].error]:
        logger.warning(
            "The folder also holds %d mask(s) that this config does not list, such as %s. They "
            "are kept, but left out of the tables.",
            len(unlisted),
            "/".join(unlisted[0][:3]),
        )
    if earlier := {records[slot].version for slot in listed} - {__version__}:
        logger.warning(
            "Some results were made by medtta %s, whose methods may differ from this version's. "
            "Use a new --out to compute them all alike.",
            ", ".join(sorted(earlier)),
        )
    saved = {name.partition("/")[0] for slot in listed for name in records[slot].files}
    for extra, why in _WHY_NONE.items():
        if extra in config.save and extra not in saved:
            logger.warning("`save: %s` wrote nothing, because %s.", extra, why)

"""`medtta segment`: the scans of one call, from the config to the masks and their rows."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from medtta.config.loading import ConfigSource
from medtta.data.cohorts.case import Case
from medtta.errors import InputError
from medtta.preprocessing.prepared import Prepared
from medtta.runs.failures import memory_explained
from medtta.runs.plan import preflight
from medtta.service.mask_folder import opened, output_test
from medtta.service.scans import find_scans, path_argument
from medtta.service.segmenter import Segmenter, daily_config
from medtta.service.state import StateFolder, locked

logger = logging.getLogger(__name__)


@memory_explained()
def segment_scans(
    config: ConfigSource,
    scans: Sequence[str | Path],
    out: str | Path,
    method: str | None = None,
    on_row: Callable[[dict[str, Any]], object] = lambda row: None,
    state: str | Path | None = None,
    series: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Returns its rows of cases.csv, and gives each to `on_row` when it is made.

    A scan that fails is marked in its row. Input that makes the call unusable raises InputError.
    """
    loaded = daily_config(config, method)
    paths, root = [path_argument(scan, "SCAN") for scan in scans], path_argument(out, "--out")
    kept = None if state is None else path_argument(state, "--state")
    channels = loaded.serve.series if len(loaded.serve.series) > 1 else []
    cases = find_scans(paths, output_test(), series or channels)
    _check_apart(root, paths, cases)

    segmenter = Segmenter(loaded, method)
    visits = [segmenter.visit(case, position) for position, case in enumerate(cases)]
    probe, output = preflight.first_usable(segmenter.setup, {"": cases})
    classes = segmenter.classes = preflight.classes_of(segmenter.setup, probe, output)
    classes.check_file_names(cases)
    rows = []
    with locked(kept, "state.lock") if kept else nullcontext(), opened(root) as folder:
        learnt = StateFolder(kept, segmenter.state_inputs) if kept else None
        folder.check_free(visits, classes.with_own_files, loaded.save)
        segmenter.start((kept or folder.private) / "calibration")
        _try_method(segmenter, probe, alone=len(cases) == 1 and not kept)
        del probe
        for visit in visits:
            rows.append(segmenter.segment(visit, folder, learnt))
            on_row(rows[-1])
    return rows


def _check_apart(root: Path, paths: Sequence[Path], cases: Sequence[Case]) -> None:
    folders = {*paths, *(file.parent for case in cases for file in case.image_files)}
    if root.is_dir() and any(folder.is_dir() and folder.samefile(root) for folder in folders):
        raise InputError(
            f"{root}: is the scans' own folder, and masks are named like their scans. "
            f"Choose another --out, such as {root / 'segmented'}."
        )


def _try_method(segmenter: Segmenter, probe: Prepared, alone: bool) -> None:
    adapter, label = segmenter.adapter, segmenter.lane.name
    try:
        adapter.inspect(probe.slices)
    except InputError as error:
        raise InputError(f"Method {label}: {error}") from error
    # A study refuses this, as there is nothing to compare. Here the mask is still wanted.
    if alone and (idle := adapter.idle_reason(adapter.as_case(probe.slices))):
        logger.warning("%s gives this scan the mask of `source`, because %s.", label, idle)

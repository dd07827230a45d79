"""Reading a run's scans, masks and labels back from disk."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask, structure_path
from medtta.data.io.volume import Grid, Volume
from medtta.errors import InputError
from medtta.report.results import Results, check_choice


def read_case(
    results: Results, site: str, name: str, methods: Iterable[str]
) -> tuple[Volume, dict[str, Mask], Mask | None]:
    """The scan, each method's mask, and the reference if the case was scored."""
    check_choice("site", site, results.provenance.cases)
    cases = {case.name: case for case in results.provenance.cases[site]}
    check_choice(f"case at {site} called", name, cases)
    rows = results.review.query("site == @site and case == @name").set_index("method")
    scan = cases[name].read_scan()
    masks = {}
    for method in methods:
        if rows.at[method, "status"] == "failed":
            raise InputError(f"{method} made no mask of {name}: {rows.at[method, 'error']}")
        path = results.folder / rows.at[method, "mask"]
        masks[method] = read_saved_mask(
            path, results.classes, results.provenance.overlapping, scan.grid
        )
    scored = cases[name].label and (rows["status"] != "unscored").all()
    return scan, masks, cases[name].read_label(scan.grid, results.classes) if scored else None


def read_saved_mask(
    path: Path, classes: Mapping[int, str], overlapping: bool, grid: Grid | None = None
) -> Mask:
    """What `Mask.save(path)` wrote: one file, or one for each overlapping class."""
    if not overlapping:
        return read_mask(path, grid, classes=classes, predicted=True)
    files = {value: structure_path(path, name) for value, name in classes.items()}
    grid = grid or read_mask(next(iter(files.values()))).grid
    structures = ((value, read_mask(file, grid).select(1)) for value, file in files.items())
    return Mask.of_structures(structures, grid)

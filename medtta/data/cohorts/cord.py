"""A cross-site study from the spinal cord gray matter imaging challenge's data (CC0).

The scans and their manual labels are published as sct-pipeline/gm-challenge-data.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from medtta.atomic import write_text
from medtta.config.sites import SiteSpec
from medtta.data.cohorts.case import Case
from medtta.data.cohorts.sites import is_bids, sites_in, survey
from medtta.data.io.mask import Mask, write_image
from medtta.data.io.volume import Axes, Grid
from medtta.errors import InputError
from medtta.names import folded

log = logging.getLogger(__name__)

_SOURCE_SITES = ("ceitec", "ucl")
_CROP_MM = 64
_CORD, _GREY_MATTER = 1, 2
_LABEL_MAP = {"seg-manual": _CORD, "gmseg-manual": _GREY_MATTER}
_PATIENT = r"sub-\d+"  # sub-9709Ses1 and sub-9709Ses2 are one person
_NETWORK = {
    "spatial_dims": 2,
    "in_channels": 1,
    "out_channels": 3,
    "features": [16, 16, 32, 64, 96, 16],
    "norm": "batch",
}


def prepare_cord(download: Path, out: Path) -> Path:
    """Write each site's labelled scans, cropped around the cord, and return a config for them."""
    config = out / "config.yaml"
    if config.exists():
        raise InputError(f"{config}: already exists. Choose another folder with --out.")
    if not (is_bids(download) and (download / "participants.tsv").exists()):
        raise InputError(
            f"{download}: has no participants.tsv and sub-* folders. "
            "Give the top folder of a download of sct-pipeline/gm-challenge-data."
        )
    written = {}
    for site, spec in sites_in(download).items():
        name = "source" if folded(site) in _SOURCE_SITES else folded(site)
        cases = survey(site, SiteSpec(path=download, site=spec.site, label_map=_LABEL_MAP)).cases
        if sum(_convert(case, out / "data" / name) for case in cases if case.label):
            written[name] = {"path": f"data/{name}", "patient": _PATIENT}
    if "source" not in written or len(written) < 2:
        raise InputError(
            f"{download}: the study needs labelled scans from CEITEC or UCL, and from another "
            "site. Download the whole data set, with its derivatives folder."
        )
    _write_config(config, written.pop("source"), written)
    return config


def _convert(case: Case, folder: Path) -> bool:
    try:
        scan = case.read_scan()
        label = case.read_label(scan.grid)
        if label.values() != [_CORD, _GREY_MATTER]:
            raise InputError(f"{case.label}: the cord's or the grey matter's mask is missing.")
    except InputError as error:
        log.warning("Left out: %s", error)
        return False
    cord = label.select(_CORD)
    box = _box_around(cord, scan.grid)
    grid = _cropped(scan.grid, box)
    name = f"{case.patient}.nii.gz" if "_run-1_" in case.name else f"{case.name}.nii.gz"
    write_image(scan.array[(slice(None), *box)], grid, folder / "images" / name)
    Mask((label.flattened().array * cord)[box], grid).save(folder / "labels" / name)
    return True


def _box_around(cord: np.ndarray, grid: Grid) -> tuple[slice, ...]:
    """A square about the cord, on the slices that were labelled: one scan's stop part way."""
    along = Axes.towards(grid, "LPS").order[2]
    box = []
    for axis, indices in enumerate(np.nonzero(cord)):
        if axis == along:
            box.append(slice(indices.min(), indices.max() + 1))
        else:
            centre, half = round(indices.mean()), round(_CROP_MM / 2 / grid.steps[axis])
            box.append(slice(max(centre - half, 0), min(centre + half, grid.shape[axis])))
    return tuple(box)


def _cropped(grid: Grid, box: tuple[slice, ...]) -> Grid:
    affine = grid.affine.copy()
    affine[:, 3] = grid.affine @ [*(side.start for side in box), 1]
    shape = tuple(int(side.stop - side.start) for side in box)
    return replace(grid, shape=shape, affine=affine, nifti_geometry=None)


def _write_config(path: Path, source: dict[str, str], sites: dict[str, dict[str, str]]) -> None:
    network = "monai.networks.nets.BasicUNet"
    config = {
        "model": {"path": "model.safetensors", "class": network, "args": _NETWORK},
        "classes": {_CORD: "white_matter", _GREY_MATTER: "grey_matter"},
        "preprocess": {
            "orientation": "LPS",
            "layout": "zyx",
            "intensity": "zscore",
            "size": [128, 128],
        },
        "source": {"train": source},
        "sites": dict(sorted(sites.items())),
        "methods": ["source", "auto"],
        "out": "run",
    }
    credit = "# Scans and manual labels: sct-pipeline/gm-challenge-data (CC0).\n"
    write_text(path, credit + yaml.safe_dump(config, sort_keys=False, default_flow_style=None))

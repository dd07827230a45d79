"""What `auto` does where it should do nothing or knows little, and how well `quality` ranks.

python benchmarks/safety.py
"""

import argparse
from pathlib import Path

import lesions
import nibabel
import numpy as np
import pandas as pd
from scipy import ndimage
from studies import BENCHMARKS, ROOT, case_dice, cell, print_table, run

import medtta
from medtta.config.loading import load_config
from medtta.report.results import Results

METHODS = ["harmonize", "auto"]
NO_SOURCE = {"source": None}


def shifted(out: Path) -> None:
    rows = []
    for name in BENCHMARKS:
        results = run(name, ["auto"], out / name)
        dice, alone = case_dice(results), run(name, ["auto"], out / f"{name}-alone", **NO_SOURCE)
        quality = results.cases.pivot_table("quality", ["site", "case"], "method")
        ranks = [dice[method].corr(quality[method], "spearman") for method in ("source", "auto")]
        worst = (dice["auto"] - dice["source"]).min()
        cells = [cell(dice, "auto"), f"{worst:.1f}", cell(case_dice(alone), "auto")]
        rows.append([name, *cells, *(f"{rank:.2f}" for rank in ranks)])
    print_table(["", "auto", "worst change", "checkpoint alone", "ρ source", "ρ auto"], rows)


def unshifted(out: Path) -> None:
    pairs = {}
    for name in ("prostate", "prostate_monai", "breast"):
        val = {"val": load_config(ROOT / "configs" / f"{name}.yaml").source.val.path}
        pairs[f"{name}, validation"] = (
            case_dice(run(name, METHODS, out / f"{name}-val", sites=val)),
            case_dice(run(name, ["auto"], out / f"{name}-val-alone", sites=val, **NO_SOURCE)),
        )
    config = lesions.prepare(out / "lesions")
    both = (
        medtta.run(config, methods=METHODS, out=out / "lesions-run"),
        medtta.run(config, methods=["auto"], out=out / "lesions-alone", overrides=NO_SOURCE),
    )
    for site in ("same", "coil"):
        pairs[f"lesions, {site}"] = tuple(case_dice(results).loc[site] for results in both)
    rows = [
        [name, *(cell(dice, method) for method in ("source", *METHODS)), cell(alone, "auto")]
        for name, (dice, alone) in pairs.items()
    ]
    print_table(["", "source", *METHODS, "auto, checkpoint alone"], rows)


def nothing_to_segment(out: Path) -> None:
    rows = []
    for name in ("prostate", "prostate_monai"):
        config = load_config(ROOT / "configs" / f"{name}.yaml")
        folders = {site: spec.path for site, spec in config.sites.items()}
        folders["val"] = config.source.val.path
        sites = {
            site: cut_beyond_labels(path, out / "cut" / site) for site, path in folders.items()
        }
        results = run(name, METHODS, out / f"{name}-cut", sites=sites)
        rows += [[name, method, *added(results, method)] for method in ("source", *METHODS)]
    print_table(["", "", "scans", "scans with a new structure", "voxels marked"], rows)


def cut_beyond_labels(site: Path, out: Path) -> Path:
    """Of each scan, the longer run of slices on either side of its label, if that has four."""
    out.mkdir(parents=True, exist_ok=True)
    for file in sorted((site / "images").iterdir()):
        scan, label = nibabel.load(file), nibabel.load(site / "labels" / file.name)
        first, *_, last = np.flatnonzero(label.get_fdata().any((0, 1)))
        beyond = max(range(first - 1), range(last + 2, scan.shape[2]), key=len)
        if len(beyond) >= 4 and not (out / file.name).exists():
            scan.slicer[..., beyond.start : beyond.stop].to_filename(out / file.name)
    return out


def added(results: Results, method: str) -> list[str]:
    """A structure is new if it shares no voxel with the source's mask."""
    files = results.cases.pivot(index=["site", "case"], columns="method", values="mask")
    counts = []
    for names in zip(files[method], files["source"], strict=True):
        ours, theirs = (nibabel.load(results.folder / name).get_fdata() > 0 for name in names)
        pieces, count = ndimage.label(ours, np.ones((3, 3, 3)))
        counts.append([1, count > len(np.unique(pieces[ours & theirs])), ours.sum()])
    return [str(total) for total in pd.DataFrame(counts).sum()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "safety")
    for measure in (nothing_to_segment, unshifted, shifted):
        measure(parser.parse_args().out)


if __name__ == "__main__":
    main()

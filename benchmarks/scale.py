"""How a run's time and peak memory grow with the cohort and with the scan.

    python benchmarks/scale.py cases    # 30 cases, then 300
    python benchmarks/scale.py scan     # 512×512×600 voxels, 14 classes
    python benchmarks/scale.py          # both, which replaces the table in results/

Each figure is a whole `medtta.run` in a fresh process, from calibration to the report. The network
is tiny, so that what is measured is medtta's own share.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import torch
from torch import nn

CHANNELS = 14
STEP = 100  # between one class's intensity and the next's
COHORTS = {
    "cases": [(30, (64, 64, 8)), (300, (64, 64, 8))],
    # Two, because the second arrives while whatever the first left behind is still held.
    "scan": [(2, (512, 512, 600))],
}


class Levels(nn.Sequential):
    """Takes a voxel's class to be the nearest whole number to its intensity."""

    def __init__(self):
        super().__init__(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Conv2d(1, CHANNELS, 1))
        levels = torch.arange(float(CHANNELS))
        with torch.no_grad():
            self[0].weight.fill_(1)
            self[0].bias.zero_()
            self[2].weight.copy_(8 * levels.view(-1, 1, 1, 1))
            self[2].bias.copy_(-4 * levels**2)


def write_site(folder, count, shape, gain):
    """Scans of thirteen pillars, each of its own intensity, with their labels."""
    random = np.random.default_rng(0)
    x, y = np.indices(shape[:2]) * 16 // shape[0]
    pillar = x // 4 * 4 + y // 4 + 1
    plane = np.where((x % 4 > 0) & (y % 4 > 0) & (pillar < CHANNELS), pillar, 0).astype(np.uint8)
    label = np.zeros(shape, np.uint8, order="F")
    label[..., shape[2] // 8 : -shape[2] // 8] = plane[..., None]
    for index in range(count):
        scan = random.integers(-10, 11, shape[::-1], np.int16).T + label * np.int16(STEP * gain)
        for kind, array in (("images", scan), ("labels", label)):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, np.eye(4)), folder / kind / f"case{index:04}.nii")


def write_study(folder, count, shape):
    write_site(folder / "source", 4, (*shape[:2], 8), gain=1)
    write_site(folder / "target", count, shape, gain=0.97)
    torch.save(Levels().state_dict(), folder / "model.pt")


def run_study(folder, methods):
    import medtta.runs.study

    config = {
        "model": {"path": folder / "model.pt", "class": f"{Path(__file__).resolve()}:Levels"},
        "preprocess": {
            "orientation": "RAS",
            "layout": "zyx",
            "intensity": {"mean": 0, "std": STEP},
        },
        "source": {"train": folder / "source"},
        "sites": {"target": folder / "target"},
        "device": "cpu",
    }
    wall, processor = time.perf_counter(), time.process_time()
    results = medtta.run(config, methods=methods, out=folder / "run")
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    if (results.cases["status"] != "ok").any():
        raise RuntimeError("Some cases failed, so the figures would mean nothing.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    decisions = results.cases.groupby("method", sort=False)["decision"].unique()
    print(*(f"{method}: {', '.join(made)}" for method, made in decisions.items()), sep="; ")
    return wall, processor, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(count, shape, methods):
    context = multiprocessing.get_context("spawn")
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        fresh.submit(write_study, Path(folder), count, shape).result()
        wall, processor, peak = fresh.submit(run_study, Path(folder), methods).result()
    size = "×".join(map(str, shape))
    print(f"{count} of {size}: {wall:.0f} s, {processor:.0f} s of processor time, {peak:.2f} GB")
    return [f"{count} of {size}", f"{wall:.0f}", f"{peak:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="?", choices=COHORTS)
    parser.add_argument("--methods", nargs="+", default=["source", "auto"])
    arguments = parser.parse_args()
    cohorts = COHORTS.get(arguments.what) or chain(*COHORTS.values())
    rows = [measure(count, shape, arguments.methods) for count, shape in cohorts]
    if len(sys.argv) == 1:
        from studies import print_table  # not at the top, which every timed process would import

        print_table(["Scans", "Seconds", "Peak memory, GB"], rows, "scale")


if __name__ == "__main__":
    main()

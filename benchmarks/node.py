"""`medtta serve` under load, and what it adds to a scan's own processing time.

python benchmarks/node.py load                       # 200 series, three senders, five kills
MEDTTA_DATA=... python benchmarks/node.py overhead   # `auto` on the prostate scans, as DICOM
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import SimpleITK as sitk
import yaml

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/service")]

from dicom_files import write_series
from hospital import HOST, archive, free_port, scan, store, wait_for
from tiny_study import TinyStudy, load

from medtta.config.loading import load_config
from medtta.config.study import ServeSpec
from medtta.engine.orientation import ENOUGH_SCANS
from medtta.service.batch import segment_scans
from medtta.service.node.incoming import describe

SERIES, SCANNERS, KILLS_AT = 200, "ABC", (10, 25, 40, 55, 70)
QUIET = 0.5


def start(config, out, port, pacs):
    command = [sys.executable, "-m", "medtta", "serve", config, "--out", out]
    command += ["--dicom-port", str(port), "--send", f"PACS@{HOST}:{pacs}"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def deliver(port, files):
    """As a scanner does: what was acknowledged is never sent again."""
    while files:
        statuses = store(port, files) or [None] * len(files)
        files = [file for file, status in zip(files, statuses, strict=True) if status != 0]
        time.sleep(0.2)


def under_load(folder):
    study = TinyStudy(folder).create()
    study.configure(serve={"quiet_seconds": QUIET})
    out, port, pacs = folder / "out", free_port(), free_port()
    counted = {"ImagesInAcquisition": 12}  # or a kill just before a goodbye would leave a doubt
    series = [
        scan(
            folder / f"s{n}",
            n,
            12,
            128,
            DeviceSerialNumber=SCANNERS[n % 3],
            PatientID=str(n),
            **counted,
        )
        for n in range(SERIES)
    ]

    def masks():
        return len(list(out.glob("*.nii.gz")))

    def sender(own):
        for files in own:
            deliver(port, files)

    with archive(pacs) as received, ThreadPoolExecutor() as pool:
        senders = [pool.submit(sender, series[first::3]) for first in range(3)]
        for count in (*KILLS_AT, SERIES):
            server = start(study.config, out, port, pacs)
            pool.submit(server.stderr.read)
            for reached in range(100, SERIES + 1, 25) if count == SERIES else [count]:
                wait_for(lambda wanted=reached: masks() >= wanted, 900)
                megabytes = psutil.Process(server.pid).memory_info().rss / 2**20
                arriving = sum(not one.done() for one in senders)
                print(f"{reached} masks: {megabytes:.0f} MiB, {arriving} still sending", flush=True)
            if count == SERIES:
                wait_for(lambda: len({(r.PatientID, r.Modality) for r in received}) == 2 * SERIES)
                time.sleep(10 * QUIET)
            time.sleep(random.Random(count).random())
            server.kill()
            server.wait()
    print(f"{masks()} masks; the archive got {len(received)} files, for {2 * SERIES} results")

    # A scan learnt twice, or not at all, would change the probabilities of those after it.
    folders = {
        describe(files[0].read_bytes(), ServeSpec()).series: files[0].parent for files in series
    }
    lessons = equal = 0
    for ledger in out.glob(".medtta/state/*/state.json"):
        keys = [
            key
            for names in json.loads(ledger.read_text())["seen"]
            for key in names
            if key in folders
        ]
        again = folder / ledger.parent.name
        rows = segment_scans(study.config, [folders[key] for key in keys], again)
        lessons += len(keys)
        equal += sum(
            np.array_equal(
                load(out / f"probabilities/{key}.nii.gz"),
                load(again / "probabilities" / row["mask"]),
            )
            for key, row in zip(keys, rows, strict=True)
        )
    print(f"{lessons} scans learnt; {equal} have the probabilities of one undisturbed call")


def as_dicom(file, folder):
    image = sitk.DICOMOrient(sitk.ReadImage(file), "LPS")
    voxels, (width, height, depth) = sitk.GetArrayFromImage(image).astype(float), image.GetSpacing()
    voxels = (4095 * (voxels - voxels.min()) / np.ptp(voxels)).astype("u2")
    header = {
        "Rows": voxels.shape[1],
        "Columns": voxels.shape[2],
        "PixelSpacing": [round(height, 4), round(width, 4)],
    }
    heights = [round(round(depth, 2) * number, 2) for number in range(len(voxels))]
    write_series(folder, heights, each=lambda n: {"PixelData": voxels[n].tobytes()}, **header)
    return folder


def overhead(folder):
    data = Path(os.environ["MEDTTA_DATA"])
    keys = load_config(data / "studies/prostate.yaml").model_dump(mode="json", exclude_unset=True)
    keys |= {"save": ["dicom_seg", "rtstruct"], "serve": {"quiet_seconds": QUIET}}
    (config := folder / "study.yaml").write_text(yaml.safe_dump(keys))
    files = sorted(
        file for s in ("bidmc", "hk") for file in data.glob(f"data/prostate/{s}/images/*")
    )
    series = [as_dicom(file, folder / f"s{number}") for number, file in enumerate(files)]
    port, pacs, alone, served = free_port(), free_port(), [], []
    with archive(pacs) as received, start(config, folder / "out", port, pacs) as server:
        next(line for line in server.stderr if "Listening" in line)
        resumed = time.monotonic()

        def serve_the_same(row):
            """The two take turns, so that a busy minute slows both."""
            nonlocal resumed
            alone.append(time.monotonic() - resumed)
            store(port, list(series[len(served)].iterdir()))
            complete = time.monotonic() + QUIET
            next(line for line in server.stderr if "estimated Dice" in line)
            written = time.monotonic() - complete
            wait_for(lambda: len(received) == 2 * len(alone))
            resumed = time.monotonic()
            served.append((written, resumed - complete))

        segment_scans(config, series, folder / "alone", on_row=serve_the_same)
        server.kill()
    # The node checks a scanner's orientation as its first scans arrive, and `segment` beforehand.
    for title, part in (("early", slice(1, ENOUGH_SCANS)), ("later", slice(ENOUGH_SCANS, None))):
        own, (written, archived) = np.mean(alone[part]), np.mean(served[part], 0)
        print(
            f"{len(alone[part])} {title} scans: {own:.2f} s each alone; written after "
            f"{written:.2f} s, in the archive after {archived:.2f} s ({archived / own - 1:+.0%})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["load", "overhead"])
    with TemporaryDirectory() as scratch:
        {"load": under_load, "overhead": overhead}[parser.parse_args().what](Path(scratch))

"""`medtta segment` beside `nnUNetv2_predict`, whole process against whole process.

    MEDTTA_DATA=... python benchmarks/nnunet_speed.py FOLDER prostate
    python benchmarks/nnunet_speed.py FOLDER full_size     # takes hours
    python benchmarks/nnunet_speed.py FOLDER tiny_network  # its scan, with a tiny network

FOLDER keeps the inputs and each command's figures. medtta's commands run every time, and nnU-Net's
only if FOLDER lacks their figures. `--run source,auto,nnunet,unmirrored` names others.

Each tool computes on one thread, and is timed by the processor, so a busy machine matters little.
nnU-Net reads, resamples and writes scans in other processes, whose time is left out in its favour.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "models"))  # for nnunet_folders

MODEL = "results/Dataset001_Speed/nnUNetTrainer__nnUNetPlans__3d_fullres"
TITLES = {
    "nnunet": "`nnUNetv2_predict`",
    "unmirrored": "`nnUNetv2_predict --disable_tta`",
    "source": "`medtta segment --method source`",
    "auto": "`medtta segment --method auto`",
}
# Features by stage, the kernel's side, and convolutions in a stage.
NETWORKS = {"full_size": ([32, 64, 128, 256, 320, 320], 3, 2), "tiny_network": ([2, 2], 1, 1)}
PATCH, SCAN = (128, 128, 128), (150, 512, 512)
SCAN_MM, PLANNED_MM = [1.5, 0.8, 0.8], [1.52, 0.81, 0.81]  # nearly every real scan is resampled
EARLIER_SCANS, EARLIER_SCAN = 4, (128, 192, 192)  # from which `auto` gets to know the scanner


def write_prostate(folder):
    data = Path(os.environ["MEDTTA_DATA"])
    (folder / MODEL).symlink_to(data / "models" / "prostate_nnunet")
    for site in ("bidmc", "hk", "ucl"):
        for scan in (data / "data" / "prostate" / site / "images").iterdir():
            name = f"{site}_{scan.name}"
            shutil.copyfile(scan, folder / "scans" / name.replace(".nii", "_0000.nii"))
            shutil.copyfile(scan.parents[1] / "labels" / scan.name, folder / "labels" / name)


def write_scan(file, shape, seed):
    """Tissue with bright organs, under a coil's shading. They have one size in every scan."""
    import numpy as np
    import SimpleITK

    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n, dtype="f4") for n in shape), indexing="ij")
    organs = np.sin(x * shape[2] / 20 + seed) * np.sin(y * shape[1] / 24) * np.cos(2 * z) > 0.1
    tissue = (300 + 300 * organs) * np.exp(0.3 * y)
    noise = np.random.default_rng(seed).integers(1, 30, shape)
    image = SimpleITK.GetImageFromArray((tissue + noise).astype(np.int16))
    image.SetSpacing(SCAN_MM[::-1])
    SimpleITK.WriteImage(image, file)


def untrained(study):
    """An architecture as nnU-Net plans it, and its network for three structures."""
    import torch
    from nnunet_folders import architecture
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    features, kernel, depth = NETWORKS[study]
    stages, planned = len(features), architecture(3)
    planned["arch_kwargs"].update(
        n_stages=stages,
        features_per_stage=features,
        kernel_sizes=[[kernel] * 3] * stages,
        strides=[[1] * 3] + [[2] * 3] * (stages - 1),
        n_conv_per_stage=[depth] * stages,
        n_conv_per_stage_decoder=[depth] * (stages - 1),
    )
    torch.manual_seed(0)
    return planned, get_network_from_plans(*planned.values(), 1, 4, deep_supervision=False).eval()


def write_simulated(folder, study):
    import torch
    from nnunet_folders import edit_json, write_results

    planned, network = untrained(study)
    labels = {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}, "file_ending": ".nii.gz"}
    model = write_results(
        folder / MODEL, PLANNED_MM, labels, architecture=planned, patch_size=PATCH
    )
    edit_json(model / "plans.json", lambda x: x.update(dataset_name="Dataset001_Speed"))
    checkpoint = torch.load(file := model / "fold_0" / "checkpoint_final.pth", weights_only=False)
    torch.save(checkpoint | {"network_weights": network.state_dict()}, file)
    write_scan(folder / "scans" / "scan_0000.nii.gz", SCAN, 0)
    for number in range(1, 1 + EARLIER_SCANS):
        write_scan(folder / "earlier" / f"earlier{number}_0000.nii.gz", EARLIER_SCAN, number)


def write_inputs(folder, study):
    for part in (Path(MODEL).parent, "scans", "labels", "earlier"):
        (folder / part).mkdir(parents=True)
    if study == "prostate":
        write_prostate(folder)
    else:
        write_simulated(folder, study)
    (folder / "config.yaml").write_text(f"model: {{path: {MODEL}, orientation: native}}\n")


def counted_segment():
    """The `medtta` command. It also notes how many windows the network saw for each scan."""
    from medtta.cli import use_huge_pages

    use_huge_pages()  # as the command does, before it imports torch

    from medtta.cli.main import main
    from medtta.engine.session import Session
    from medtta.models.network import Network

    call, segment, windows = Network._call, Session.segment, [0]

    def counting(network, batch):
        windows[-1] += len(batch)
        return call(network, batch)

    def starting_anew(*arguments):
        windows.append(0)
        return segment(*arguments)

    Network._call, Session.segment = counting, starting_anew
    try:
        main()
    finally:
        Path("windows.json").write_text(json.dumps(windows))


def command(who, folder):
    if who in ("source", "auto"):
        earlier = ["earlier"] * (who == "auto" and any((folder / "earlier").iterdir()))
        arguments = ["config.yaml", *earlier, "scans", "--out", who, "--method", who]
        return [sys.executable, Path(__file__).resolve(), "segment", *arguments]
    arguments = f"-i scans -o {who} -d 1 -c 3d_fullres -f 0 -device cpu".split()
    return ["nnUNetv2_predict", *arguments, *["--disable_tta"] * (who == "unmirrored")]


def measure(who, folder):
    import psutil

    shutil.rmtree(folder / who, ignore_errors=True)
    settings = {"nnUNet_results": "results", "nnUNet_def_n_proc": "1", "OMP_NUM_THREADS": "1"}
    with (folder / f"{who}.log").open("w") as log:
        process = psutil.Popen(
            command(who, folder), cwd=folder, env=os.environ | settings, stdout=log, stderr=log
        )
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its own times can still be read
    own = sum(process.cpu_times()[:2])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{who} failed: see {log.name}.")
    figures = {"own": own, "memory": usage.ru_maxrss * 1024 / 1e9}
    if who in ("source", "auto"):
        figures["windows"] = json.loads((folder / "windows.json").read_text())
    print(who, figures)
    (folder / f"{who}.json").write_text(json.dumps(figures))


def dice(masks, references):
    """Of each case, in points, with all structures taken as one."""
    import nibabel
    from studies import dice_of

    def read(folder, case):
        (file,) = folder.glob(f"**/{case}*.nii.gz")
        return nibabel.load(file).get_fdata(dtype="f4") > 0

    cases = [file.name.removesuffix(".nii.gz") for file in references.glob("*.nii.gz")]
    return [dice_of(read(masks, case), read(references, case)) for case in cases]


def tabulate(folder, study, contenders):
    from studies import print_table

    header = ["", "Seconds", "Peak memory, GB"]
    header.append("Dice" if study == "prostate" else "Windows for the last scan")
    rows = []
    for who in (who for who in contenders if (folder / f"{who}.json").exists()):
        got = json.loads((folder / f"{who}.json").read_text())
        last = str(got["windows"][-1]) if "windows" in got else ""
        if scores := dice(folder / who, folder / "labels"):
            last = f"{sum(scores) / len(scores):.1f}"
        rows.append([TITLES[who], f"{got['own']:.0f}", f"{got['memory']:.2f}", last])
    print_table(header, rows, f"nnunet_{study}")
    if (folder / "unmirrored").exists() and (folder / "source").exists():
        lowest = min(dice(folder / "source", folder / "unmirrored"))
        print(f"The lowest Dice between `source` and nnU-Net without mirroring is {lowest:.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("study", choices=["prostate", *NETWORKS])
    parser.add_argument("--run", type=lambda text: list(filter(None, text.split(","))))
    arguments = parser.parse_args()
    folder, study, due = arguments.folder / arguments.study, arguments.study, arguments.run
    contenders = ["nnunet" if study == "prostate" else "unmirrored", "source", "auto"]
    if not (folder / "config.yaml").exists():
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([sys.executable, __file__, "write", folder, study], check=True)
    if due is None:
        known = {file.stem for file in folder.glob("*.json")} - {"source", "auto"}
        due = [who for who in contenders if who not in known]
    for who in due:
        measure(who, folder)
    # The table names one commit, so it takes no earlier figure of medtta's.
    tabulate(folder, study, [who for who in contenders if who in due or who == contenders[0]])


if __name__ == "__main__":
    # A child starts with its parent's peak memory, so the parent leaves all heavy work to others.
    if sys.argv[1:2] == ["segment"]:
        counted_segment()
    elif sys.argv[1:2] == ["write"]:
        write_inputs(Path(sys.argv[2]), sys.argv[3])
    else:
        main()

"""Records what a release offers and stores, for every later release to be tested against.

Run it once, with that release installed: python tests/compatibility/record_release.py
"""

import inspect
import json
import pkgutil
import re
import runpy
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import nibabel as nib
import numpy as np
import torch
import typer
import yaml
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

import medtta
from medtta.adapter.registry import METHODS

HERE = Path(__file__).resolve().parent

# Every import path that the README, the manual or the notebooks name.
DOCUMENTED = {
    "medtta": medtta.__all__,
    "medtta.adapter": ["Adapter", "GradientAdapter", "GradientSettings", "Settings"],
    "medtta.adapter.registry": ["METHODS"],
    "medtta.data.io.reading": ["read_scan"],
    "medtta.demo": ["prepare_demo"],
    "medtta.evaluation.comparison": ["metrics_table", "statistics_table"],
    "medtta.evaluation.folders": ["evaluate"],
    "medtta.norms": ["IABN", "TTN"],
    "medtta.report.overlays": ["plot_overlay", "view_slices"],
    "medtta.report.plots": ["plot_paired", "plot_stream"],
    "medtta.report.sensitivity": ["plot_sensitivity"],
}
# So that even a short, small case brings updates and random draws.
EAGER = {"batch_size": 2, "every": 2, "capacity": 3, "pixels": 16, "bank_size": 20}
NETWORK = """from torch import nn


def small(norm="BatchNorm2d"):
    norm = getattr(nn, norm)
    layers = nn.Conv2d(1, 4, 3, padding=1), norm(4), nn.ReLU(), nn.Conv2d(4, 4, 1), norm(4)
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(4, 2, 1))


def halved(image):
    return image / 2
"""
STUDY = {
    "model": {"path": "model.safetensors", "class": "network.py:small"},
    "classes": {1: "disc"},
    "preprocess": {
        "orientation": "LPS",
        "layout": "zyx",
        "intensity": [{"function": "network.py:halved"}, "zscore"],
    },
    "source": {"train": "train"},
    "sites": {"shaded": "shaded"},
    "methods": ["auto", "tsd", "cotta", {"name": "tent", "lr": 0.05, "label": "quick"}],
    "batch_size": 2,
    "precision": "fp32",
    "device": "cpu",
    "out": "run",
}


def interface():
    """The commands, config keys, settings and import paths, as they are in the installed medtta."""
    from medtta.cli.main import app
    from medtta.config.study import Config

    commands = typer.main.get_command(app).commands
    return {
        "commands": {
            name: [flag for one in command.params for flag in (*one.opts, *one.secondary_opts)]
            for name, command in commands.items()
        },
        "config": sorted(set(_keys(Config))),
        "settings": {name: list(kind.Settings.model_fields) for name, kind in METHODS.items()},
        "imports": {
            f"{module}:{name}": _offer(pkgutil.resolve_name(f"{module}:{name}"))
            for module, names in DOCUMENTED.items()
            for name in names
        },
    }


def write_interface(file):
    """Of a class, only the members that the release's manual shows."""
    manual = Path(medtta.__file__).parents[1] / "docs"
    text = "".join(page.read_text("utf-8") for page in manual.rglob("*.md"))
    offered = interface()
    for name, members in offered["imports"].items():
        if isinstance(members, dict):
            shown = [member for member in members if re.search(rf"[`.]{member}\b", text)]
            offered["imports"][name] = {member: members[member] for member in shown}
    file.write_text(json.dumps(offered, indent=1) + "\n")


def _keys(annotation, prefix=""):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + (field.alias or name)
            yield from _keys(field.annotation, f"{prefix}{field.alias or name}.")
    for argument in get_args(annotation):
        yield from _keys(argument, prefix)


def _offer(value):
    """A function's parameters in order, or a class's own public members with theirs."""
    if inspect.isfunction(value) or inspect.ismethod(value):
        parameters = inspect.signature(value).parameters.values()
        return [f"*{one.name}" if one.kind == one.KEYWORD_ONLY else one.name for one in parameters]
    if not isinstance(value, type):
        return None
    ours = (vars(base) for base in value.__mro__ if base.__module__.startswith("medtta"))
    names = {name for members in ours for name in members if not name.startswith(("_", "model_"))}
    return {
        name: None if isinstance(member := getattr(value, name), type) else _offer(member)
        for name in sorted(names)
    }


def shaded_disc(seed, shading, slices=4):
    random = np.random.default_rng(seed)
    x, y, _ = np.indices((16, 16, slices))
    disc = np.hypot(x - random.uniform(6, 9), y - random.uniform(6, 9)) < 4
    image = 40 * (1 + disc + random.normal(0, 0.15, disc.shape)) * np.exp(shading * (x / 8 - 1))
    return image.astype(np.int16), disc.astype(np.uint8)


def write_scan(site, name, seed, shading, labelled=True):
    image, label = shaded_disc(seed, shading)
    for folder, voxels in [("images", image), ("labels", label)][: 1 + labelled]:
        Path(site, folder).mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(voxels, np.diag([-2, -1, 3, 1])), Path(site, folder, name))


def stored_adapter(folder, name, **settings):
    """The adapter behind `states/<name>`. Those named `bare_…` have instance norm alone."""
    bare, method = name.startswith("bare_"), name.removeprefix("bare_")
    namespace = {}
    exec((folder / "network.py").read_text(), namespace)
    network = namespace["small"]("InstanceNorm2d" if bare else "BatchNorm2d")
    network.load_state_dict(load_file(folder / f"{'bare' if bare else 'model'}.safetensors"))
    settings |= {key: EAGER[key] for key in EAGER.keys() & METHODS[method].Settings.model_fields}
    calibration = None if bare else folder / "model.calibration.safetensors"
    return medtta.adapt(
        network, method, calibration=calibration, precision="fp32", device="cpu", **settings
    )


def slices_of(path):
    voxels = torch.tensor(nib.load(path).get_fdata().T[:, None], dtype=torch.float32)
    return (voxels - voxels.mean()) / voxels.std()


def command(*arguments):
    sys.argv = ["medtta", *map(str, arguments)]
    try:
        runpy.run_module("medtta", run_name="__main__")
    except SystemExit as exit_:
        if exit_.code:
            raise


def write_study():
    """Checkpoints, a calibration, a run and adapters' states, with how the release carries on."""
    for seed in range(3):
        write_scan("train", f"t{seed}.nii.gz", seed, shading=0)
    for seed, (site, name) in enumerate([("shaded", "a"), ("shaded", "b"), ("later", "c")], 3):
        write_scan(site, f"{name}.nii.gz", seed, shading=0.45)
    Path("network.py").write_text(NETWORK)
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    train = "train", "study.yaml", "--steps", "80", "--batch-size", "4", "--lr", "0.03"
    command(*train)
    command(*train, "--set", "model.path=iabn.pt", "--iabn")
    bare = "--set", "model.path=bare.safetensors", "--set", "model.args.norm=InstanceNorm2d"
    command(*train, *bare)
    command("calibrate", "study.yaml")
    command("run", "study.yaml", "--set", "report.pictures=false")
    command("run", "study.yaml", "--set", "model.path=iabn.pt", "--methods", "source", "--out", "x")
    shutil.move("x/masks/source", "iabn_masks")

    shutil.copytree("shaded", "x/shaded")
    shutil.copytree("later", "x/shaded", dirs_exist_ok=True)
    command("run", "study.yaml", "--site", "shaded=x/shaded", "--out", "x/run")
    shutil.move("x/run/masks", "carried_on_masks")
    shutil.rmtree("x")

    logits = {}
    for name in [*METHODS, "bare_auto"]:
        adapter = stored_adapter(Path(), name)
        for scan in sorted(Path("shaded/images").iterdir()):
            adapter.predict_volume(slices_of(scan))
        adapter.save(f"states/{name}")
        logits[name] = adapter.predict_volume(slices_of("later/images/c.nii.gz"))[:, 1].clone()
    save_file(logits, "carried_on_logits.safetensors")


def carry_on_earlier(archive):
    """What this release makes of an earlier one's states, for methods whose rules have changed."""
    kept = Path(f"from_{archive.stem}")
    with TemporaryDirectory() as scratch:
        shutil.unpack_archive(archive, earlier := Path(scratch))
        shutil.copytree(earlier / "later", earlier / "shaded", dirs_exist_ok=True)
        command("run", earlier / "study.yaml")
        shutil.copytree(earlier / "run/masks", kept / "carried_on_masks")
        scan, logits = slices_of(earlier / "later/images/c.nii.gz"), {}
        for state in sorted(earlier.glob("states/*")):
            adapter = stored_adapter(earlier, state.name)
            adapter.load(state)
            logits[state.name] = adapter.predict_volume(scan)[:, 1].clone()
    save_file(logits, kept / "carried_on_logits.safetensors")


if __name__ == "__main__":
    from record_daily_use import write_daily_use
    from record_node import write_node

    stem = HERE / medtta.__version__
    write_interface(Path(f"{stem}.json"))
    with TemporaryDirectory() as scratch, chdir(scratch):
        write_study()
        write_daily_use()
        write_node()
        for archive in sorted(set(HERE.glob("*.zip")) - {Path(f"{stem}.zip")}):
            carry_on_earlier(archive)
        for cache in list(Path().rglob("__pycache__")):
            shutil.rmtree(cache)
        shutil.make_archive(str(stem), "zip")

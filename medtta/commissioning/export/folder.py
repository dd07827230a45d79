"""`DIR/<site>/`: a config with all that it names beside it, and a record of how it was made."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from medtta import __version__
from medtta.atomic import write_text
from medtta.commissioning.export.code_files import copy_code
from medtta.commissioning.export.expectations import Expectation
from medtta.commissioning.export.model_files import write_model
from medtta.commissioning.export.patient_names import PatientNames
from medtta.commissioning.trials import CandidateModel
from medtta.config.loading import load_config
from medtta.errors import InputError
from medtta.models.network import weights_hash
from medtta.runs.plan.fingerprints import digest_files
from medtta.runs.plan.learnt import RECORD, TrainingRecord, record_in
from medtta.runs.plan.setup import Setup

CONFIG = "config.yaml"


class CommissionRecord(TrainingRecord):
    """commission.json. It counts scans and patients, and names none."""

    version: str = __version__
    chosen: str
    reason: str
    expected_dice: list[Expectation]
    seed: int
    steps: int
    """Of fine-tuning; 0 where the weights are the original ones."""
    scans_found: int
    scans_used: int
    source_scans_learnt: int
    patients_kept_aside: int
    original_weights: str
    material: str
    """One digest of all the scans and labels that were used."""
    checksums: dict[str, str] = {}
    """Of the folder's other files."""


def check_replaceable(folder: Path) -> None:
    record = record_in(folder, CommissionRecord)
    if not record and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder}: holds something else. Choose another --out.")
    for name, checksum in record.checksums.items() if record else ():
        if (folder / name).exists() and digest_files([folder / name]) != checksum:
            raise InputError(
                f"{folder / name}: has been edited, and commissioning again would replace it. "
                "Move it away, or choose another --out."
            )


def stage(
    chosen: CandidateModel, settings: dict[str, Any], patients: PatientNames, staging: Path
) -> None:
    """Write all but the record. What names a patient, or does not load, is not left there."""
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        config = _config(chosen, staging) | settings
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)
        write_text(staging / CONFIG, f"# Made by `medtta commission`: {RECORD} says how.\n{text}")
        patients.check(staging)
        _check_loads(staging / CONFIG, chosen)
    except InputError:
        shutil.rmtree(staging)
        raise


def move_in(record: CommissionRecord, staging: Path, folder: Path) -> CommissionRecord:
    """Wherever this is killed, no config.yaml stands beside files that are not its own."""
    files = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda f: (f.name == CONFIG, f))
    names = [f.relative_to(staging).as_posix() for f in files if "__pycache__" not in f.parts]
    checksums = {name: digest_files([staging / name]) for name in names}
    record = record.model_copy(update={"checksums": checksums})

    check_replaceable(folder)
    earlier = record_in(folder, CommissionRecord)
    outdated = {folder / name for name in earlier.checksums} if earlier else set()
    # Only what lies in the folder, whatever its record says.
    for file in sorted(outdated & set(folder.rglob("*")), key=lambda f: f.name != CONFIG):
        file.unlink()
    write_text(folder / RECORD, record.model_dump_json(indent=2))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    shutil.rmtree(staging)
    return record


def _config(chosen: CandidateModel, folder: Path) -> dict[str, Any]:
    setup, method = chosen.setup, chosen.method
    config: dict[str, Any] = {"model": write_model(setup.spec.model, setup.model.network, folder)}
    if (original := setup.model.original) is not None:
        written = write_model(setup.spec.model, original, folder, "original")
        config["model"]["original"] = written["path"]
    keys = {"classes", "preprocess", "precision", "largest_component"}
    config |= setup.spec.model_dump(mode="json", include=keys, exclude_defaults=True)
    if setup.spec.classes:
        config["classes"] = dict(setup.spec.classes)  # JSON's keys are text
    for number, step in enumerate(config.get("preprocess", {}).get("intensity", ()), 1):
        if isinstance(step, dict) and "function" in step:
            step["function"] = copy_code(step["function"], folder, f"intensity{number}")
    if pipeline := config.get("preprocess", {}).get("monai"):
        config["preprocess"]["monai"] = copy_code(pipeline, folder, "pipeline")
        del config["preprocess"]["intensity"]
    if chosen.calibration.parts:
        config["calibration"] = "calibration.safetensors"
        chosen.calibration.save(folder / config["calibration"])
    name = copy_code(method.name, folder, "method") if ":" in method.name else method.name
    entry = {"name": name} | method.settings().model_dump(mode="json", exclude_unset=True)
    if name != "source" and method.label != name:
        entry["label"] = method.label
    if name != "source" and method.reset != "site":
        entry["reset"] = method.reset
    return config | {"methods": [entry if len(entry) > 1 else name]}


def _check_loads(config: Path, chosen: CandidateModel) -> None:
    network = Setup(load_config(config).setup_spec()).model.network
    if weights_hash(network) != weights_hash(chosen.setup.model.network):
        raise InputError(f"{config}: does not load the weights that were chosen, so is not kept.")

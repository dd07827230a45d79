"""A run's folder with chosen scores, made without a network."""

import json

import nibabel
import numpy as np
import pandas as pd

from medtta.evaluation.tables import write_table
from medtta.report.results import load_results

AFFINE = np.diag([-1.0, -2.0, 5.0, 1.0])
SHAPE = (40, 20, 6)


def box(right=20, slices=slice(1, 5)):
    mask = np.zeros(SHAPE, np.uint8)
    mask[10:right, 5:12, slices] = 1
    return mask


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, AFFINE), path)
    return str(path)


def made_up_run(folder, dice, *, names=None, sites=("north", "south"), labelled=True, failed=()):
    """`dice` holds each method's scores; all cases share one scan, and quality equals Dice."""
    count = len(dice["source"])
    names = names or [f"p{number:02}" for number in range(count)]
    places = [sites[number * len(sites) // count] for number in range(count)]
    noise = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    files = {"images": [save(folder / "scan.nii", noise + 3 * box())]}
    files["label"] = save(folder / "label.nii", box()) if labelled else None
    save(folder / "source.nii", box(15))
    save(folder / "adapted.nii", box(15) | box(22, slice(3, 4)))

    rows = pd.concat(
        pd.DataFrame({"method": method, "site": places, "case": names, "patient": names}).assign(
            seed=0, round=1, position=range(count), dice=values
        )
        for method, values in dice.items()
    ).reset_index(drop=True)
    adapted = rows["method"] != "source"
    cases = rows.rename(columns={"dice": "quality"}).assign(
        status="ok",
        decision=np.where(adapted, "adapted", "source"),
        reason=np.where(adapted, "The scan lies beyond the source's own spread. " * 3, ""),
        volume_unit="ml",
        volume_gland=np.where(adapted, 2.1, 1.4),
        mask=np.where(adapted, "adapted.nii", "source.nii"),
        error="",
    )
    lost = cases["case"].isin(failed)
    cases.loc[lost, ["status", "error", "mask"]] = "failed", "The file is cut short.", ""
    cases.loc[lost, ["quality", "volume_gland"]] = np.nan
    write_table(cases, folder / "cases.csv")
    if labelled:
        fixed = {"class": "gland", "detection": "present", "region": False, "tolerance_mm": 1.0}
        write_table(rows[~lost].assign(**fixed), folder / "scores.csv")

    cohort = {site: [] for site in sites}
    for site, name in zip(places, names, strict=True):
        cohort[site].append({"site": site, "name": name, "patient": name, **files})
    record = {"format": 1, "versions": {"medtta": "0"}, "checkpoint_hash": "ab" * 32, "seeds": [0]}
    record |= {"classes": {"1": "gland"}, "overlapping": False, "notes": {}, "cases": cohort}
    record["config"] = {"report": {"pictures": True}}
    (folder / "run.json").write_text(json.dumps(record))
    return load_results(folder)

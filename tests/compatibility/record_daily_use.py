"""For record_release.py: what `commission` and `segment` store, and the masks that come next."""

import json
import shutil
from pathlib import Path

import numpy as np
import yaml
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from record_release import STUDY, command, shaded_disc, write_scan

# Its probabilities show whether a scan was learnt once, twice or not at all.
LEARNER = STUDY | {
    "methods": [{"name": "tent", "lr": 0.02}],
    "save": ["dicom_seg", "rtstruct", "probabilities"],
    "serve": {"quiet_seconds": 1, "modality": "MR", "allowed_callers": "SCANNER@127.0.0.1"},
}
DEFAULTS = {key: STUDY[key] for key in ("model", "classes", "preprocess", "source", "sites")}
# For each commissioned site, the config that it was commissioned from.
SITES = {"one_label": "plain.yaml", "no_label": "defaults.yaml"}
_FILES = ["shaded/images/a.nii.gz", "shaded/images/b.nii.gz", "later/images/c.nii.gz"]
# For each folder in `daily/`: its config, the two scans that it has seen, and one that comes later.
STREAMS = {
    "learner": ("learner.yaml", "dicom/a", "dicom/b", "dicom/c"),
    "defaults": ("defaults.yaml", *_FILES),
    "one_label": ("models/one_label/config.yaml", *_FILES),
    "no_label": ("models/no_label/config.yaml", *_FILES),
}


def uid(*names):
    return generate_uid(entropy_srcs=names)


def write_series(folder, seed):
    """A made-up patient's MR series. Its identifiers follow from the folder's name."""
    folder.mkdir(parents=True)
    name, (image, _) = folder.name, shaded_disc(seed, shading=0.45, slices=6)
    for index, pixels in enumerate(image.T):
        file = Dataset()
        file.update(
            {
                "SOPClassUID": MRImageStorage,
                "SOPInstanceUID": uid(name, str(index)),
                "StudyInstanceUID": uid(name, "study"),
                "SeriesInstanceUID": uid(name, "series"),
                "FrameOfReferenceUID": uid(name, "frame"),
                "PatientName": f"Phantom^{name}",
                "PatientID": f"PHANTOM-{name}",
                "StudyDate": "20200101",
                "StudyTime": "120000",
                "Modality": "MR",
                "Manufacturer": "Simulated",
                "ImageType": ["ORIGINAL", "PRIMARY"],
                "SeriesNumber": 1,
                "InstanceNumber": index + 1,
                "ImagePositionPatient": [0, 0, 3 * index],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [1, 2],
                "SliceThickness": 3,
            }
        )
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        unsigned = np.ascontiguousarray(pixels.clip(0), np.uint16)
        file.set_pixel_data(unsigned, "MONOCHROME2", 16, generate_instance_uid=False)
        file.save_as(folder / f"{index + 1}.dcm", enforce_file_format=True)


def commissioning(site):
    flags = "--site", f"{site}=sites/{site}", "--out", "models", "--steps", "60"
    return "commission", SITES[site], *flags


def segmenting(stream, scan):
    folders = "--out", f"daily/{stream}/masks", "--state", f"daily/{stream}/state"
    return "segment", STREAMS[stream][0], scan, *folders


def write_daily_use():
    plain = STUDY | {"methods": ["auto"]}
    for name, config in {"learner": LEARNER, "defaults": DEFAULTS, "plain": plain}.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config | {"report": {"pictures": False}}))
    for seed, name in enumerate("abc", 10):
        write_series(Path("dicom", name), seed)
    for seed in range(3):
        write_scan("sites/one_label", f"p{seed}.nii.gz", 20 + seed, 0.2, labelled=seed == 0)
    for seed in range(2):
        write_scan("sites/no_label", f"q{seed}.nii.gz", 30 + seed, 0.45, labelled=False)
    for site, wanted in zip(SITES, ("fine-tuned", "auto"), strict=True):
        command(*commissioning(site))
        chosen = json.loads(Path("models", site, "commission.json").read_bytes())["chosen"]
        assert chosen == wanted, f"give {site} scans for which {wanted} is chosen"

    command("run", "defaults.yaml", "--out", "defaults_run")
    for stream, (_, *earlier, later) in STREAMS.items():
        for scan in earlier:
            command(*segmenting(stream, scan))
        shutil.copytree(folder := Path("daily", stream), "stopped")
        command(*segmenting(stream, later))
        hidden = shutil.ignore_patterns(".*")
        shutil.copytree(folder / "masks", Path("carried_on", stream), ignore=hidden)
        shutil.rmtree(folder)
        shutil.move("stopped", folder)

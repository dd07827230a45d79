"""From dcmtk's storescu, through `medtta serve`, to a real Orthanc."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import SimpleITK as sitk
from hospital import HOST, free_port, scan, wait_for
from rt_utils import RTStructBuilder
from scipy.ndimage import binary_fill_holes
from tiny_study import load

# Not the whole PATH, where pynetdicom has a storescu of its own.
PROGRAMS = {name: shutil.which(name, path="/usr/sbin:/usr/bin") for name in ("Orthanc", "storescu")}
pytestmark = [
    pytest.mark.skipif(not all(PROGRAMS.values()), reason="needs Orthanc and dcmtk"),
    pytest.mark.filterwarnings("ignore::UserWarning:pydicom"),
]


@contextmanager
def started(*command):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_results_arrive_under_the_scans_study_and_equal_the_mask(study, tmp_path):
    web, pacs, node = free_port(), free_port(), free_port()
    settings = {"HttpPort": web, "DicomPort": pacs, "DicomAet": "PACS"}
    settings |= {"StorageDirectory": str(tmp_path / "db"), "IndexDirectory": str(tmp_path / "db")}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    study.configure(serve={"quiet_seconds": 0.5})
    files, out = scan(tmp_path / "scan", 0, side=64), tmp_path / "out"

    def get(path):
        with (
            suppress(OSError),
            build_opener(ProxyHandler({})).open(f"http://{HOST}:{web}/{path}") as r,
        ):
            return r.read()

    serve = [sys.executable, "-m", "medtta", "serve", study.config, "--out", out]
    with (
        started(PROGRAMS["Orthanc"], tmp_path / "orthanc.json"),
        started(*serve, "--dicom-port", node, "--send", f"PACS@{HOST}:{pacs}") as server,
    ):
        assert b"Listening" in server.stderr.readline()
        wait_for(lambda: get("system"))
        for title, port in (("PACS", pacs), ("MEDTTA", node)):
            subprocess.run(
                [PROGRAMS["storescu"], "-aec", title, HOST, str(port), *files], check=True
            )
        wait_for(lambda: len(json.loads(get("instances"))) == len(files) + 2)
        assert len(json.loads(get("studies"))) == 1
        for series in json.loads(get("series?expand")):
            stored = get(f"instances/{series['Instances'][0]}/file")
            (tmp_path / f"{series['MainDicomTags']['Modality']}.dcm").write_bytes(stored)

    (file,) = out.glob("*.nii.gz")
    mask = load(file) > 0
    assert binary_fill_holes(mask[..., 0]).sum() > mask[..., 0].sum() + 50
    seg = sitk.Resample(
        sitk.ReadImage(tmp_path / "SEG.dcm"),
        sitk.ReadImage(file),
        sitk.Transform(),
        sitk.sitkNearestNeighbor,
    )
    assert np.array_equal(sitk.GetArrayFromImage(seg).T > 0, mask)
    contours = RTStructBuilder.create_from(str(files[0].parent), str(tmp_path / "RTSTRUCT.dcm"))
    drawn = contours.get_roi_mask_by_name("disc").swapaxes(0, 1)
    assert 2 * (drawn & mask).sum() / (drawn.sum() + mask.sum()) >= 0.99

"""A scanner and an archive on this computer's loopback address."""

import socket
import time
from contextlib import contextmanager

import numpy as np
import pydicom
from dicom_files import write_series
from pynetdicom import AE, AllStoragePresentationContexts, evt

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def scan(folder, seed, slices=6, side=16, noise=20, **values):
    """The files of a bright ring, in the order of their slices."""
    random = np.random.default_rng(seed)
    radius = np.hypot(*(np.indices((side, side)) - random.uniform(0.4, 0.6, (2, 1, 1)) * side))
    ring = 200 + 400 * (np.abs(radius / side - 0.2) < 0.12)

    def pixels(_):
        return {"PixelData": random.normal(ring, noise).clip(0).astype("u2").tobytes()}

    header = {"Rows": side, "Columns": side, "PatientBirthDate": "19700101"} | values
    header["PixelSpacing"] = [0.7, 0.7]  # rt-utils mixes up the spacings of rows and columns
    write_series(folder, range(0, 2 * slices, 2), each=pixels, **header)
    return [folder / f"IM{number}" for number in range(slices, 0, -1)]


def store(port, files, title="SCANNER", abort=False, **options):
    """Each file's status, None once the link is broken; or None if there never was one."""
    entity = AE(title)
    for kind in {pydicom.dcmread(file).SOPClassUID for file in files}:
        entity.add_requested_context(kind)
    link = entity.associate(HOST, port, **({"ae_title": "MEDTTA"} | options))
    if not link.is_established:
        return None
    statuses = [
        link.send_c_store(file).get("Status") if link.is_established else None for file in files
    ]
    link.abort() if abort else link.release()
    return statuses


@contextmanager
def archive(port, status=lambda dataset: 0, syntaxes=None, **options):
    received = []

    def keep(event):
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        if not (answer := status(dataset)):
            received.append(dataset)
        return answer

    entity = AE("PACS")
    for context in AllStoragePresentationContexts:
        entity.add_supported_context(context.abstract_syntax, syntaxes)
    handlers = [(evt.EVT_C_STORE, keep)]
    entity.start_server((HOST, port), block=False, evt_handlers=handlers, **options)
    try:
        yield received
    finally:
        entity.shutdown()

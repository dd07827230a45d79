"""For record_release.py: a node that was killed with work left, and how it carries on.

The scanner, the node and the archive all run on the loopback address.
"""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage
from pynetdicom import AE, AllStoragePresentationContexts, evt
from record_daily_use import write_series
from record_release import write_scan

HOST = "127.0.0.1"
_STORED, _OUT_OF_RESOURCES = 0x0000, 0xA700


class Hospital:
    """A scanner and an archive, around `medtta serve` in the working folder."""

    def __init__(self):
        self.refusing, self.taken, self.refused = False, [], []
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]

    @contextmanager
    def serving(self):
        archive = AE("PACS")
        archive.supported_contexts = AllStoragePresentationContexts
        handlers = [(evt.EVT_C_STORE, self._take)]
        server = archive.start_server((HOST, 0), block=False, evt_handlers=handlers)
        arguments = "serve learner.yaml --out node/out --watch node/watched"
        arguments += f" --dicom-port {self._port} --send PACS@{HOST}:{server.server_address[1]}"
        self._node = subprocess.Popen([sys.executable, "-m", "medtta", *arguments.split()])
        try:
            yield self
        finally:
            self._node.kill()
            self._node.wait()
            archive.shutdown()

    def _take(self, event):
        (self.refused if self.refusing else self.taken).append(event.dataset)
        return _OUT_OF_RESOURCES if self.refusing else _STORED

    def send(self, name):
        scanner = AE("SCANNER")
        scanner.add_requested_context(MRImageStorage, ExplicitVRLittleEndian)
        link = scanner.associate(HOST, self._port, ae_title="MEDTTA")
        files = sorted(Path("node/scans", name).iterdir())
        statuses = {link.send_c_store(file).get("Status") for file in files}
        link.release()
        assert statuses == {_STORED}

    def wait_for(self, what, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self._node.poll() is None, f"the node stopped before {what}"
            assert time.monotonic() < deadline, f"waited in vain for {what}"
            time.sleep(0.05)

    def wait_for_results(self, name):
        def both_taken():
            return sum(series_name(result) == name for result in self.taken) >= 2

        self.wait_for(f"the results of the series `{name}`", both_taken)

    def wait_for_file(self, name):
        self.wait_for(name, Path("node/out", name).exists)


def series_name(result):
    return result.PatientID.removeprefix("PHANTOM-")


def carry_on_node():
    """Restart the node, and give it old scans and new ones. Returns what the archive gets."""
    with Hospital().serving() as hospital:
        hospital.wait_for_results("unsent")
        hospital.wait_for_results("pending")
        shutil.copy("node/watched/first.nii.gz", "node/watched/again.nii.gz")
        shutil.copy("node/scans/images/later.nii.gz", "node/watched")
        hospital.send("finished")
        hospital.send("later")
        hospital.wait_for_results("later")
        hospital.wait_for_file("later.nii.gz")
        hospital.wait_for_file("probabilities/later.nii.gz")
    return hospital.taken


def write_node():
    for seed, name in enumerate(["finished", "failed", "unsent", "pending", "later"], 40):
        write_series(Path("node/scans", name), seed)
    damaged = dcmread(file := "node/scans/failed/3.dcm")
    damaged.PixelData = damaged.PixelData[:100]
    damaged.save_as(file)
    write_series(Path("node/watched/dropped"), 50)
    for seed, name in enumerate(["first", "second", "later"], 51):
        write_scan("node/scans", f"{name}.nii.gz", seed, 0.45, labelled=False)
    for name in ("first", "second"):
        shutil.move(f"node/scans/images/{name}.nii.gz", "node/watched")

    with Hospital().serving() as hospital:
        hospital.wait_for_results("dropped")
        hospital.wait_for_file("second.nii.gz")
        hospital.send("finished")
        hospital.wait_for_results("finished")
        hospital.refusing = True
        hospital.send("failed")
        hospital.send("unsent")
        hospital.wait_for("a refusal", lambda: hospital.refused)
        time.sleep(3)  # for the status page
        hospital.send("pending")

    shutil.copytree("node", "stopped")
    carry_on_node()
    shutil.copytree("node/out", "carried_on/node", ignore=shutil.ignore_patterns(".*", "*.html"))
    shutil.rmtree("node")
    shutil.move("stopped", "node")

import errno
import json
import shutil
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import numpy as np
import pydicom
import pytest
from hospital import HOST, archive, free_port, scan, store, wait_for
from pynetdicom import AE
from rt_utils import RTStructBuilder
from tiny_study import load

from medtta import InputError
from medtta.evaluation.tables import read_table
from medtta.runs.execution.saving import ResultFiles, _description
from medtta.runs.store.record import Columns
from medtta.service.batch import segment_scans
from medtta.service.node import inbox, server, status
from medtta.service.node.drift import signs_of_drift
from medtta.service.node.server import serve

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

OUT_OF_RESOURCES = 0xA700


class Served:
    def __init__(self, study, folder, caplog):
        self.study, self.caplog, self.port = study, caplog, free_port()
        self.out, self.watched = folder / "out", folder / "watched"
        self.watched.mkdir()

    @contextmanager
    def running(self, send=None, **settings):
        self.study.configure(serve={"quiet_seconds": 0.2} | settings)
        stop, starts = Event(), self.caplog.text.count("Watching")
        options = {"watch": self.watched, "dicom_port": self.port, "stop": stop}
        with ThreadPoolExecutor() as pool:
            peer = send and f"PACS@{HOST}:{send}"
            node = pool.submit(serve, self.study.config, self.out, send=peer, **options)
            try:
                wait_for(lambda: node.done() or self.caplog.text.count("Watching") > starts)
                yield node.result() if node.done() else None
            finally:
                stop.set()
            node.result()

    def segmented(self, count):
        """The table, once this many masks have been made in all."""
        wait_for(lambda: self.caplog.text.count(", decision: ") >= count)
        return read_table(self.out / "cases.csv")

    def shows(self, text):
        page = self.out / "status.html"
        return wait_for(lambda: page.exists() and text in page.read_text("utf-8"))

    def lessons(self):
        ledgers = self.out.glob(".medtta/state/*/state.json")
        return sorted(len(json.loads(file.read_text())["seen"]) for file in ledgers)


@pytest.fixture
def node(study, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "medtta")
    monkeypatch.setattr(status, "_SOONEST_SECONDS", 0)
    monkeypatch.setattr(server, "_RETRY_SECONDS", 0.1)
    return Served(study, tmp_path, caplog)


def test_a_series_goes_in_and_its_results_reach_an_archive_that_was_away(node, tmp_path):
    files, pacs = scan(tmp_path / "scan", 0, Manufacturer="<b>Acme"), free_port()
    with node.running(send=pacs):
        entity = AE()
        entity.add_requested_context("1.2.840.10008.1.1")
        link = entity.associate(HOST, node.port, ae_title="MEDTTA")
        assert link.send_c_echo().Status == 0
        link.release()
        assert store(node.port, files) == [0] * 6
        node.shows("it does not answer")
    with archive(pacs) as received, node.running(send=pacs):
        node.shows("ok, sent")
    seg, contours = sorted(received, key=lambda dataset: dataset.SeriesNumber)
    mask = load(node.out / node.segmented(1)["mask"].item())
    assert mask.any()
    assert {seg.StudyInstanceUID, contours.StudyInstanceUID} == {"1.2.3"}
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        place = round(frame.PlanePositionSequence[0].ImagePositionPatient[2] / 2)
        assert np.array_equal(pixels.T, mask[..., place])
    contours.save_as(file := tmp_path / "rt.dcm", enforce_file_format=True)
    read = RTStructBuilder.create_from(str(files[0].parent), str(file))
    assert np.array_equal(read.get_roi_mask_by_name("disc").swapaxes(0, 1), mask)

    node.shows("&lt;b&gt;Acme")
    records = ("cases.csv", "status.html", ".medtta/arrivals.sqlite")
    written = b"".join((node.out / name).read_bytes() for name in records).lower()
    assert b"secret" not in written
    assert "secret" not in f"{node.caplog.messages} {list(node.out.rglob('*'))}".lower()


def test_each_scanner_has_its_own_stream_and_a_repeat_teaches_nothing(node, study, tmp_path):
    serials = "ABAA"
    series = [scan(tmp_path / f"s{n}", n, DeviceSerialNumber=s) for n, s in enumerate(serials)]
    with node.running():
        for count, files in enumerate([*series[:3], series[0], series[3]], 1):
            store(node.port, files)
            table = node.segmented(count)
    assert node.lessons() == [1, 3]
    segment_scans(study.config, [series[n][0].parent for n in (0, 2, 3)], tmp_path / "alone")
    for n in (0, 2, 3):
        ours = load(node.out / "probabilities" / table["mask"][n])
        assert np.array_equal(ours, load(tmp_path / f"alone/probabilities/s{n}.nii.gz"))


def test_a_late_slice_redoes_the_series_unless_the_rest_has_been_deleted(node, study, tmp_path):
    files, pacs = scan(tmp_path / "scan", 0, slices=7), free_port()
    segment_scans(
        study.config, [shutil.copytree(files[0].parent, tmp_path / "all")], tmp_path / "a"
    )
    with archive(pacs) as received, node.running(send=pacs):
        store(node.port, files[:5])
        wait_for(lambda: len(received) == 2)
        store(node.port, files[5:6])
        wait_for(lambda: len(received) == 4)
    assert ["revised" in one.SeriesDescription for one in received] == [False, False, True, True]
    with node.running(keep_hours=1e-4):
        wait_for(lambda: not list(node.out.glob(".medtta/inbox/*")))
    with node.running():
        store(node.port, files[6:])
        node.shows("Send the whole series again")
        name = node.segmented(2)["mask"].item()
        assert load(node.out / name).shape[2] == 6
        store(node.port, files)
        node.segmented(3)
    assert node.lessons() == [1]
    expected = load(tmp_path / "a/probabilities/all.nii.gz")
    assert np.array_equal(load(node.out / "probabilities" / name), expected)


def test_what_the_model_is_not_for_is_skipped_and_a_bad_series_fails_alone(node, tmp_path):
    wanted = {"SeriesDescription": "T2 tse"}
    skipped = {
        "a localiser": wanted | {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        "serve.modality": wanted | {"Modality": "CT"},
        "serve.description": {"SeriesDescription": "T1"},
    }
    with node.running(modality="mr", description=["t2_TSE"]):
        for number, (reason, header) in enumerate(skipped.items()):
            assert store(node.port, scan(tmp_path / str(number), 0, 2, **header)) == [0, 0]
            node.shows(reason)
        gapped = scan(tmp_path / "gapped", 1, **wanted)
        store(node.port, gapped[:2] + gapped[3:])
        odd = {"SeriesInstanceUID": "../../../escaped", "StationName": "../.."}
        store(node.port, scan(tmp_path / "good", 2, **wanted, **odd))
        assert node.segmented(1)["status"].tolist() == ["failed", "ok"]
        store(node.port, list(node.out.glob("dicom_seg/*")))
        node.shows("own results")
    assert not list(tmp_path.parent.rglob("*escaped*"))


def test_watched_files_are_taken_once_complete_and_never_touched(node, study, tmp_path):
    first, second = (study.scan("site_a", name).read_bytes() for name in ("case_a", "case_b"))
    node.out = node.watched / "masks"
    (file := node.watched / "anna.nii.gz").write_bytes(first[:500])
    with node.running():
        node.shows("failed")
        file.write_bytes(first)
        node.segmented(1)
        shutil.copytree(scan(tmp_path / "scan", 0)[0].parent, node.watched / "Secretname")
        node.segmented(2)
        (node.watched / "scans.zip").write_bytes(b"PK")
        node.shows("does not read .zip")
    file.write_bytes(second)
    before = {one: one.stat().st_mtime_ns for one in node.watched.glob("Secretname/*")}
    with node.running(keep_hours=1e-9):
        table = node.segmented(3)
        time.sleep(0.6)
    assert node.caplog.text.count(", decision: ") == 3
    assert table["case"].tolist()[::2] == ["anna", "anna-2"]
    assert "secret" not in table.to_csv().lower()
    assert {one: one.stat().st_mtime_ns for one in node.watched.glob("Secretname/*")} == before
    assert len(before) == 6


def test_a_full_disk_never_gives_the_mask_of_half_a_series(node, tmp_path, monkeypatch):
    files = scan(tmp_path / "scan", 0)

    def full(*_):
        cause = OSError(errno.ENOSPC, "No space left on device")
        raise InputError(f"cannot be written ({cause.strerror})") from cause

    with node.running(quiet_seconds=0.5):
        with monkeypatch.context() as patch:
            patch.setattr(inbox, "written_whole", full)
            assert store(node.port, files[5:]) == [OUT_OF_RESOURCES]
        store(node.port, files[:5])
        wait_for(lambda: "(failed): 1 of its files could not be stored" in node.caplog.text)
        assert not list(node.out.glob("*.nii.gz"))
        with monkeypatch.context() as patch:
            patch.setattr(ResultFiles, "write", full)
            store(node.port, files[5:])
            wait_for(lambda: "(waiting): cannot be written" in node.caplog.text)
        assert load(node.out / node.segmented(1)["mask"].item()).shape[2] == 6


def test_limits_and_unknown_callers_are_refused(node, tmp_path):
    files, other = scan(tmp_path / "a", 0, 3), scan(tmp_path / "b", 1, 1)
    limits = {"max_waiting": 1, "max_instance_mb": 0.01, "max_series_mb": 0.003}
    callers = ["SCANNER@127.0.0.0/8", "FAR@10.0.0.7"]
    with node.running(quiet_seconds=100, allowed_callers=callers, **limits):
        assert store(node.port, files, "STRANGER") is store(node.port, files, "FAR") is None
        assert store(node.port, files, ae_title="OTHER") is None
        assert store(node.port, files[:2] + other) == [0, 0, OUT_OF_RESOURCES]
        assert store(node.port, files[2:]) == [OUT_OF_RESOURCES]
        assert store(node.port, scan(tmp_path / "huge", 0, 1, side=1024)) == [None]
        for reason in ("max_waiting", "max_series_mb"):
            node.shows(reason)
        with pytest.raises(InputError, match="another medtta"):
            serve(node.study.config, node.out, watch=node.watched)
        with pytest.raises(InputError, match="Cannot listen"):
            serve(node.study.config, tmp_path / "second", dicom_port=node.port)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_both_ways(node, tmp_path):
    certificate, key, pacs = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=node -addext"
    subprocess.run(
        [*request.split(), f"subjectAltName=IP:{HOST}", "-out", certificate, "-keyout", key],
        check=True,
        capture_output=True,
    )
    anonymous, client = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    host = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in (client, host):
        context.load_cert_chain(certificate, key)
    tls = {"certificate": str(certificate), "key": str(key), "authorities": str(certificate)}
    files = scan(tmp_path / "scan", 0)
    with archive(pacs, ssl_context=host) as received, node.running(send=pacs, tls=tls):
        assert (
            store(node.port, files) is store(node.port, files, tls_args=(anonymous, HOST)) is None
        )
        with socket.create_connection((HOST, node.port)):  # and says nothing
            assert store(node.port, files, tls_args=(client, HOST)) == [0] * 6
        wait_for(lambda: len(received) == 2)


def test_a_result_that_the_archive_refuses_holds_up_no_other(node, tmp_path):
    pacs = free_port()
    with (
        archive(pacs, lambda one: OUT_OF_RESOURCES * (one.Modality == "SEG")) as received,
        node.running(send=pacs),
    ):
        store(node.port, scan(tmp_path / "scan", 0))
        node.shows("it answered 0xa700")
        wait_for(lambda: received)
    assert [dataset.Modality for dataset in received] == ["RTSTRUCT"]


def test_what_was_acknowledged_before_a_kill_gets_its_mask(study, tmp_path):
    study.configure(serve={"quiet_seconds": 0.5})
    port, out, files = free_port(), tmp_path / "out", scan(tmp_path / "scan", 0)
    command = ["medtta", "serve", study.config, "--out", out, "--dicom-port", str(port)]
    with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE) as process:
        try:
            assert b"Listening as MEDTTA@127.0.0.1" in process.stderr.readline()
            assert store(port, files) == [0] * 6
        finally:
            process.kill()
    stop = Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(serve, study.config, out, dicom_port=port, stop=stop)
        try:
            (file,) = wait_for(lambda: list(out.glob("dicom_seg/*")))
        finally:
            stop.set()
    assert pydicom.dcmread(file).NumberOfFrames == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "No scan could arrive"),
        (["--watch", "absent"], "is not a folder"),
        (["--watch", "out"], "lies within --out"),
        (["--watch", ".", "--send", "PACS:104"], "AET@HOST:PORT"),
    ],
)
def test_unusable_flags(study, command, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("out").mkdir()
    code, _, printed = command("serve", study.config, "--out", "out", *flags)
    assert (code, message in printed) == (2, True)


def test_the_series_description_warns_of_any_structure_with_a_low_estimate():
    assert _description("auto", Columns(estimates={1: 0.9})) == "medtta auto"
    low = _description("auto", Columns(estimates={1: 0.95, 2: 0.55}))
    assert low.startswith("CHECK: low estimated Dice 0.55")
    assert _description("auto", Columns(unsuitable="Noise.")).startswith("DO NOT USE")


def test_drift_is_told_from_chance():
    random = np.random.default_rng(0)

    def scans(count, grain=0, software="1"):
        values = random.normal([0, 0, grain], size=(count, 3))
        measures = (dict(zip(("estimate", "brightness", "grain"), v, strict=True)) for v in values)
        return [one | {"software": software} for one in measures]

    assert sum(any(signs_of_drift(scans(40))) for _ in range(200)) <= 2
    (sign,) = signs_of_drift(scans(20) + scans(8, grain=3))
    assert "graininess of its last 8 scans is higher" in sign
    (sign,) = signs_of_drift(scans(2) + scans(1, software="2"))
    assert "from 1 to 2" in sign

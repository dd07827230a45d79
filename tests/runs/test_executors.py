import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_study import outcome

from medtta import InputError
from medtta.config.loading import load_config
from medtta.runs.folder import RunFolder
from medtta.runs.workers import Job, LoadedJob

# Holds up the first worker to reach the second case of a stream that has learnt from the first.
PAUSING_STEP = """
import os, pathlib, time

def pause(image):
    folder = pathlib.Path(__file__).parent
    if "DASK_WORKER" in os.environ and (folder / "run/masks/tent/site_a/case_a.nii.gz").exists():
        try:
            with open(folder / "paused", "x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            return image
        time.sleep(600)
    return image
"""


pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_dask_cluster_that_loses_a_worker_gives_the_results_of_a_serial_run(study):
    distributed = pytest.importorskip("distributed")
    study.add_case("site_a", "case_d", seed=7)
    (study.folder / "steps.py").write_text(PAUSING_STEP)
    overrides = {"preprocess.intensity": ["zscore", {"function": "steps.py:pause"}]}
    study.run(overrides, out=study.folder / "serial")
    paused = study.folder / "paused"
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        env={"DASK_WORKER": "1"},
    )
    with ThreadPoolExecutor() as thread, cluster:
        running = thread.submit(study.run, overrides, scheduler=cluster.scheduler_address)
        while not (paused.exists() and paused.read_text()):
            assert not running.done(), running.result()
            time.sleep(0.05)
        os.kill(int(paused.read_text()), signal.SIGKILL)
        running.result()
    assert outcome(study.out) == outcome(study.folder / "serial")


def test_a_worker_refuses_a_checkpoint_that_changed_during_the_run(study):
    files = {study.folder / "model.pt": "earlier"}
    job = Job(load_config(study.config), [], None, RunFolder(study.out), None, (), files, {}, {})
    with pytest.raises(InputError, match="changed or removed during the run"):
        _ = LoadedJob(job).pipeline


def test_workers_and_a_scheduler_exclude_each_other(study):
    with pytest.raises(InputError, match="--workers or --scheduler"):
        study.run(workers=2, scheduler="tcp://127.0.0.1:8786")

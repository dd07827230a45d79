import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file
from tiny_study import LEARNER, Threshold, TinyStudy, images, outcome, stamps

from medtta import InputError
from medtta.engine.session import Session
from medtta.runs import streaming
from medtta.runs import study as study_module
from medtta.runs.folder import RunFolder

CONTINUAL = {"reset": "never", "rounds": 2, "site_order": "shuffled"}


@pytest.fixture
def segmented(monkeypatch):
    """The cases that have gone through an adapter, replays included."""
    seen = []
    segment = Session.segment

    def watched(session, scan, *arguments):
        seen.append(f"{scan.case.site}/{scan.case.name}")
        return segment(session, scan, *arguments)

    monkeypatch.setattr(Session, "segment", watched)
    return seen


def fresh_outcome(study, overrides=None):
    out = study.folder / "fresh"
    study.run(overrides, out=out)
    return outcome(out)


def run_until_killed(folder, overrides, files, seconds_between_saves, threads):
    """Die just before the given number of files have been put in place."""
    count, replace = itertools.count(1), os.replace

    def fatal_replace(*arguments):
        if next(count) == files:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*arguments)

    os.replace = fatal_replace
    study_module._write_comparison = lambda *_: None
    streaming.SECONDS_BETWEEN_SAVES = seconds_between_saves
    streaming.WAIT_PER_SAVE = 0
    torch.set_num_threads(threads)
    TinyStudy(folder).run(overrides)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("overrides", "seconds_between_saves"),
    [(CONTINUAL, 0), ({"methods": [LEARNER | {"name": "tsd"}]}, 3600)],
    ids=["from saved states", "by replaying"],
)
def test_a_run_killed_again_and_again_ends_like_one_left_alone(
    study, overrides, seconds_between_saves
):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["medtta.runs.study", "torch._dynamo", "pytest"])
    expected = fresh_outcome(study, overrides)
    masks_at_each_kill = []
    for files in itertools.cycle([1, 12, 7, 11, 9]):
        arguments = study.folder, overrides, files, seconds_between_saves, torch.get_num_threads()
        process = context.Process(target=run_until_killed, args=arguments)
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        assert images(study.out).items() <= expected.items()
        masks_at_each_kill.append(len(stamps(study.out)))
    assert process.exitcode == 0
    assert len(set(masks_at_each_kill)) >= 5
    assert outcome(study.out) == expected
    assert not list(study.out.rglob(".partial-*"))


def test_the_learner_depends_on_earlier_cases(study):
    """Without this, the other tests here would pass even if no state were restored."""
    carried = fresh_outcome(study)
    study.run({"reset": "case"})
    key = "probabilities/tent/site_a/case_{}.nii.gz"
    assert images(study.out)[key.format("a")] == carried[key.format("a")]
    assert images(study.out)[key.format("b")] != carried[key.format("b")]


def test_a_finished_run_computes_nothing_even_after_a_move(study, segmented):
    study.run()
    before = stamps(study.out), outcome(study.out)
    segmented.clear()
    moved = TinyStudy(study.folder.rename(study.folder.with_name("moved")))
    moved.run()
    assert segmented == []
    assert (stamps(moved.out), outcome(moved.out)) == before


@pytest.mark.parametrize("reset", ["site", "never"])
def test_a_new_site_or_last_case_carries_on_from_the_saved_state(study, segmented, reset):
    study.run({"reset": reset})
    study.add_case("site_b", "case_z", seed=7)
    study.add_case("site_c", "case_a", seed=8)
    segmented.clear()
    larger = {"reset": reset, "sites.site_c": "site_c"}
    study.run(larger)
    assert segmented == ["site_b/case_z", "site_c/case_a"] * 2
    assert outcome(study.out) == fresh_outcome(study, larger)


def test_a_new_method_computes_only_itself(study, segmented):
    study.run()
    before = stamps(study.out)
    segmented.clear()
    results = study.run(methods=["tent", "bn"])
    assert len(segmented) == 5
    assert before.items() < stamps(study.out).items()
    assert list(results.cases["method"].unique()) == ["source", "tent", "bn"]


def test_a_deleted_mask_and_a_newly_wanted_map_are_made(study):
    study.run({"save": []})
    study.run()
    (study.out / "masks/tent/site_a/case_b.nii.gz").unlink()
    study.run()
    assert outcome(study.out) == fresh_outcome(study)


def test_labels_that_come_later_are_scored_without_adapting_again(study, segmented):
    expected = fresh_outcome(study)
    labels = study.folder / "site_a" / "labels"
    hidden = labels.rename(study.folder / "hidden")
    shutil.copy(study.label("site_b", "case_b"), study.folder / "right.nii.gz")
    shutil.copy(study.label("site_b", "case_a"), study.label("site_b", "case_b"))
    assert set(study.run().scores["site"]) == {"site_b"}
    hidden.rename(labels)
    shutil.copy(study.folder / "right.nii.gz", study.label("site_b", "case_b"))
    segmented.clear()
    study.run()
    assert segmented == []
    assert outcome(study.out) == expected


def retrain(study):
    network = Threshold().set_weights(softmax=True)
    network[3].bias.data[1] -= 0.5
    study.save_model(network)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (retrain, "the model: 10 result"),
        (lambda study: {"preprocess.intensity": "minmax"}, "`preprocess`: 10 result"),
        (lambda study: {"largest_component": True}, "`largest_component`: 10 result"),
        (lambda study: {"methods.tent.lr": 0.2}, "settings: 5 result"),
        (lambda study: {"seeds": [1]}, "seed: 10 result"),
        (lambda study: {"reset": "never"}, "learnt beforehand.*: 2 result"),
        (lambda study: study.add_case("site_a", "case_b", seed=9), "the scan: 2 result"),
        (lambda study: study.add_case("site_a", "case_0", seed=9), "learnt beforehand.*: 3 result"),
        (lambda study: study.scan("site_a", "case_a").unlink(), "learnt beforehand.*: 2 result"),
    ],
    ids=["model", "preprocess", "largest", "lr", "seed", "reset", "scan", "earlier case", "fewer"],
)
def test_changed_inputs_are_refused_until_overwriting_is_asked_for(study, change, cause):
    study.run()
    before = stamps(study.out), outcome(study.out)
    overrides = change(study)
    with pytest.raises(InputError, match=f"(?s){cause}.*--overwrite"):
        study.run(overrides)
    assert (stamps(study.out), outcome(study.out)) == before
    study.run(overrides, overwrite=True)
    assert outcome(study.out).items() >= fresh_outcome(study, overrides).items()


def test_masks_of_an_old_model_do_not_outlive_overwriting(study):
    study.run()
    retrain(study)
    study.run(methods=["source"], overwrite=True)
    assert all("/source/" in name for name in images(study.out))


def test_overwriting_removes_nothing_if_the_new_study_cannot_run(study):
    study.run()
    before = outcome(study.out)
    with pytest.raises(InputError, match="source"):
        study.run({"reset": "case", "methods": [{"name": "tsd", "label": "tent"}]}, overwrite=True)
    assert outcome(study.out) == before


def test_a_mended_scan_joins_the_stream(study, caplog):
    expected = fresh_outcome(study)
    scan = study.scan("site_a", "case_b")
    whole = scan.read_bytes()
    scan.write_bytes(whole[:500])
    study.run()
    before = stamps(study.out)
    study.run()
    assert stamps(study.out) == before
    scan.write_bytes(whole)
    study.run()
    assert outcome(study.out) == expected
    assert "the 1 result(s) after site_a/case_b are computed again" in caplog.text


def test_a_full_disk_stops_the_run_clearly_and_it_resumes(study, monkeypatch):
    expected = fresh_outcome(study)
    count, fsync = itertools.count(), os.fsync

    def filling(descriptor):
        if next(count) >= 22:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        with pytest.raises(InputError, match="No space left on device"):
            study.run()
    study.run()
    assert outcome(study.out) == expected


def test_an_unfinished_run_among_the_scans_is_not_taken_for_more_of_them(study, monkeypatch):
    scans = study.folder / "site_a" / "images"
    arguments = {"sites": {"a": scans}, "out": scans / "run", "methods": ["source"]}
    with monkeypatch.context() as patch:
        patch.setattr(study_module, "_write_tables", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            study.run(**arguments)
    assert list(study.run(**arguments).cases["case"]) == ["case_a", "case_b", "case_c"]


def test_two_runs_cannot_share_a_folder(study):
    with (
        RunFolder(study.out).locked(),
        pytest.raises(InputError, match="another medtta is writing"),
    ):
        study.run()


def test_a_worker_of_an_earlier_run_cannot_write(tmp_path):
    earlier = RunFolder(tmp_path)
    with earlier.locked():
        earlier.check_ownership()
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="no longer holds"):
        earlier.check_ownership()


def test_another_tools_files_are_not_overwritten(study):
    study.out.mkdir()
    (study.out / "scores.csv").write_text("mine")
    with pytest.raises(InputError, match=r"already holds scores\.csv"):
        study.run(overwrite=True)
    assert (study.out / "scores.csv").read_text() == "mine"


def test_a_method_that_holds_slices_saves_no_state_and_still_resumes_exactly(study):
    note = {"methods": [{"name": "note", "every": 4, "batch_size": 2, "lr": 0.05}]}
    earlier = study.out / "state/adapters/note/all/of_an_earlier_version.safetensors"
    earlier.parent.mkdir(parents=True)
    save_file({".reservoir.item0": torch.ones(1, 16, 16)}, earlier)
    study.run(note)
    study.add_case("site_a", "case_z", seed=7)
    study.run(note)
    assert not list(study.out.rglob("*.safetensors"))
    assert outcome(study.out) == fresh_outcome(study, note)


@pytest.mark.parametrize("overwrite", [False, True])
def test_masks_whose_repeat_fails_are_kept_until_one_succeeds(study, monkeypatch, overwrite):
    def fail(*_):
        raise InputError("The GPU ran out of memory.")

    study.run()
    mask = study.out / "masks/tent/site_a/case_c.nii.gz"
    good = mask.read_bytes()
    if overwrite:
        retrain(study)
    else:  # which makes the method's later cases due again, if it fails
        mask.with_name("case_a.nii.gz").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Session, "segment", fail)
        study.run(overwrite=overwrite)
    assert not mask.exists()
    assert (study.out / "outdated/tent/site_a/case_c/masks/case_c.nii.gz").read_bytes() == good
    study.run()
    assert not (study.out / "outdated").exists()
    assert outcome(study.out) == fresh_outcome(study)

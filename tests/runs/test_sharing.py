"""Work that a run spares itself must change no mask."""

from dataclasses import replace

import pytest
import torch
from tiny_networks import adapt, scan, tiny
from tiny_study import LEARNER, Threshold, images

import medtta
from medtta.adapter.sharing import Shared
from medtta.models.network import Network


def test_guarded_methods_reuse_the_unadapted_logits_and_give_the_same_masks(study, monkeypatch):
    study.configure(methods=["auto", LEARNER | {"guard": True, "batch_size": 8}])
    passes, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda *given: passes.append(1) or forward(*given))
    shared, with_sharing = images(study.run().folder), len(passes)
    monkeypatch.setattr(Shared, "logits", lambda _, network, batch: network(batch))
    assert images(study.run(out=study.folder / "alone").folder) == shared
    assert len(passes) - with_sharing >= with_sharing + 2 * 5


@pytest.mark.parametrize(
    ("method", "running", "size"),
    [("source", True, 2), ("auto", True, 2), ("tent", True, 8), ("source", False, 8)],
)
def test_large_slices_come_in_smaller_batches_only_where_no_mask_depends_on_it(
    method, running, size
):
    network = Threshold()
    network[1] = torch.nn.BatchNorm2d(4, track_running_stats=running)
    case = medtta.adapt(network, method, device="cpu").as_case(torch.zeros(8, 1, 512, 512))
    assert len(case.batches[0]) == size


@pytest.mark.parametrize("output", ["softmax", "sigmoid"])
def test_a_large_case_is_judged_from_the_counts_that_source_left(output, monkeypatch):
    monkeypatch.setattr("medtta.dense.tensor_case._MOST_KEPT", 0)
    passes, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda *given: passes.append(1) or forward(*given))
    options = {"output": output, "batch_size": 2}

    def guarded(volume, shared):
        adapter = adapt(tiny(), "bn", guard=True, **options)
        adapter.share(replace(shared, writes=False, batches={}))
        passes.clear()
        logits = adapter.predict_volume(volume)
        return len(passes), (logits.tolist(), adapter.outcome, adapter.quality())

    shared, source = Shared(writes=True), adapt(tiny(), "source", **options)
    source.share(shared)
    source.predict_volume(volume := scan(1))
    (fewer, ours), (more, theirs) = guarded(volume, shared), guarded(volume, Shared())
    assert ours == theirs
    assert more - fewer == len(volume.split(2))
    volume[-1, 0, -1, -1] += 1
    assert guarded(volume, shared) == guarded(volume, Shared())


def test_a_network_with_many_outputs_takes_fewer_slices_at_once():
    adapter = medtta.adapt(torch.nn.Conv2d(1, 32, 1), "source", device="cpu")
    sizes = [len(indices) for indices, _ in adapter.stream(torch.zeros(5, 1, 256, 256))]
    assert sizes == [2, 2, 1]

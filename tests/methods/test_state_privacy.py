"""No saved state shows a patient."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_networks import adapt, calibration_of, tiny
from torch.nn.functional import avg_pool2d, normalize

from medtta import InputError
from medtta.adapter import Adapter
from medtta.adapter.registry import METHODS

EAGER = {"batch_size": 2, "every": 2, "capacity": 3, "gate": False, "guard": False}
SIZE = (14, 22)
SCAN = 2 * torch.randn(4, 1, *SIZE, generator=torch.Generator().manual_seed(0))


def shows_a_slice(file):
    """Whether any stretch of stored numbers follows a slice, be it shrunk, turned or rescaled."""
    views = [view for s in SCAN for view in (s, s.mT, avg_pool2d(s, 2), s[:, ::2, ::2])]
    for tensor in load_file(file).values():
        # Both with the channels apart, and with them interleaved.
        for numbers in (tensor, tensor.movedim(-1, 0)) if tensor.dim() else ():
            for view in (view.flatten() for view in views if view.numel() <= numbers.numel()):
                stretches = numbers.flatten().float().nan_to_num(0, 0, 0).unfold(0, len(view), 1)
                centred = normalize(stretches - stretches.mean(1, keepdim=True))
                if (centred @ normalize(view - view.mean(), dim=0)).abs().max() > 0.7:
                    return True
    return False


@pytest.mark.parametrize("method", METHODS)
def test_no_method_saves_anything_that_looks_like_a_slice(method, tmp_path):
    fields = METHODS[method].Settings.model_fields
    settings = {key: value for key, value in EAGER.items() if key in fields}
    adapter = adapt(tiny(), method, calibration=calibration_of(), **settings)
    adapter.predict_volume(SCAN)
    adapter.save(tmp_path / "state")
    assert not shows_a_slice(tmp_path / "state")
    assert all(t.shape[-2:] != SIZE for t in load_file(tmp_path / "state").values())


def test_that_search_finds_the_slices_that_note_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr(METHODS["note"], "holds_scans", frozenset())
    adapter = adapt(tiny(), "note")
    adapter.predict_volume(SCAN)
    adapter.save(tmp_path / "state")
    assert shows_a_slice(tmp_path / "state")


def keeping(what, **members):
    def step(self, batch):
        logits = self.network(batch)
        earlier, self.last = getattr(self, "last", None), what(batch, logits)
        return logits + (0 if earlier is None else float(earlier.mean()))

    return type("Keeper", (Adapter,), {"step": step, "learns": True, **members})


@pytest.mark.parametrize(
    "what", [lambda x, _: x, lambda x, _: x.flatten(2).numpy(), lambda _, logits: logits[0]]
)
def test_a_users_method_saves_no_picture_and_can_have_it_emptied(what, tmp_path):
    adapter = adapt(tiny(), keeping(what))
    adapter(SCAN)
    with pytest.raises(InputError, match=r"`self\.last` has the shape of a scan.*holds_scans"):
        adapter.save(tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_what_a_method_declares_is_emptied_in_it_and_in_its_file_alike(tmp_path):
    kind = keeping(lambda x, _: x, holds_scans={"last"})
    adapter, resumed = adapt(tiny(), kind), adapt(tiny(), kind)
    adapter(SCAN)
    adapter.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert not shows_a_slice(tmp_path / "state")
    assert torch.equal(adapter(SCAN), resumed(SCAN))

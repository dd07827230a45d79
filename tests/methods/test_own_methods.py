"""A researcher's own method: how it is found, what is kept for it, and how it is checked."""

import itertools
import random
from collections import Counter, defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tiny_networks import adapt, scan, tiny
from torch import nn

from medtta import InputError, check_adapter
from medtta.adapter import Adapter, GradientAdapter
from medtta.adapter.registry import method_names

X = scan(0)
MINE = """
from medtta.adapter import Adapter, Settings

class Mine(Adapter):
    class Settings(Settings):
        bias: float = 1.0

    def predict(self, batch):
        return self.network(batch) + self.settings.bias
"""


@dataclass(frozen=True, slots=True)
class Seen:
    mean: torch.Tensor


class Memory:
    def __init__(self):
        self.items = []


class Hoarder(GradientAdapter):
    """Keeps something of every kind, and lets each decide its logits."""

    in_the_class_body = []

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.after_init = [0.5]

    def setup(self):
        super().setup()
        self.count, self.best, self.mean, self.name_of_last = 0, float("inf"), None, None
        self.history, self.recent, self.sizes = [], deque(maxlen=3), set()
        self.by_class, self.votes, self.memory = defaultdict(list), Counter(), Memory()
        self.totals, self.dice, self.lots = np.zeros(2), random.Random(1), np.random.default_rng(1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.gain = torch.ones((), requires_grad=True)
        self.optimizer.add_param_group({"params": [self.gain], "initial_lr": 0.1})

    def objective(self, batch):
        mean = batch.mean()
        self.count += 1
        self.late = getattr(self, "late", Memory())
        self.best = min(self.best, float(mean))
        self.mean = mean if self.mean is None else self.mean.lerp(mean, 0.3)
        self.totals += [float(mean), 1]
        self.ratio = self.totals[0] / self.totals[1]
        self.sizes.add((self.count, -np.inf))
        self.votes[self.count % 2] += 1
        self.network.module[1].eps *= 2
        lists = [self.history, self.recent, self.by_class[self.count % 2], self.after_init]
        lists += [self.memory.items, self.late.items, self.in_the_class_body]
        for kept in lists:
            kept.append(Seen(mean))
        numbers = [self.count, self.best, self.mean, self.ratio, self.votes[1], len(self.sizes)]
        numbers += [self.dice.random(), self.lots.random(), self.history[0].mean, *map(len, lists)]
        logits = self.network(batch) * self.gain + sum(numbers)
        return logits, self.output.entropy(logits).mean()

    def descend(self, loss):
        loss.backward()
        if self.count % 3 == 0:  # gradients pile up in between
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()


def test_whatever_it_keeps_is_reset_rolled_back_and_saved(caplog):
    check_adapter(Hoarder)
    assert not caplog.records
    assert Hoarder.in_the_class_body == []


def test_a_rollback_by_the_guard_takes_back_lists_and_counters():
    class Collapsing(Adapter):
        learns = True

        def setup(self):
            self.count, self.seen, self.last = 0, [], None

        def step(self, batch):
            self.count, self.last = self.count + 1, batch
            self.seen.append(batch)
            return self.predict(batch) * torch.nan

    adapter = adapt(tiny(), Collapsing, guard=True)
    adapter.predict_volume(X)
    assert adapter.outcome.decision == "rolled back"
    assert (adapter.count, adapter.seen, adapter.last) == (0, [], None)


@pytest.mark.parametrize("name", ["ticks", "teacher"])
def test_a_state_that_would_load_incomplete_is_not_saved(name, tmp_path):
    class Awkward(Adapter):
        untracked = {"ticks", "teacher"} - {name}

        def setup(self):
            self.ticks, self.teacher = itertools.count(), None

        def step(self, batch):
            self.teacher = deepcopy(self.network)
            return self.teacher(batch)

    adapter = adapt(tiny(), Awkward)
    adapter(X)
    with pytest.raises(InputError, match=f"would lack what `self.{name}`.*untracked"):
        adapter.save(tmp_path / "state")
    assert not list(tmp_path.iterdir())


def remembers(self, batch):
    self.count = getattr(self, "count", 0) + 1
    return self.network(batch) + self.count


def hides(self, batch):
    self.ticks = getattr(self, "ticks", None) or itertools.count()
    return self.network(batch) + next(self.ticks)


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"step": remembers}, "learns = True"),
        ({"predict": remembers, "learns": True}, "`predict` must learn nothing"),
        ({"step": hides, "learns": True}, "(?s)loaded state.*rollback"),
        ({"step": lambda self, x: self.network(x) + torch.rand(())}, "self.generator"),
        ({"step": lambda self, x: self.network(x)[..., 1:]}, "shape"),
        ({"step": lambda self, x: self.network(x / x.std())}, "non-finite"),
    ],
)
def test_the_check_names_what_a_faulty_method_breaks(members, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_adapter(type("Faulty", (Adapter,), members))


def test_a_file_is_read_again_once_it_has_been_edited(tmp_path):
    for bias in ("1.0", "2.0"):
        (tmp_path / "mine.py").write_text(MINE.replace("1.0", bias))
        logits = adapt(nn.Identity(), f"{tmp_path}/mine.py:Mine")(X)
        assert torch.equal(logits, X + float(bias))


def test_an_installed_package_offers_a_method_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_package.py").write_text(MINE)
    (info := tmp_path / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[medtta.methods]\ntheirs = their_package:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert method_names()[-1] == "theirs"
    assert torch.equal(adapt(nn.Identity(), "theirs", bias=3)(X), X + 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.py:Mine", "No such file"), ("mine.py:Min", "Min"), ("mine.py:Settings", "subclass")],
)
def test_a_wrong_reference_gives_its_cause(name, message, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    with pytest.raises(InputError, match=message):
        adapt(tiny(), f"{tmp_path}/{name}")

import sys

import pytest
from tiny_study import TinyStudy, images, outcome, stamps
from typer.testing import CliRunner

from medtta import InputError
from medtta.adapter.registry import ENTRY_POINTS, METHODS
from medtta.cli.main import app
from medtta.config.loading import load_config
from medtta.methods.tent import Tent

MINE = """
from medtta.adapter import Adapter, Settings

class MineSettings(Settings):
    gain: float = 1.0

class Mine(Adapter):
    Settings = MineSettings
    search_space = {"gain": (0.0, 1.0)}
    learns = True

    def setup(self):
        self.peaks, self.count = [], 0

    def step(self, batch):
        self.peaks.append(float(batch.max()))
        self.count += 1
        shift = sum(self.peaks) / 100 + self.count / 50
        return self.network(batch + self.settings.gain * shift)
"""
LISTED = {"methods": [{"name": "mine.py:Mine", "label": "mine", "gain": 2}]}


class Assigned(Tent):
    pass


@pytest.fixture
def mine(study):
    (study.folder / "mine.py").write_text(MINE)
    return study


@pytest.mark.usefixtures("one_thread")
def test_it_resumes_exactly_after_a_move_and_runs_with_two_workers(mine, monkeypatch):
    monkeypatch.setitem(METHODS, "assigned", Assigned)
    both = {"methods": [*LISTED["methods"], "assigned"]}
    mine.scan("site_b", "case_a").write_bytes(b"not a scan")
    mine.run(both)
    before = stamps(mine.out)
    moved = TinyStudy(mine.folder.rename(mine.folder.with_name("moved")))
    moved.add_case("site_a", "case_z", seed=7)
    moved.run(both)
    results = moved.run(both, out=moved.folder / "fresh", workers=2)
    assert list(results.cases["status"]).count("failed") == 3
    assert before.items() < stamps(moved.out).items()
    assert outcome(moved.out) == outcome(moved.folder / "fresh")
    moved.run(LISTED | {"reset": "case"}, out=moved.folder / "forgetful")
    key = "probabilities/mine/site_a/case_z.nii.gz"
    assert images(moved.folder / "forgetful")[key] != images(moved.out)[key]


@pytest.mark.parametrize("name", ["mine.py:Mine", "mine:Mine", "Mine"])
def test_an_edit_is_noticed(mine, monkeypatch, name):
    (package := mine.folder / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine")
    (package / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\nMine = mine:Mine")
    monkeypatch.syspath_prepend(mine.folder)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    mine.run({"methods": name})
    (mine.folder / "mine.py").write_text(MINE.replace("/ 50", "/ 5"))
    with pytest.raises(InputError, match=r"the method's .*: 5 result\(s\), such as Mine/"):
        mine.run({"methods": name})


def test_check_and_tune_take_it_by_its_label(mine):
    keys = [
        "methods=mine.py:Mine",
        "methods.Mine.batch_size=6",
        "source={train: site_a, val: site_b}",
    ]
    arguments = [str(mine.config), *(part for key in keys for part in ("--set", key))]
    assert "Mine can run" in CliRunner().invoke(app, ["check", *arguments]).output
    assert CliRunner().invoke(app, ["tune", *arguments]).exit_code == 0
    tuned = load_config(mine.folder / "study.tuned.yaml", methods=["Mine"]).methods[1]
    assert (tuned.name, tuned.batch_size) == (f"{mine.folder / 'mine.py'}:Mine", 6)


def test_a_class_that_workers_cannot_import_is_named(study, monkeypatch):
    monkeypatch.setitem(METHODS, "local", type("Local", (Tent,), {"__module__": __name__}))
    with pytest.raises(InputError, match=r"The method local exists only in this process"):
        study.run(methods=["local"], workers=2)
    assert not study.out.exists()

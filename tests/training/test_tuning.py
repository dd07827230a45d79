import shutil

import pytest
import torch
from blob_study import write_study
from torch import nn

import medtta
from medtta.adapter.base import Adapter, Settings
from medtta.adapter.registry import METHODS
from medtta.config.loading import load_config
from medtta.data.io.mask import Mask
from medtta.data.io.volume import Axes, Grid
from medtta.errors import InputError
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.prepared import Prepared
from medtta.runs.source import candidates, dice_under_shifts, train_model, tune
from medtta.training.cases import SourceCase, case_dice
from medtta.training.fitting import Recipe


class ThresholdSettings(Settings):
    level: float = 5.0


class Threshold(Adapter):
    """Ignores the network, so the right setting is known: between background and blob."""

    Settings = ThresholdSettings
    search_space = {"level": (-5.0, 0.4, 5.0)}

    def predict(self, batch):
        return torch.cat([torch.zeros_like(batch), batch - self.settings.level], 1)


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "threshold", Threshold)
    overrides = {"methods": ["threshold", {"name": "tent", "lr": 0.5, "label": "007"}]}
    config = write_study(tmp_path, overrides)
    train_model(config, Recipe(steps=2, batch_size=2, lr=0.01))
    return config


def test_tuning_finds_the_best_setting_without_opening_a_site(study, tmp_path):
    shutil.rmtree(tmp_path / "away")
    trials = tune(study, out := tmp_path / "elsewhere" / "tuned.yaml")
    assert trials.query("chosen")["settings"].tolist() == ["", "level=0.4", ""]
    best = trials.query("settings == 'level=0.4'").iloc[0]
    assert best["none"] > max(0.99, best["resolution"])
    tuned = load_config(out)
    assert [tuned.settings_of(method) for method in tuned.methods] == [
        {},
        {"level": 0.4},
        {"lr": 0.5},
    ]
    assert tuned.methods[2].label == "007"
    assert tuned.out != study.out
    assert tuned.model_copy(update={"methods": study.methods, "out": study.out}) == study
    with pytest.raises(InputError, match="exists already"):
        tune(study, out)


def test_tuning_needs_validation_cases_and_something_to_tune(study, tmp_path):
    with pytest.raises(InputError, match=r"no `source\.val`"):
        tune(load_config(tmp_path / "study.yaml", {"source.val": None}), tmp_path / "tuned.yaml")
    with pytest.raises(InputError, match="left to tune"):
        tune(study.model_copy(update={"methods": study.methods[::2]}), tmp_path / "tuned.yaml")


def test_candidates_start_from_the_current_values_and_keep_fixed_ones():
    grid = candidates({"a": (1, 2, 3), "b": (4, 5)}, {"a": 2, "b": 9}, fixed={"b": 9})
    assert list(grid) == [{"a": 2}, {"a": 1}, {"a": 3}]


def test_dice_skips_a_structure_that_neither_mask_has():
    scores = torch.eye(4)[[1, 1, 0, 2]].T.reshape(1, 4, 1, 4)
    case = SourceCase(scores, torch.tensor([1, 0, 0, 0], dtype=torch.uint8).view(1, 1, 1, 4))
    assert case_dice(medtta.adapt(nn.Identity(), "source"), case) == pytest.approx((2 / 3 + 0) / 2)


def test_every_candidate_meets_the_same_shifts_and_is_cut_at_the_models_threshold():
    slices = torch.randn(2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    grid, channel_labels = Grid.of_pictures((2, 16, 16)), ChannelLabels(thresholds=(0.7,))
    scan = Prepared(slices, grid, Axes((0, 1, 2)), channel_labels=channel_labels)
    cases = [(scan, Mask((slices[:, 0] > 0.7).byte().numpy(), grid))].copy
    adapter = medtta.adapt(nn.Identity(), "source")
    first, again = (dice_under_shifts(adapter, cases, reset_each_case=False, seed=1) for _ in "ab")
    assert first == again
    assert first.pop("none") == 1
    assert max(first.values()) < 1

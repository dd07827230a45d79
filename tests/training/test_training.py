import os
from pathlib import Path

import pytest
import torch
from blob_study import NETWORK, write_study
from typer.testing import CliRunner

import medtta
from medtta.cli.main import app
from medtta.engine.pipeline import Pipeline
from medtta.errors import InputError
from medtta.models.checkpoints import build_network
from medtta.models.loading import load_model
from medtta.models.network import weights_hash
from medtta.norms import IABN
from medtta.runs.source import train_model
from medtta.training.cases import SourceCase, case_dice
from medtta.training.fitting import Lesson, Recipe, as_by_another_scanner, train

RECIPE = Recipe(steps=25, batch_size=2, lr=0.05)
BRIEF = Recipe(steps=2, batch_size=2, lr=0.01, flips=True)
DEEPLY_SUPERVISED = {
    "model.class": "monai.networks.nets.DynUNet",
    "model.args": {key: NETWORK[key] for key in ("spatial_dims", "in_channels", "out_channels")}
    | {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
    | {"filters": [4, 4, 4], "deep_supervision": True},
}


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model.args.norm": "instance", "model.path": "model.pt"},
        {"model.args.out_channels": 1},
        {"model.args.in_channels": 3, "model.context": 1},
        {"model.args.spatial_dims": 3, "model.patch": [4, 16, 16]},
        DEEPLY_SUPERVISED,
    ],
    ids=["batch norm", "instance norm", "sigmoid", "2.5D", "3D", "deep supervision"],
)
def test_the_saved_model_has_learnt_the_task(tmp_path, overrides):
    config = write_study(tmp_path, overrides)
    reported = train_model(config, RECIPE)
    reloaded = Pipeline(config)
    adapter = reloaded.baseline
    assert reported == pytest.approx(case_dice(adapter, reloaded.source_cases("val")[0]))
    assert reported > 0.75


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_a_model_trained_with_iabn_loads_and_runs_as_iabn(tmp_path, name):
    config = write_study(tmp_path, {"model.path": name})
    train_model(config, BRIEF, iabn=True)
    network = load_model(config.model).network
    layers = [layer for layer in network.modules() if hasattr(layer, "running_mean")]
    assert layers
    assert all(isinstance(layer, IABN) and layer.num_batches_tracked == 2 for layer in layers)
    batch = 5 * torch.rand(2, 1, 8, 8)
    logits = medtta.adapt(network, "source", precision="fp32")(batch)
    torch.testing.assert_close(logits, network(batch), atol=1e-4, rtol=1e-4)


def test_the_seed_decides_the_weights_and_nothing_is_replaced_unasked(tmp_path):
    config = write_study(tmp_path)
    train_model(config, BRIEF)
    first = config.model.path.read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        train_model(config, BRIEF)
    train_model(config, BRIEF, overwrite=True)
    assert config.model.path.read_bytes() == first


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="lists mapped files")
def test_no_file_is_deleted_while_it_is_mapped_which_windows_forbids(tmp_path, monkeypatch):
    unlink = os.unlink

    def as_on_windows(path, **options):
        if f"/{Path(path).name}\n" in Path("/proc/self/maps").read_text():
            pytest.fail(f"{path} is still mapped")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", as_on_windows)
    config = write_study(tmp_path)
    train_model(config, BRIEF)
    assert config.model.path.is_file()


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 16, 16), (2, 4, 16, 16)])
def test_robust_examples_keep_their_scale_and_only_tone_curves_reverse_contrast(shape):
    image = torch.ones(shape)
    image[..., ::2, :] = 3
    generator, reversed_ = torch.Generator().manual_seed(0), {}
    for tone in (False, True):
        drawn = torch.stack([as_by_another_scanner(image, generator, tone) for _ in range(100)])
        torch.testing.assert_close(drawn.flatten(1).mean(1), torch.full([100], 2.0))
        contrast = (drawn[..., ::2, :] - drawn[..., 1::2, :]).flatten(1).mean(1)
        reversed_[tone] = int((contrast < -1).sum())
    assert reversed_[False] == 0 < reversed_[True]


def test_the_flag_for_robust_training_changes_the_weights(tmp_path):
    config, weights = write_study(tmp_path), set()
    for flags in ([], ["--augment", "plain"], ["--augment", "robust"]):
        arguments = ["train", str(tmp_path / "study.yaml"), "--steps", "2", "--overwrite", *flags]
        assert CliRunner().invoke(app, arguments).exit_code == 0
        weights.add(config.model.path.read_bytes())
    assert len(weights) == 2


@pytest.mark.parametrize("channels", [1, 2], ids=["sigmoid", "softmax"])
def test_what_a_label_holds_in_its_unlabelled_voxels_changes_no_weight(tmp_path, channels):
    config = write_study(tmp_path, {"model.args.out_channels": channels})
    slices = torch.randn(4, 1, 16, 16)
    unlabelled = torch.zeros(slices.shape, dtype=torch.bool)
    unlabelled[..., 8:] = True
    weights = []
    for hidden, marked in [(0, unlabelled), (1, unlabelled), (0, None)]:
        torch.manual_seed(0)
        network = build_network(config.model)
        targets = (slices > 0).to(torch.uint8).masked_fill(unlabelled, hidden)
        train(network, [Lesson([SourceCase(slices, targets, marked)])], BRIEF)
        weights.append(weights_hash(network))
    assert weights[0] == weights[1] != weights[2]


def test_iabn_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(InputError, match="no batch norm for IABN"):
        train_model(write_study(tmp_path, {"model.args.norm": "instance"}), BRIEF, iabn=True)


def test_a_scan_without_a_label_is_named(tmp_path):
    config = write_study(tmp_path)
    (tmp_path / "train" / "labels" / "case1.nii.gz").unlink()
    with pytest.raises(InputError, match="1 of 2 scans have no label, such as case1"):
        train_model(config, BRIEF)

import json

import pytest
import torch
import yaml
from monai.networks.nets import SwinUNETR, UNet
from scan_files import nifti

from medtta.config.model import ModelSpec
from medtta.data.io.reading import read_scan
from medtta.errors import InputError
from medtta.models.checkpoints import build_network
from medtta.models.loading import load_model

ARGS = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "channels": [2, 4], "strides": [2]}
SWIN = "monai.networks.nets.SwinUNETR"
WINDOW = {"patch": (8, 8, 4), "overlap": 0.25, "blend": "constant"}
CONFIG = {
    "imports": ["$import os"],
    "device": "$torch.device('cpu')",
    "sizes": {"window": [8, 8, 4], "classes": 2},
    "network_def": {"_target_": "UNet", **ARGS, "out_channels": "@sizes::classes"},
    "network": "$@network_def.to(@device)",
    "inferer": {"_target_": "SlidingWindowInferer", "roi_size": "@sizes#window"},
}


@pytest.fixture
def bundle(tmp_path):
    def write(changes=(), names=("background", "spleen"), suffix="json"):
        for folder in ("configs", "models", "scripts"):
            (tmp_path / folder).mkdir(exist_ok=True)
        torch.save(UNet(**ARGS).state_dict(), tmp_path / "models" / "model.pt")
        output = {"num_channels": 2, "channel_def": dict(enumerate(names))}
        metadata = {"network_data_format": {"outputs": {"pred": output}}}
        (tmp_path / "configs" / "metadata.json").write_text(json.dumps(metadata))
        dump = json.dumps if suffix == "json" else yaml.safe_dump
        (tmp_path / "configs" / f"inference.{suffix}").write_text(dump(CONFIG | dict(changes)))
        return tmp_path

    return write


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_a_plainly_defined_network_needs_no_trust(bundle, suffix):
    folder = bundle(suffix=suffix)
    loaded = load_model(ModelSpec(path=folder))
    saved = torch.load(folder / "models" / "model.pt")
    torch.testing.assert_close(loaded.network.state_dict(), saved)
    assert (loaded.options, loaded.classes) == (WINDOW, {1: "spleen"})


def test_a_sigmoid_bundle_numbers_its_channels_from_one(bundle):
    activation = {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}
    folder = bundle({"postprocessing": {"transforms": [activation]}}, names=("core", "whole"))
    loaded = load_model(ModelSpec(path=folder, patch=(4, 4, 4)))
    assert loaded.options == WINDOW | {"output": "sigmoid", "patch": (4, 4, 4)}
    assert loaded.classes == {1: "core", 2: "whole"}


def test_an_expression_runs_only_with_trust(bundle, tmp_path):
    trace = tmp_path / "ran"
    folder = bundle({"sizes": {"window": [8, 8, 4], "classes": f"$os.mkdir({str(trace)!r}) or 2"}})
    with pytest.raises(InputError, match=r"would run Python.*trust: true"):
        load_model(ModelSpec(path=folder))
    load_model(ModelSpec(path=folder, class_name="monai.networks.nets.UNet", args=ARGS))
    assert not trace.exists()
    assert isinstance(load_model(ModelSpec(path=folder, trust=True)).network, UNet)
    assert trace.exists()


def test_the_bundles_own_class_is_imported_only_with_trust(bundle):
    folder = bundle({"network_def": {"_target_": "scripts.own.Own", **ARGS}})
    code = folder / "scripts" / "own.py"
    code.write_text("from monai.networks.nets import UNet\nclass Own(UNet): pass")
    with pytest.raises(InputError, match="trust: true"):
        load_model(ModelSpec(path=folder))
    loaded = load_model(ModelSpec(path=folder, trust=True))
    assert type(loaded.network).__name__ == "Own"
    assert code in loaded.files


def test_arithmetic_needs_no_trust_and_cannot_exhaust_memory(bundle):
    sizes = {"window": "$[2 * @sizes::side] * 2 + [@sizes#side]", "side": 4}
    folder = bundle({"sizes": sizes | {"classes": "$len(@names) + 1"}, "names": ["spleen"]})
    assert load_model(ModelSpec(path=folder)).options == WINDOW
    with pytest.raises(InputError, match="expand to over"):
        load_model(ModelSpec(path=bundle({"sizes": {"classes": "$[0] * 10000000000"}})))


@pytest.mark.parametrize("target", ["UNet", "monai.networks.nets.unet.UNet", "scripts.mine.Mine"])
def test_the_users_args_override_the_bundles(bundle, target):
    wrong = {"_target_": target, **ARGS, "out_channels": "$missing.count()"}
    folder = bundle({"network_def": wrong})
    (folder / "scripts" / "mine.py").write_text("from monai.networks.nets import UNet as Mine")
    spec = ModelSpec(path=folder, args={"out_channels": 2}, trust="scripts" in target)
    assert load_model(spec).network.out_channels == 2


def test_an_argument_that_monai_has_retired_is_left_out(bundle):
    args = {"in_channels": 1, "out_channels": 2, "feature_size": 12, "depths": [1] * 4}
    args["spatial_dims"] = 2
    folder = bundle({"network_def": {"_target_": "SwinUNETR", "img_size": 96, **args}})
    retired = args | {"img_size": 96}  # which an older MONAI requires
    saved = build_network(ModelSpec(path=folder, class_name=SWIN, args=retired))
    torch.save(saved.state_dict(), folder / "models" / "model.pt")
    assert isinstance(load_model(ModelSpec(path=folder)).network, SwinUNETR)


def loader(path, **more):
    return {
        "_target_": "CheckpointLoader",
        "load_path": path,
        "load_dict": {"ema": "@network"},
    } | more


NAMING = [
    {"handlers": [loader("$@bundle_root + '/models/' + ('model.pt' if @first else @name)")]},
    {"checkpointloader": loader("$os.path.join(@bundle_root, 'models', @name)")},
    {"evaluator": {"val_handlers": [loader("$f'{@bundle_root}/models/{@name}'")]}},
    {"handlers": [loader("models/model.pt", _disabled_=True), loader("./models/b/model.pt")]},
    {"handlers": [loader("/authors/bundle/models/b/model.pt")]},
    {"initialize": ["$@network.load_state_dict(torch.load('models/' + @name)['ema'])"]},
]


@pytest.mark.parametrize("naming", NAMING)
def test_the_weights_are_those_that_the_config_loads_or_none(bundle, naming):
    folder = bundle(naming | {"name": "b/model.pt", "first": False})
    with pytest.raises(InputError, match=r"b/model\.pt: no such file"):
        load_model(ModelSpec(path=folder))
    (folder / "models/b").mkdir()
    saved = {name: UNet(**ARGS).state_dict() for name in ("model", "ema")}
    torch.save(saved, folder / "models/b/model.pt")
    weights = load_model(ModelSpec(path=folder)).network.state_dict()
    torch.testing.assert_close(weights, saved["ema"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"handlers": [loader("$sorted(os.listdir('models'))[-1]")]}, "`load_path` would run"),
        ({"handlers": [loader("models/model.pt"), loader("models/b.pt")]}, "model.pt and b.pt"),
        ({"run": "$@network.load_state_dict(fetch())"}, "cannot tell which checkpoint"),
        ({"evaluator": {"_target_": "EnsembleEvaluator"}}, "its EnsembleEvaluator"),
        ({"network": "$scripts.Mirrored(@network_def)"}, "`network` would run"),
        ({"evaluator": {"inferer": {"_target_": "scripts.Own"}}}, "its inferer, scripts.Own"),
    ],
)
def test_nothing_else_is_run_in_the_place_of_what_the_config_names(bundle, changes, cause):
    with pytest.raises(InputError, match=cause):
        load_model(ModelSpec(path=bundle(changes)))


def test_a_folder_that_was_commissioned_with_other_names_keeps_its_weights(bundle, tmp_path):
    bundle({"handlers": [loader("models/fold/best.pt")]})
    (tmp_path / "model").mkdir()
    for name in ("configs", "models"):
        (tmp_path / name).rename(tmp_path / "model" / name)
    (tmp_path / "commission.json").touch()
    assert (
        tmp_path / "model/models/model.pt" in load_model(ModelSpec(path=tmp_path / "model")).files
    )


def test_channels_that_may_not_include_the_background_need_the_output_stated(bundle):
    folder = bundle(names=("liver", "spleen"))
    with pytest.raises(InputError, match="'liver', may not be the background"):
        load_model(ModelSpec(path=folder))
    assert load_model(ModelSpec(path=folder, output="sigmoid")).classes == {1: "liver", 2: "spleen"}


def test_a_named_reader_needs_no_library_and_keeps_its_axis_order(bundle, tmp_path):
    load = {"_target_": "LoadImaged", "keys": "image", "reader": "ITKReader"}
    folder = bundle({"preprocessing": [load | {"reverse_indexing": True}]})
    pipeline = load_model(ModelSpec(path=folder), own_preprocess=True).preprocess
    assert pipeline.prepare(read_scan(nifti(tmp_path / "a.nii"))).slices.shape == (4, 1, 5, 6)


def test_circular_references_are_refused(bundle):
    with pytest.raises(InputError, match="references loop"):
        load_model(ModelSpec(path=bundle({"sizes": {"classes": "@sizes::classes"}})))

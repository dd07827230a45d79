import json

import pytest
import torch
import yaml
from monai.networks.nets import SwinUNETR, UNet

from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.building import build_network
from medtta.models.loading import load_model

ARGS = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "channels": [2, 4], "strides": [2]}
SWIN = "monai.networks.nets.SwinUNETR"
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
    assert (loaded.options, loaded.classes) == ({"patch": (8, 8, 4)}, {1: "spleen"})


def test_a_sigmoid_bundle_numbers_its_channels_from_one(bundle):
    activation = {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}
    folder = bundle({"postprocessing": {"transforms": [activation]}}, names=("core", "whole"))
    loaded = load_model(ModelSpec(path=folder, patch=(4, 4, 4)))
    assert loaded.options == {"output": "sigmoid", "patch": (4, 4, 4)}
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
    assert load_model(ModelSpec(path=folder)).options == {"patch": (8, 8, 4)}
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


def test_the_weights_are_those_that_the_config_loads(bundle):
    loader = {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/' + @name"}
    name = "$'model.pt' if @highres else 'model_lowres.pt'"
    folder = bundle({"handlers": [loader], "name": name, "highres": False})
    torch.save(coarse := UNet(**ARGS).state_dict(), folder / "models" / "model_lowres.pt")
    torch.testing.assert_close(load_model(ModelSpec(path=folder)).network.state_dict(), coarse)


def test_circular_references_are_refused(bundle):
    with pytest.raises(InputError, match="references loop"):
        load_model(ModelSpec(path=bundle({"sizes": {"classes": "@sizes::classes"}})))

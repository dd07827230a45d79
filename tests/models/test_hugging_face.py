import numpy as np
import pytest
import torch
from nnunet_folders import edit_json
from PIL import Image
from scipy import ndimage
from transformers import (
    SegformerConfig,
    SegformerForSemanticSegmentation,
    SegformerImageProcessor,
    SegformerModel,
)

import medtta
from medtta.commissioning.export import write_model
from medtta.config.model import ModelSpec
from medtta.errors import InputError
from medtta.models.loading import load_model

TINY = SegformerConfig(
    num_encoder_blocks=2,
    depths=[1, 1],
    sr_ratios=[2, 1],
    hidden_sizes=[8, 16],
    patch_sizes=[7, 3],
    strides=[4, 2],
    num_attention_heads=[1, 2],
    decoder_hidden_size=16,
    initializer_range=0.3,
    id2label={0: "background", 1: "polyp"},
)


@torch.no_grad()
def test_a_segformer_gives_the_masks_of_its_own_processor_and_adapts(tmp_path):
    torch.manual_seed(1)
    model = SegformerForSemanticSegmentation(TINY).eval()
    processor = SegformerImageProcessor(size={"height": 64, "width": 64})
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(150, 200, 3)), (1, 1, 0))
    picture = Image.fromarray((128 + 200 * noise).clip(0, 255).astype(np.uint8))
    (tmp_path / "site").mkdir()
    picture.save(tmp_path / "site" / "a.png")
    inputs = processor(picture, return_tensors="pt")
    model.decode_head.classifier.bias -= model(**inputs).logits.mean((0, 2, 3))
    [theirs] = processor.post_process_semantic_segmentation(model(**inputs), [(150, 200)])
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")

    config = {"model": {"path": tmp_path / "model"}, "sites": {"site": tmp_path / "site"}}
    methods = ["auto", {"name": "tsd", "predict": "after"}]
    with torch.enable_grad():
        run = medtta.run(
            config | {"precision": "fp32", "methods": methods, "out": tmp_path / "run"}
        )
    assert set(run.cases["status"]) == {"ok"}
    assert "estimated_dice_polyp" in run.cases
    ours = np.array(Image.open(tmp_path / "run/masks/source/site/a.png")) > 0
    assert 0.2 < ours.mean() < 0.8
    assert (ours == theirs.numpy()).mean() > 0.97

    for file in (tmp_path / "model").glob("*.json"):
        edit_json(file, lambda settings: settings.update(validation={"Doe_Jane": 0.9}))
    spec = ModelSpec(path=tmp_path / "model")
    write_model(spec, network := load_model(spec).network, tmp_path / "copy")
    copy = load_model(ModelSpec(path=tmp_path / "copy" / "model"), own_preprocess=True)
    torch.testing.assert_close(copy.network.state_dict(), network.state_dict())
    assert copy.preprocess == load_model(spec, own_preprocess=True).preprocess
    assert not any(b"Doe_Jane" in file.read_bytes() for file in copy.files)


def test_weights_that_would_go_unused_are_refused(tmp_path):
    deeper = SegformerConfig(**TINY.to_dict() | {"depths": [2, 1]})
    SegformerForSemanticSegmentation(deeper).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(depths=[1, 1]))
    with pytest.raises(InputError, match=r"layers that its config\.json leaves out"):
        load_model(ModelSpec(path=tmp_path))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="merge_and_unload"):
        load_model(ModelSpec(path=tmp_path))


def test_an_encoder_without_its_head_is_refused(tmp_path):
    SegformerModel(TINY).save_pretrained(tmp_path)
    with pytest.raises(
        InputError, match=r"lacks \d+ of the network's weights, such as decode_head"
    ):
        load_model(ModelSpec(path=tmp_path))

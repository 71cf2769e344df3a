"""What `save_pretrained` writes of a model that has changed, and sentence checkpoints."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import pullback as pb
from pullback import nn

DENSE = "2_Dense/model.safetensors"


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_sentence_model(folder, bias=True, **pooling):
    tiny.write(folder, architectures=["LlamaModel"])
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    write_json(folder / "modules.json", [{"path": at, "type": kind} for at, kind in steps.items()])
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "mean", **pooling})
    sizes = {"in_features": tiny.WIDTH, "out_features": 3}
    write_json(folder / "2_Dense/config.json", sizes | {"bias": bias})
    shapes = {"linear.weight": (3, tiny.WIDTH)} | ({"linear.bias": (3,)} if bias else {})
    save_file({key: np.full(n, 0.01, np.float32) for key, n in shapes.items()}, folder / DENSE)
    return folder


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("target", [".", "copy"])
def test_a_trained_dense_layer_is_saved(tmp_path, target, bias):
    before = load_file(write_sentence_model(tmp_path, bias) / DENSE)
    model = pb.models.load(tmp_path, head="sentence-embedding")
    for x in model.head.parameters():
        x[...] = -2 * x
    model.save_pretrained(tmp_path / target)
    after = load_file(tmp_path / target / DENSE)
    assert {k: x.tolist() for k, x in after.items()} == {
        k: (-2 * x).tolist() for k, x in before.items()
    }
    again = pb.models.load(tmp_path / target, head=False)
    np.testing.assert_allclose(again.embed("a text"), model.embed("a text"), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m, "lm_head", nn.Linear(tiny.WIDTH, tiny.VOCABULARY)), "lm_head.bias"),
        (lambda m: m.layers.append(nn.LayerNorm(tiny.WIDTH)), "layers.2.weight"),
        (lambda m: setattr(m, "probe", nn.weight_norm(nn.Linear(2, 2, False))), "probe.weight"),
    ],
)
def test_a_weight_that_would_be_left_out_is_named(tmp_path, change, name):
    change(model := pb.models.load(tiny.write(tmp_path)))
    with pytest.raises(ValueError, match=f"no place for {name}"):
        model.save_pretrained(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("narrow", [None, "int8", 4])
def test_quantised_and_adapted_weights_have_their_places(tmp_path, narrow, tied):
    weights = {k: x for k, x in tiny.random_weights().items() if not (tied and "lm_head" in k)}
    tiny.write(tmp_path, weights, tie_word_embeddings=tied)
    model = pb.models.load(tmp_path, quantize="int8" if narrow == "int8" else None)
    nn.lora(nn.quantize(model, 4) if narrow == 4 else model, 2).save_pretrained(tmp_path / "copy")
    expected = tiny.logits(load_file(tmp_path / "copy/model.safetensors"), [5, 80, 17])
    np.testing.assert_allclose(model([5, 80, 17]), expected, atol=1e-3)


def test_pooling_that_leaves_out_the_prompt_is_refused(tmp_path):
    model = pb.models.load(write_sentence_model(tmp_path, include_prompt=False))
    assert model.embed("a text").shape == (3,)  # there is no prompt to leave out
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    with pytest.raises(ValueError, match="include_prompt=False is not implemented"):
        model.embed("a text")

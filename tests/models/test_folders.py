import json
import sys

import ml_dtypes
import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

import pullback as pb
from pullback import nn

WEIGHTS, TOKENS = tiny.random_weights(), [5, 80, 17, 200, 3, 3, 99, 140]
KEY = "model.layers.1.mlp.up_proj.weight"


def without(*keys):
    return {key: x for key, x in WEIGHTS.items() if key not in keys}


def assert_gives(model, weights):
    ours = model([TOKENS])
    assert ours.dtype == pb.float32
    np.testing.assert_allclose(np.asarray(ours)[0], tiny.logits(weights, TOKENS), atol=1e-4)


def test_logits(tmp_path, tier):
    pb.random.seed(0)
    first = pb.random.normal(3).tolist()
    pb.random.seed(0)
    model = pb.models.load(str(tiny.write(tmp_path)), device="cpu")
    assert pb.random.normal(3).tolist() == first  # it drew no initial weights
    assert not any(module.training for module in model.modules())
    assert_gives(model, WEIGHTS)
    assert model(TOKENS).shape == (len(TOKENS), tiny.VOCABULARY)


def test_bfloat16_stays_narrow_unless_asked(tmp_path):
    narrow = {key: x.astype(ml_dtypes.bfloat16) for key, x in WEIGHTS.items()}
    for stored, dtype, kept in [
        (narrow, None, pb.bfloat16),
        (narrow, pb.float32, pb.float32),
        (WEIGHTS, "bfloat16", pb.bfloat16),
    ]:
        model = pb.models.load(tiny.write(tmp_path, stored), dtype=dtype)
        assert {x.dtype for x in model.parameters()} == {kept}
        assert_gives(pb.jit(model), narrow)


def test_int8(tmp_path):
    weights = without("lm_head.weight") | {KEY: WEIGHTS[KEY] * (np.arange(48) > 0)[:, None]}
    model = pb.models.load(tiny.write(tmp_path, weights, tie_word_embeddings=True), quantize="int8")
    assert {x.dtype for x in model.state_dict().values() if x.ndim == 2} == {pb.int8}
    assert model.lm_head.weight is model.embed_tokens.weight

    def rounded(x):
        step = np.abs(x).max(axis=1, keepdims=True) / 127
        return np.rint(x / np.maximum(step, 1e-30)) * step

    weights = {key: rounded(x) if x.ndim == 2 else x for key, x in weights.items()}
    assert_gives(pb.jit(model), weights)
    assert model.generate(TOKENS, 5).tolist() == tiny.greedy(weights, TOKENS, 5)


def test_ties(tmp_path):
    table = WEIGHTS["model.embed_tokens.weight"]
    only_head = without("model.embed_tokens.weight") | {"lm_head.weight": table}
    for weights in (without("lm_head.weight"), only_head, WEIGHTS | only_head):
        model = pb.models.load(tiny.write(tmp_path, weights, tie_word_embeddings=True))
        assert model.lm_head.weight is model.embed_tokens.weight
        assert_gives(model, without("lm_head.weight"))
    assert_gives(pb.models.load(tiny.write(tmp_path, tie_word_embeddings=True)), WEIGHTS)


def test_shards_with_old_names_and_unused_tensors(tmp_path):
    (tiny.write(tmp_path) / "model.safetensors").unlink()
    weights = {
        k.removeprefix("model.").replace("norm.weight", "norm.gamma"): x for k, x in WEIGHTS.items()
    }
    weights["layers.0.self_attn.rotary_emb.inv_freq"] = np.arange(4)
    homes = {key: f"part-{i % 3}.safetensors" for i, key in enumerate(weights)}
    for name in set(homes.values()):
        save_file({key: x for key, x in weights.items() if homes[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_gives(pb.models.load(tmp_path), WEIGHTS)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="part-1"):
        pb.models.load(tmp_path)


def test_the_gradient_agrees_with_differences(tmp_path):
    def loss(model):
        return nn.cross_entropy(model(TOKENS[:-1]), TOKENS[1:])

    def reference(step):
        logits = tiny.logits(WEIGHTS | {KEY: WEIGHTS[KEY] + step * direction}, TOKENS[:-1])
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[range(7), TOKENS[1:]])

    direction = np.random.default_rng(1).normal(size=WEIGHTS[KEY].shape)
    grads = pb.grad(loss)(pb.models.load(tiny.write(tmp_path), dtype=pb.float64))
    slope = np.vdot(np.asarray(grads.layers[1].mlp.up_proj.weight), direction)
    assert slope == pytest.approx((reference(1e-6) - reference(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "'mamba' .MambaForCausal"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering.*head=F"),
        ({"hidden_act": "laplace"}, "hidden_act='laplace'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.*'dynamic'"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope_parameters.*'proportional'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "has no factor"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        (
            {"model_type": "bert", "architectures": [], "position_embedding_type": "relative_key"},
            "relative_key",
        ),
        ({"model_type": "bert", "architectures": [], "is_decoder": True}, "is_decoder"),
        ({"model_type": "whisper", "scale_embedding": True}, "scale_embedding"),
        ({"model_type": "gpt2"}, "has no n_embd"),
        ({"hidden_size": "32"}, "hidden_size='32'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight.* is missing"),
        ({"num_hidden_layers": 1}, "no place for: model.layers.1.input_layernorm.weight and 8"),
        ({"attention_bias": True}, "q_proj.bias.* is missing"),
        ({"intermediate_size": 40}, r"gate_proj.weight has shape \(48, 32\).*\(40, 32\)"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        pb.models.load(tiny.write(tmp_path, **config))


@pytest.mark.parametrize("key", [KEY, "lm_head.weight"])
def test_a_missing_weight_is_named(tmp_path, key):
    with pytest.raises(ValueError, match=f"{key}.* is missing"):
        pb.models.load(tiny.write(tmp_path, without(key)))


@pytest.mark.parametrize(
    "key", ["model.layers.0.self_attn.q_proj.bias", "model.layers.1.q_norm.weight", "lm_head.bias"]
)
def test_a_weight_without_a_place_is_named(tmp_path, key):
    weights = without("lm_head.weight") | {key: np.ones(32), "v_head.weight": np.ones(32)}
    with pytest.raises(ValueError, match=f"no place for: {key}. Correct"):
        pb.models.load(tiny.write(tmp_path, weights, tie_word_embeddings=True))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (folder := tmp_path / "llama").mkdir()
    tiny.write(folder)
    assert_gives(pb.models.load("~/llama"), WEIGHTS)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_damaged_and_missing_files(tmp_path, name):
    path = tiny.write(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{name} is (not valid JSON|truncated)"):
        pb.models.load(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        pb.models.load(tmp_path)


def test_files_may_start_with_a_byte_order_mark(tmp_path):
    wanted = pb.models.load_tokenizer(tiny.write(tmp_path)).encode("Où?").ids
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert pb.models.load_tokenizer(tmp_path).encode("Où?").ids == wanted
    assert pb.models.load(tmp_path)(wanted).shape == (4, tiny.VOCABULARY)


def test_bad_arguments(tmp_path, monkeypatch):
    tiny.write(tmp_path)
    for options in ({"quantize": "int4"}, {"dtype": "int8"}, {"device": "tpu"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options.values()))):
            pb.models.load(tmp_path, **options)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        pb.models.load(str(tmp_path / "absent"))
    with pytest.raises(NotADirectoryError, match="name the folder"):
        pb.models.load(tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_gives(pb.models.load(tmp_path), WEIGHTS)  # a folder needs no extra
    with pytest.raises(ImportError, match=r'pip install "\.\[models\]"'):
        pb.models.load("some/model")

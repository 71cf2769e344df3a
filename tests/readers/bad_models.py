"""The configs and chat templates of pretrained models."""

import json
from functools import cache
from unittest import mock

import numpy as np
import safetensors.numpy
from mutation import VALUES, changed, damaged, edited, excessive, refusing

import pullback as pb
from pullback.models import _chat, _loading
from pullback.models._config import Config
from pullback.models._weights import Weights

SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "intermediate_size", "vocab_size"], 8),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "max_position_embeddings"], 8),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_mel_bins", "max_source_positions"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "patch_size"], 2),
    **dict.fromkeys(["head_dim", "image_size", "embedding_size", "n_positions"], 4),
    **dict.fromkeys(["dim", "hidden_dim", "d_ff", "d_kv"], 8),
    **dict.fromkeys(["n_layers", "num_layers", "num_conv_pos_embedding_groups"], 1),
    **dict.fromkeys(["n_heads", "num_heads", "num_conv_pos_embeddings"], 2),
    "conv_dim": [4], "conv_kernel": [2], "conv_stride": [1],
    "max_target_positions": 4, "depths": [1], "hidden_sizes": [8], "id2label": {"0": "a", "1": "b"},
}  # fmt: skip
STRETCHES = [
    None,
    {"rope_type": "linear", "factor": 2},
    {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4},
    {"rope_type": "yarn", "factor": 2, "beta_fast": 8, "mscale": 1, "mscale_all_dim": 2},
    {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [2, 3], "attention_factor": 2},
]
TOKENS, PIXELS = [[3, 2, 5]], np.linspace(-1, 1, 48).reshape(1, 3, 4, 4)
INPUTS = {"whisper": [PIXELS[:, 0, :2], TOKENS], "wav2vec2": [PIXELS[0, 0]]}
INPUTS |= {name: [PIXELS] for name in ("vit", "dinov2", "resnet")}


def result(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    with refusing("config|weight|architecture|the model takes|must be"):
        model = pb.models.load(folder)
        return np.asarray(model(*INPUTS.get(folder.name, [TOKENS])))


@cache
def family(root, name):
    """A folder with the weights that the loader asks for, and the options that it looks at."""
    (folder := root / name).mkdir()
    rng, weights, options = np.random.default_rng(0), {}, set()

    def made(self, key, *shape):
        self._keys[self._path + key] = self._path + key
        return weights.setdefault(self._path + key, rng.uniform(0.1, 1, shape).astype(np.float32))

    def noted(self, key, *default, get=Config.get):
        options.add(key)
        return get(self, key, *default)

    safetensors.numpy.save_file({}, folder / "model.safetensors")
    with (
        mock.patch.object(Weights, "read", made),
        mock.patch.object(Weights, "list_unread"),
        mock.patch.object(Config, "get", noted),
    ):
        result(folder, config := SIZES | {"model_type": name})
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder, config, sorted(options | config.keys())


@damaged
def config(rng, root):
    """The result is finite, and a string is never taken for a number or for true."""
    folder, usual, options = family(root, name := rng.choice(list(_loading.MODELS)))
    if name == "llama" or (name in ("qwen2", "phi3") and rng.random() < 0.5):
        stretch = rng.choice(STRETCHES[1:])
        usual = usual | {"rope_scaling": edited(rng, stretch)}
        if rng.random() < 0.7:
            assert np.isfinite(result(folder, usual)).all(), usual
            return
    key, value = rng.choice(options), rng.choice(VALUES)
    found = result(folder, usual | {key: value})
    assert np.isfinite(found).all(), (name, key, value)
    if isinstance(value, str):
        assert np.array_equal(found, result(folder, usual)), (name, key, value)


@damaged
def chat(rng, folder):
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    options = {
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": [{"name": "default", "template": template}],
    }
    text = rng.choice(
        [changed(rng, json.dumps(options).encode()), json.dumps(edited(rng, options)).encode()]
    )
    (folder / "tokenizer_config.json").write_bytes(text)
    with refusing("tokenizer_config.json|the chat template failed"):
        found = _chat.Chat(_loading.find_source(folder))
        assert all(isinstance(token, str) for token in found.special_tokens.values())
        assert found.template is None or isinstance(found.prompt("Why?"), str)


def refused(root, cause, **options):
    folder, usual, _ = family(root, "llama")
    (folder / "config.json").write_text(json.dumps(usual | options))
    with refusing(cause):
        pb.models.load(folder)


@excessive
def config_of_many_layers(root):
    refused(root, "num_hidden_layers.*limit", num_hidden_layers=10**9)


@excessive
def config_of_wide_heads(root):
    refused(root, "head_dim.*limit", head_dim=10**9)


@excessive
def config_nested(folder):
    (folder / "config.json").write_text("[" * 100_000)
    with refusing("config.json is not valid JSON"):
        pb.models.load(folder)


@excessive
def config_of_gigabytes(folder):
    with open(folder / "config.json", "wb") as file:
        file.truncate(2 << 30)
    with refusing("config.json.*limit"):
        pb.models.load(folder)

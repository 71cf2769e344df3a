"""Small random models that transformers saves, of every family and option, against transformers."""

import hashlib

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from checkpoints import (
    LEFT_PADDED,
    SIZES,
    TOKENS,
    VOCABULARY,
    assert_agree,
    assert_same_text,
    edit,
    rename,
    saved,
)

import pullback as pb
from pullback import nn
from pullback.models._timestamps import keep_time, split_segments

GROUPED = SIZES | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 2}
GEMMA = GROUPED | {"head_dim": 12, "sliding_window": 5, "query_pre_attn_scalar": 7}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "eos_token_id": 2}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = TRAINED | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = TRAINED | {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 4.0, 9.0],
}
LINEAR = {"rope_type": "linear", "factor": 3.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}

# The first of each family runs compiled, and the others on the NumPy tier, which is quicker here.
DECODERS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "llama-biases": GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 6},
    "llama-one-key-head": GROUPED | {"num_attention_heads": 8, "num_key_value_heads": 1},
    "llama-llama3": GROUPED | {"rope_parameters": LLAMA3 | {"rope_theta": 50.0}},
    "llama-linear": GROUPED | {"rope_parameters": LINEAR, "rms_norm_eps": 0.1},
    "llama-yarn": GROUPED | {"rope_parameters": YARN},
    "llama-yarn-scaled": GROUPED | {"rope_parameters": YARN | {
        "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, "beta_fast": 4.0, "beta_slow": 0.5,
    }},
    **{f"llama-{f}": GROUPED | {"hidden_act": f} for f in (
        "gelu", "gelu_fast", "quick_gelu", "relu", "relu2", "swish", "tanh",
    )},
    "mistral-window": GROUPED | {"sliding_window": 6},
    "qwen2": GROUPED,
    "qwen2-window": GROUPED | SLIDING,
    "qwen3": GROUPED | {"head_dim": 12},
    "qwen3-window": GROUPED | SLIDING | {"head_dim": 12, "attention_bias": True},
    "gemma": GROUPED | {"head_dim": 12},
    "gemma-untied": GROUPED | {"head_dim": 8, "tie_word_embeddings": False, "attention_bias": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR},
    "phi": GROUPED,
    "phi-norms": GROUPED | {"qk_layernorm": True, "partial_rotary_factor": 0.25},
    "phi3": GROUPED | {"sliding_window": 7},
    "phi3-longrope": GROUPED | {
        "rope_parameters": LONGROPE, "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 12,
    },
    "gpt2": GPT2,
    "gpt2-scales": GPT2 | {
        "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 20,
        "tie_word_embeddings": False, "reorder_and_upcast_attn": True,
    },
}  # fmt: skip


def decoder(folder, name, **saving):
    return saved(folder, hf.AutoModelForCausalLM, name.split("-")[0], DECODERS[name], **saving)


@pytest.fixture
def quick():
    with pb.config(compile="never"):
        yield


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(tmp_path, name):
    theirs = decoder(tmp_path, name)
    with pb.config(compile="never" if "-" in name else "auto"):
        ours = pb.models.load(tmp_path)
        for length in (9, 16):
            assert_agree(ours(TOKENS[:, :length]), theirs(torch.tensor(TOKENS[:, :length])).logits)
        expected = theirs(torch.tensor(TOKENS), attention_mask=torch.tensor(LEFT_PADDED)).logits
        assert_agree(ours(TOKENS, LEFT_PADDED), expected, LEFT_PADDED == 1)
        assert_same_text(ours, theirs, TOKENS[:1, :9], max_new_tokens=10, min_new_tokens=10)
    with pb.config(compile="never"):
        assert_same_text(ours, theirs, TOKENS[:, :8], LEFT_PADDED[:, :8], max_new_tokens=10)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("llama-llama3", {"rope_theta": 50.0, "rope_scaling": LLAMA3}),
        ("llama-linear", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("qwen2-window", {"rope_theta": 1e4, "rope_scaling": None}),
        ("gemma", {"hidden_act": "gelu"}),
        ("gemma2", {}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_theta": 1e6}),
        ("phi-norms", {"partial_rotary_factor": 0.25}),
        ("phi3-longrope", {"partial_rotary_factor": 0.75, "rope_scaling": {
            "type": "su", **{key: LONGROPE[key] for key in ("short_factor", "long_factor")},
        }}),
    ],
)  # fmt: skip
def test_old_configs(tmp_path, quick, name, old):
    theirs = decoder(tmp_path, name)
    new = "rope_parameters", "layer_types", "dtype", "tie_word_embeddings"
    edit(tmp_path / "config.json", new, torch_dtype="float32", **old)
    assert_agree(pb.models.load(tmp_path)(TOKENS), theirs(torch.tensor(TOKENS)).logits)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"eos_token_id": list(range(3, 20)), "pad_token_id": 0},
        {"eos_token_id": list(range(3, 40)), "min_new_tokens": 4},
        {"suppress_tokens": list(range(30)), "begin_suppress_tokens": list(range(30, 60))},
    ],
    ids=lambda options: "-".join(options),
)
def test_generation_config(tmp_path, quick, options):
    decoder(tmp_path, "llama-biases", max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    edit(tmp_path / "generation_config.json", ["_from_model_config"], max_length=30, **options)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_text(ours := pb.models.load(tmp_path), theirs, TOKENS)
    assert_same_text(ours, theirs, TOKENS, **dict.fromkeys(options))


def test_padding_without_a_mask(tmp_path, quick):
    theirs, tokens = decoder(tmp_path, "qwen2"), np.where(LEFT_PADDED, TOKENS, 1)
    expected = theirs.generate(torch.tensor(tokens), max_new_tokens=5)
    assert pb.models.load(tmp_path).generate(tokens, 5).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_checkpoints(tmp_path, dtype):
    decoder(tmp_path, "gemma").to(getattr(torch, dtype)).save_pretrained(tmp_path)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = pb.models.load(tmp_path)
    assert {str(x.dtype) for x in ours.parameters()} == {dtype}
    assert_agree(pb.jit(ours)(TOKENS), theirs(torch.tensor(TOKENS)).logits)


def test_gradients(tmp_path):
    theirs, tokens = decoder(tmp_path, "qwen3"), np.where(LEFT_PADDED, TOKENS, 1)
    theirs(torch.tensor(tokens), labels=torch.tensor(tokens)).loss.backward()

    def loss(model):
        return nn.cross_entropy(
            model(tokens)[:, :-1].reshape(-1, VOCABULARY), tokens[:, 1:].ravel()
        )

    ours = pb.jit(pb.grad(loss))(pb.models.load(tmp_path)).state_dict()
    for name, x in theirs.named_parameters():
        assert_agree(ours[name.removeprefix("model.")], x.grad)


@pytest.mark.parametrize("rate", [None, "embd_pdrop", "attn_pdrop", "resid_pdrop"])
def test_dropout_in_training(tmp_path, quick, rate):
    """At a rate of 1 it drops everything, so the draws do not matter."""
    rates = {key: float(key == rate) for key in ("embd_pdrop", "attn_pdrop", "resid_pdrop")}
    theirs = saved(tmp_path, hf.AutoModelForCausalLM, "gpt2", GPT2 | rates).train()
    assert_agree(pb.models.load(tmp_path).train()(TOKENS), theirs(torch.tensor(TOKENS)).logits)


def test_gpt2_without_its_prefix(tmp_path, quick):
    theirs = decoder(tmp_path, "gpt2")
    rename(tmp_path, lambda key: key.removeprefix("transformer."))
    assert_agree(pb.models.load(tmp_path)(TOKENS), theirs(torch.tensor(TOKENS)).logits)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("kind", [hf.AutoModel, hf.AutoModelForMaskedLM])
def test_encoders(tmp_path, family, kind):
    theirs = saved(tmp_path, kind, family, SIZES | {"layer_norm_eps": 0.01}).base_model
    if kind is not hf.AutoModel:
        rename(
            tmp_path,
            lambda k: k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
        )
    ours, mask = pb.models.load(tmp_path), np.vstack([LEFT_PADDED[:2], LEFT_PADDED[2, ::-1]])
    inputs = np.where(mask, TOKENS, 1), mask, TOKENS % 2
    for count in (1, 2, 3):
        expected = theirs(*map(torch.tensor, inputs[:count])).last_hidden_state
        assert_agree(ours(*inputs[:count]), expected)
    spec = pb.Spec(("batch", "length"), pb.int64)
    assert_agree(pb.compile(ours, spec, spec, spec)(*inputs), expected)


VIT = SIZES | {"image_size": [24, 20], "patch_size": 4, "num_labels": 5}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [2, 2], "num_labels": 5}


@pytest.mark.parametrize(
    ("family", "options", "saving"),
    [
        ("vit", VIT, {}),
        ("vit", VIT | {"qkv_bias": False, "patch_size": [6, 3]}, {"save_original_format": False}),
        ("resnet", RESNET, {}),
        ("resnet", RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"}, {}),
        ("resnet", RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}, {}),
    ],
)
def test_image_classifiers(tmp_path, family, options, saving):
    theirs = saved(tmp_path, hf.AutoModelForImageClassification, family, options, **saving)
    pixels = torch.randn(2, 3, 24, 20)
    ours, expected = pb.models.load(tmp_path), theirs(pixels).logits
    assert_agree(ours(pixels.numpy()), expected)
    assert ours.labels == theirs.config.id2label
    rounded = np.asarray(pb.models.load(tmp_path, quantize="int8")(pixels.numpy()))
    assert 0 < np.abs(rounded - expected.detach().numpy()).max() < 0.05 * expected.abs().max()
    assert_agree(ours.train()(pixels.numpy()), theirs.train()(pixels).logits)


WHISPER = {
    "vocab_size": VOCABULARY, "num_mel_bins": 10, "d_model": 32, "max_source_positions": 20,
    "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 40,
    "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 24,
    "max_target_positions": 30, "pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2,
    "decoder_start_token_id": 60, "begin_suppress_tokens": [2, 5], "tie_word_embeddings": False,
}  # fmt: skip
SPEECH = {
    "lang_to_id": {"<|en|>": 61, "<|de|>": 62, "<|fr|>": 63}, "no_timestamps_token_id": 66,
    "task_to_id": {"transcribe": 64, "translate": 65}, "is_multilingual": True,
    "suppress_tokens": list(range(60, 67)), "forced_decoder_ids": [[1, None], [2, 64]],
}  # fmt: skip


def test_whisper(tmp_path):
    saved(tmp_path, hf.AutoModelForSpeechSeq2Seq, "whisper", WHISPER)
    edit(tmp_path / "generation_config.json", ["_from_model_config"], **SPEECH)
    ours, theirs = pb.models.load(tmp_path), hf.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path)
    features = 3 * torch.randn(3, 10, 40)
    expected = theirs(features, decoder_input_ids=torch.tensor(TOKENS)).logits
    assert_agree(ours(features.numpy(), TOKENS), expected)
    for options in ({}, {"language": "de", "task": "translate"}):
        expected = theirs.generate(
            features, max_new_tokens=12, return_dict_in_generate=True, **options
        )
        written = ours.generate(features.numpy(), max_new_tokens=12, **options)
        assert written.tolist() == expected.sequences.tolist()
    expected = theirs.generate(
        features, max_new_tokens=9, num_beams=3, return_dict_in_generate=True
    )
    assert (
        ours.generate(features, max_new_tokens=9, num_beams=3).tolist()
        == expected.sequences.tolist()
    )
    with pytest.raises(ValueError, match="no language 'xx'; there are en, de, fr"):
        ours.generate(features.numpy(), language="xx")
    with pytest.raises(ValueError, match=r"must be \(batch, 10, 40\), not \(3, 10, 39\)"):
        ours(features.numpy()[..., 1:], TOKENS)


@pytest.mark.parametrize(
    ("kind", "family", "options", "fewer"),
    [
        (hf.AutoModelForCausalLM, "gpt2", GPT2, {"n_layer": 1}),
        (hf.AutoModelForCausalLM, "qwen2", GROUPED, {"model_type": "llama"}),
        (hf.AutoModelForMaskedLM, "bert", SIZES, {"num_hidden_layers": 1}),
        (hf.AutoModelForImageClassification, "vit", VIT, {"num_hidden_layers": 1}),
        (hf.AutoModelForImageClassification, "vit", VIT, {"qkv_bias": False}),
        (hf.AutoModelForImageClassification, "resnet", RESNET, {"depths": [2, 1]}),
        (hf.AutoModelForSpeechSeq2Seq, "whisper", WHISPER, {"encoder_layers": 1}),
        (hf.AutoModelForSpeechSeq2Seq, "whisper", WHISPER, {"decoder_layers": 1}),
    ],
)
def test_a_config_that_leaves_weights_out(tmp_path, kind, family, options, fewer):
    saved(tmp_path, kind, family, options)
    edit(tmp_path / "config.json", **fewer)
    with pytest.raises(ValueError, match="has no place for"):
        pb.models.load(tmp_path)


def test_a_transcript_is_not_cut_off(tmp_path, quick):
    saved(tmp_path, hf.AutoModelForSpeechSeq2Seq, "whisper", WHISPER)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    text = pb.models.load(tmp_path).transcribe(np.zeros(800), eos_token_id=None)
    assert len(text.split()) == WHISPER["max_target_positions"]


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel_features(tmp_path, bands):
    options = WHISPER | {"num_mel_bins": bands, "max_source_positions": 100}
    saved(tmp_path, hf.AutoModelForSpeechSeq2Seq, "whisper", options)
    time = np.arange(25_000) / 16_000
    chirp = 0.5 * np.sin(9000 * time**2) + 0.01 * np.random.default_rng(0).normal(size=time.shape)
    extractor = hf.WhisperFeatureExtractor(bands, chunk_length=2)
    expected = extractor(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    assert_agree(pb.models.load(tmp_path).features(chirp), expected)


def test_the_rules_of_timestamps():
    rng, config = np.random.default_rng(0), hf.GenerationConfig(eos_token_id=5)
    config.no_timestamps_token_id, config.max_initial_timestamp_index = 7, 3
    theirs = hf.WhisperTimeStampLogitsProcessor(config, begin_index=2)
    for written in range(5):
        text, scores = rng.integers(0, 16, (200, 2 + written)), 3 * rng.normal(size=(200, 16))
        expected = theirs(torch.tensor(text), torch.tensor(scores))
        keep_time(8, 5, 3, scores, text, written)
        np.testing.assert_array_equal(scores, expected)
    segments = split_segments([6, 8, 1, 2, 10, 11, 3, 5], 8, 5, 0.5)
    assert list(segments) == [(0.0, 0.04, [1, 2]), (0.06, 0.5, [3])]


@pytest.mark.parametrize(
    ("kind", "family", "options", "digest"),
    [
        (hf.AutoModelForCausalLM, "gpt2", GPT2, "71b803422aee"),
        (hf.AutoModelForCausalLM, "llama", DECODERS["llama"], "c5227b22e7bc"),
        (hf.AutoModelForMaskedLM, "bert", SIZES, "7d7d04bd69fd"),
        (hf.AutoModelForImageClassification, "vit", VIT, "0ad05e23a880"),
        (hf.AutoModelForImageClassification, "resnet", RESNET, "52f66a77a46a"),
        (hf.AutoModelForSpeechSeq2Seq, "whisper", WHISPER, "f8887cb18113"),
    ],
)
def test_parameters_keep_the_names_and_order_of_the_first_release(
    tmp_path, kind, family, options, digest
):
    """Stored models hold the names, and stored optimisers count on the order."""
    saved(tmp_path, kind, family, options)
    names = " ".join(name for name, _ in pb.models.load(tmp_path).named_parameters())
    assert hashlib.sha256(names.encode()).hexdigest()[:12] == digest, names

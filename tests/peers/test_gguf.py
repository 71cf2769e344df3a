"""GGUF files that the gguf package writes, against its dequantiser and transformers."""

import json
import re

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from checkpoints import TOKENS, assert_agree, assert_same_text, saved

import pullback as pb
from pullback._command import main

KINDS = gguf.GGMLQuantizationType
SIZES = {
    "vocab_size": 300, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "eos_token_id": 0,
    "max_position_embeddings": 128, "rope_theta": 500.0,
}  # fmt: skip
TEXT = "It's 2031,  the   théâtre said:\n\n\"don't\" <end> 中文 the theatre's 12345"
# The bytes of a block that hold its float16 factors, in the types that the package cannot write.
FACTORS = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210), "Q2_K": slice(80, 84)}


@pytest.fixture(autouse=True)
def quick():
    with pb.config(compile="never"):
        yield


def encode(x, kind):
    if kind.name not in FACTORS:
        return gguf.quantize(x, kind)
    rng, size = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.integers(0, 256, (len(x), x.shape[1] // 256, size), np.uint8)
    place = blocks[..., FACTORS[kind.name]]
    place[...] = (
        rng.uniform(2e-5, 1e-4, (*place.shape[:2], place.shape[2] // 2)).astype("<f2").view("u1")
    )
    return blocks.reshape(len(x), -1)


def add_byte_level(writer, pre="gpt-2"):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 3, 300, 1, False, ["<end>"])
    model = json.loads(tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types([3] + [1] * (len(model["vocab"]) - 1))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    return tokenizer


def write(folder, family="llama", kind=KINDS.Q8_0, describe=add_byte_level, **options):
    """The file, what `describe` gives, and a model of transformers with the rounded weights."""
    model = saved(folder, hf.AutoModelForCausalLM, family, SIZES | options)
    writer = gguf.GGUFWriter(path := folder / "model.gguf", family)
    for name, value in {
        "block_count": 1, "embedding_length": 256, "feed_forward_length": 256, "head_count": 4,
        "head_count_kv": 2, "context_length": 128, "rope_freq_base": 500.0, "eos_token_id": 0,
        "layer_norm_rms_eps": 1e-6, "key_length": 64,
    }.items():  # fmt: skip
        getattr(writer, f"add_{name}")(value)
    described = describe(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 1)
    for key, x in model.named_parameters():
        order = np.arange(len(x))
        if family == "llama" and ("q_proj" in key or "k_proj" in key):
            order = order.reshape(-1, 2, 32).swapaxes(1, 2).ravel()  # partners side by side
        own = kind if x.ndim == 2 else KINDS.F32
        data = encode(x.detach().numpy()[order], own)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=own)
        x.data[order] = torch.tensor(gguf.dequantize(data, own))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, described, model


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_1", *FACTORS])
def test_types(tmp_path, kind):
    path, _, theirs = write(tmp_path, kind=KINDS[kind])
    ours = pb.models.load(path)
    assert_agree(ours(TOKENS), theirs(torch.tensor(TOKENS)).logits)
    assert_agree(ours(TOKENS[:1, :2]), theirs(torch.tensor(TOKENS[:1, :2])).logits)  # of few rows
    stored = sum(x.nbytes for x in (*ours.parameters(), *ours.buffers()))
    assert kind in ("BF16", "Q4_1", "Q2_K") or stored < 1.8 * path.stat().st_size


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_families(tmp_path, family):
    path, _, theirs = write(tmp_path, family, KINDS.Q4_0, tie_word_embeddings=True)
    with pb.config(compile="auto" if family == "llama" else "never"):
        assert_same_text(ours := pb.models.load(path), theirs, TOKENS[:1], max_new_tokens=6)
    ours.save_pretrained(tmp_path / "back")
    back = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_agree(pb.models.load(path, dtype=pb.float32)(TOKENS), back(torch.tensor(TOKENS)).logits)


def test_a_byte_level_tokenizer_and_the_command(tmp_path, capsys):
    def describe(writer):
        writer.add_chat_template("{{ messages[0].content }}{{ eos_token }}")
        return add_byte_level(writer)

    path, theirs, _ = write(tmp_path, describe=describe)
    ours = pb.models.load_tokenizer(path)
    assert (ids := ours.encode(TEXT).ids) == theirs.encode(TEXT).ids
    assert ours.decode(ids, skip_special_tokens=False) == TEXT
    assert not main(["generate", str(path), "the", "-n", "3"])
    assert f"{len(ours.encode('the<end>').ids)} " in capsys.readouterr().err


def test_a_sentencepiece_tokenizer(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "bc": -1, "ab": -2, "▁a": -3, "▁abc": -4}
    words = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *pieces]

    def describe(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(words)
        writer.add_token_scores([0.0] * 259 + list(map(float, pieces.values())))
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
        writer.add_bos_token_id(1)

    found = (tokenizer := pb.models.load_tokenizer(write(tmp_path, describe=describe)[0])).encode(
        "abc ab é"
    )
    assert found.tokens == ["<s>", "▁abc", "▁", "ab", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(found.ids) == "abc ab é"


def test_bad_files(tmp_path):
    path, *_ = write(tmp_path, describe=lambda writer: add_byte_level(writer, "tekken"))
    with pytest.raises(ValueError, match="pre='tekken' is not implemented"):
        pb.models.load_tokenizer(path)
    good = path.read_bytes()
    huge = (2**60).to_bytes(8, "little")
    for bad in (b"", b"text" * 9, good[:30], good[:2000], good[:-999], good[:8] + huge + good[16:]):
        (tmp_path / "bad.gguf").write_bytes(bad)
        with pytest.raises(ValueError, match=r"bad\.gguf is truncated, corrupt or no GGUF"):
            pb.models.load(tmp_path / "bad.gguf")
    (tmp_path / "bad.gguf").write_bytes(good.replace(b"llama", b"mamba"))
    with pytest.raises(ValueError, match="'mamba' is not implemented"):
        pb.models.load(tmp_path / "bad.gguf")
    with pytest.raises(FileNotFoundError, match="there is no file"):
        pb.models.load(tmp_path / "absent.gguf")


def test_a_damaged_header_loads_or_gives_a_clear_error(tmp_path):
    good, rng = write(tmp_path, kind=KINDS.Q4_0)[0].read_bytes(), np.random.default_rng(0)
    end, refused = good.rindex(b"output.weight") + 50, 0
    for at in [*rng.integers(0, 700, 100), *rng.integers(end - 700, end, 100)]:
        (tmp_path / "bad.gguf").write_bytes(good[:at] + rng.bytes(2) + good[at + 2 :])
        try:
            pb.models.load(tmp_path / "bad.gguf")
        except ValueError as error:
            refused += 1
            assert re.search("gguf|config|weight", str(error))
    assert refused > 100


def test_biases_and_slowed_rotary_rates(tmp_path):
    factors = np.linspace(1, 8, 32, dtype=np.float32)
    rope = {"rope_type": "longrope", "attention_factor": 1.0, "rope_theta": 500.0, "factor": 1.0}
    rope |= dict.fromkeys(("short_factor", "long_factor"), factors.tolist())
    path, _, theirs = write(
        tmp_path,
        describe=lambda writer: writer.add_tensor("rope_freqs.weight", factors),
        attention_bias=True,
        rope_parameters=rope,
    )
    assert_agree(pb.models.load(path)(TOKENS), theirs(torch.tensor(TOKENS)).logits)

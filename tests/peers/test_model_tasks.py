"""Heads, encoder-decoders, beams and saving, on small random models, against transformers."""

import json

import numpy as np
import pytest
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
from safetensors.torch import load_file, save_file

import pullback as pb
from pullback import nn, optim

ENDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
SIDES = {
    f"{side}_{key}": x
    for side in ("encoder", "decoder")
    for key, x in {"layers": 2, "attention_heads": 4, "ffn_dim": 40}.items()
}
T5 = ENDS | {
    "vocab_size": VOCABULARY, "d_model": 32, "d_kv": 6, "d_ff": 40, "num_layers": 2, "num_heads": 4,
    "decoder_start_token_id": 1, "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
}  # fmt: skip
PATCHES = SIZES | {"image_size": 24, "patch_size": 4}
SOUND = SIZES | {
    "conv_dim": [8, 12], "conv_kernel": [10, 3], "conv_stride": [5, 2], "classifier_proj_size": 8,
    "num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 4,
}  # fmt: skip
OPTIONS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), SIZES),
    "distilbert": {"vocab_size": VOCABULARY, "dim": 32, "n_layers": 2, "n_heads": 4},
    "modernbert": SIZES | ENDS | {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 2},
    "modernbert/biases": SIZES | ENDS | {
        "norm_bias": True, "mlp_bias": True, "attention_bias": True, "classifier_bias": True,
        "classifier_pooling": "mean", "tie_word_embeddings": False, "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "t5": T5,
    "t5/gated": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": SIDES | {"vocab_size": VOCABULARY, "d_model": 32, "scale_embedding": True},
    "llama": SIZES | ENDS | {"tie_word_embeddings": True},
    "phi3": SIZES | ENDS,
    "gpt2": ENDS | {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "vit": PATCHES,
    "dinov2": PATCHES,
    "dinov2/gated": PATCHES | {"use_swiglu_ffn": True},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 2]},
    "wav2vec2": SOUND,
    "wav2vec2/stable": SOUND | {
        "do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True,
        "num_conv_pos_embeddings": 5,
    },
}  # fmt: skip
TEXTS, WORDS = hf.AutoModelForSequenceClassification, hf.AutoModelForTokenClassification
SPANS, MASKED = hf.AutoModelForQuestionAnswering, hf.AutoModelForMaskedLM
WRITES, REWRITES = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM
IMAGES, SOUNDS = hf.AutoModelForImageClassification, hf.AutoModelForAudioClassification
ENCODERS = (
    "bert",
    "roberta",
    "xlm-roberta",
    "distilbert",
    "mpnet",
    "modernbert",
    "modernbert/biases",
)
CASES = [
    *((name, kind) for name in ENCODERS for kind in (hf.AutoModel, TEXTS, WORDS, SPANS, MASKED)),
    *(
        (name, kind)
        for name in ("t5", "t5/gated", "bart")
        for kind in (hf.AutoModel, REWRITES, TEXTS)
    ),
    *((name, kind) for name in ("llama", "phi3", "gpt2") for kind in (WRITES, TEXTS)),
    *(
        (name, kind)
        for name in ("vit", "dinov2", "dinov2/gated", "resnet")
        for kind in (hf.AutoModel, IMAGES)
    ),
    *(
        (name, kind)
        for name in ("wav2vec2", "wav2vec2/stable")
        for kind in (hf.AutoModel, hf.AutoModelForCTC, SOUNDS)
    ),
    ("bart", SPANS),
    ("t5", hf.AutoModelForTextEncoding),
]
MASK = LEFT_PADDED[:, ::-1].copy()
TEXT = np.where(np.arange(16) == MASK.sum(axis=1, keepdims=True) - 1, 2, np.where(MASK, TOKENS, 1))


@pytest.fixture(autouse=True)
def quick():
    with pb.config(compile="never"):
        yield


def make(folder, name, kind, **more):
    labels = {} if kind is SPANS else {"num_labels": 3}
    return saved(folder, kind, name.partition("/")[0], OPTIONS[name] | labels | more)


def make_inputs(name, kind):
    rng = np.random.default_rng(1)
    if name.startswith(("vit", "dinov2", "resnet")):
        sides = (24, 24) if name == "vit" else (16, 29)
        return {"pixel_values": np.float32(rng.normal(size=(2, 3, *sides)))}
    if name.startswith("wav2vec2"):
        mask = np.arange(200) < np.array([[200], [131]])
        return {"input_values": np.float32(rng.normal(size=(2, 200))), "attention_mask": 1 * mask}
    inputs = {"input_ids": TEXT, "attention_mask": MASK}
    writes = name.startswith(("t5", "bart")) and kind in (hf.AutoModel, REWRITES)
    return inputs | ({"decoder_input_ids": TOKENS[:, :14]} if writes else {})


def assert_same_answer(ours, theirs, inputs):
    expected = theirs(**{key: torch.tensor(x) for key, x in inputs.items()})
    found = ours(**inputs)
    if "start_logits" in expected:
        assert type(found) is tuple
        found, expected = pb.stack(found, axis=-1), [torch.stack(expected[:2], -1)]
    is_by_token = expected[0].shape[:2] == MASK.shape
    assert_agree(found, expected[0], MASK == 1 if is_by_token else ...)


def reloaded(folder, kind):
    model, notes = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    return model


@pytest.mark.parametrize(("name", "kind"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_a_checkpoint_gives_its_answer_and_saves_as_it_was(tmp_path, name, kind):
    theirs = make(tmp_path / "a", name, kind)
    ours = pb.models.load(tmp_path / "a", head=True if kind is MASKED else None)
    assert_same_answer(ours, theirs, make_inputs(name, kind))
    ours.save_pretrained(tmp_path / "b")
    before, after = (reloaded(tmp_path / x, kind).state_dict() for x in "ab")
    assert all(torch.equal(x, after[key]) for key, x in before.items())


@pytest.mark.parametrize(
    ("name", "kind"),
    [("mpnet", SPANS), ("modernbert", TEXTS), ("t5", REWRITES), ("bart", TEXTS), ("dinov2", IMAGES),
     ("wav2vec2", hf.AutoModelForCTC)],
)  # fmt: skip
def test_compiled_for_any_length(tmp_path, name, kind):
    theirs, inputs = make(tmp_path, name, kind), make_inputs(name, kind)
    ours = pb.models.load(tmp_path)
    with pb.config(compile="auto"):
        specs = {key: ours._input_specs().get(key) for key in inputs}
        specs |= {
            key: pb.Spec(("batch", 3, "h", "w"), pb.float32) for key in {"pixel_values"} & {*inputs}
        }
        specs = [x or pb.Spec(("batch", "samples"), pb.int64) for x in specs.values()]
        program = pb.compile(lambda *xs: ours(**dict(zip(inputs, xs, strict=True))), *specs)
        assert_same_answer(lambda **given: program(*given.values()), theirs, inputs)


@pytest.mark.parametrize("name", ["bert", "distilbert", "t5", "bart", "llama"])
def test_without_the_head(tmp_path, name):
    theirs = make(tmp_path, name, TEXTS).base_model
    theirs = theirs.encoder if name in ("t5", "bart") else theirs
    assert_same_answer(pb.models.load(tmp_path, head=False), theirs, make_inputs("bert", None))


@pytest.mark.parametrize("name", ["mpnet", "t5"])
def test_far_relative_positions(tmp_path, name):
    far = {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}
    theirs = make(tmp_path, name, hf.AutoModel, max_position_embeddings=300, **far)
    inputs = dict.fromkeys(
        ["input_ids", "decoder_input_ids"][: 1 + (name == "t5")], np.resize(TOKENS, (1, 200))
    )
    assert_same_answer(pb.models.load(tmp_path), theirs, inputs)


def test_a_head_is_never_lost_silently(tmp_path):
    make(tmp_path, "bert", hf.AutoModelForMultipleChoice)
    with pytest.raises(ValueError, match=r"BertForMultipleChoice is not implemented.*head=False"):
        pb.models.load(tmp_path)
    theirs = make(tmp_path, "bert", WORDS)
    edit(tmp_path / "config.json", ["architectures"])
    with pytest.raises(ValueError, match="does not name"):
        pb.models.load(tmp_path)
    ours = pb.models.load(tmp_path, head="token-classification")
    assert_same_answer(ours, theirs, make_inputs("bert", WORDS))
    for bad in ({"head": "ner"}, {"num_labels": 0}, {"head": False, "num_labels": 2}):
        with pytest.raises(ValueError, match="load: "):
            pb.models.load(tmp_path, **bad)


@pytest.mark.parametrize(
    ("name", "old", "new", "head"),
    [
        *((name, hf.AutoModel, TEXTS, None) for name in (*ENCODERS, "bart", "t5")),
        *((name, MASKED, TEXTS, None) for name in ("bert", "distilbert", "modernbert")),
        ("bert", TEXTS, TEXTS, None),
        ("roberta", TEXTS, WORDS, "token-classification"),
        ("llama", WRITES, TEXTS, None),
        ("gpt2", WRITES, TEXTS, None),
        ("dinov2", hf.AutoModel, IMAGES, None),
        ("resnet", IMAGES, IMAGES, None),
        ("wav2vec2", hf.AutoModelForCTC, SOUNDS, None),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_new_head_loads_in_transformers(tmp_path, name, old, new, head):
    make(tmp_path / "a", name, old)
    ours = pb.models.load(tmp_path / "a", num_labels=5, head=head)
    ours.labels = dict(enumerate("vwxyz"))
    ours.save_pretrained(tmp_path / "b")
    theirs = reloaded(tmp_path / "b", new)
    assert theirs.config.id2label == ours.labels == pb.models.load(tmp_path / "b").labels
    assert theirs.config.architectures == [type(theirs).__name__]
    assert_same_answer(ours, theirs, make_inputs(name, new))


@pytest.mark.parametrize("narrow", [None, "int8", 4])
@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_a_classifier_with_merged_corrections_loads_in_transformers(tmp_path, name, narrow):
    make(tmp_path, name, hf.AutoModel)
    pb.random.seed(0)
    model = pb.models.load(tmp_path, num_labels=3, quantize="int8" if narrow == "int8" else None)
    nn.lora(nn.quantize(model, 4) if narrow == 4 else model, 4, alpha=8)
    optimizer, inputs = optim.Adam(model, 0.004), make_inputs(name, TEXTS)
    for _ in range(30):
        loss, grads = pb.value_and_grad(lambda m: nn.cross_entropy(m(**inputs), [2, 0, 1]))(model)
        optimizer.step(grads)
    assert loss < 0.3
    adapted = np.asarray(model(**inputs))
    nn.merge_lora(model).save_pretrained(tmp_path)  # over the files that it came from
    assert_same_answer(lambda **_: adapted, reloaded(tmp_path, TEXTS), inputs)


def test_a_tied_head_that_was_adapted_is_saved_apart(tmp_path):
    make(tmp_path, "llama", WRITES)
    model = nn.lora(pb.models.load(tmp_path), 2, targets="lm_head")
    nn.init.normal_(model.lm_head.parametrizations.weight[0].up)
    model.save_pretrained(tmp_path / "b")
    for other in (pb.models.load(tmp_path / "b"), model):
        assert_same_answer(other, reloaded(tmp_path / "b", WRITES), make_inputs("llama", WRITES))


def test_a_table_that_is_stored_only_for_the_decoder(tmp_path):
    theirs = make(tmp_path, "bart", REWRITES)
    rename(tmp_path, lambda key: key.replace("shared", "decoder.embed_tokens"))
    pb.models.load(tmp_path).save_pretrained(tmp_path / "b")
    assert_same_answer(pb.models.load(tmp_path / "b"), theirs, make_inputs("bart", REWRITES))
    assert_same_answer(
        pb.models.load(tmp_path, head=False), theirs.model.encoder, make_inputs("", None)
    )


MANY_ENDS = {"eos_token_id": [2, *range(10, 16)], "pad_token_id": 1}


@pytest.mark.parametrize("name", ["t5", "bart", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"no_repeat_ngram_size": 2, "min_length": 9, "forced_eos_token_id": 7, **MANY_ENDS},
        {"num_beams": 3},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, **MANY_ENDS},
        {"num_beams": 2, "length_penalty": -0.5, "repetition_penalty": 1.5, **MANY_ENDS},
        {"num_beams": 3, "early_stopping": "never", "forced_bos_token_id": 0, **MANY_ENDS},
        {"num_beams": 3, "no_repeat_ngram_size": 1, "min_new_tokens": 3, **MANY_ENDS},
    ],
    ids=lambda options: "-".join(options),
)
def test_writing(tmp_path, name, options):
    theirs, ours = (
        make(tmp_path, name, WRITES if name == "llama" else REWRITES),
        pb.models.load(tmp_path),
    )
    tokens, mask = (TOKENS[:, :6], None) if name == "llama" else (TEXT, MASK)
    assert_same_text(ours, theirs, tokens, mask, max_new_tokens=12, **options)


def test_compiled_beams_outgrow_their_cache(tmp_path):
    theirs, ours = make(tmp_path, "t5/gated", REWRITES), pb.models.load(tmp_path)
    with pb.config(compile="auto"):
        for length in (16, 7):
            assert_same_text(
                ours, theirs, TOKENS[:1, :length], num_beams=2, max_new_tokens=70, min_new_tokens=70
            )
    with pytest.raises(ValueError, match="pass num_beams=1"):
        ours.stream(TOKENS, num_beams=2)


LINES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "The",
    "cafe",
    "Café",
    "##s",
    "a",
    ",",
    "中",
]
SENTENCES = ["The Cafés, the cafes 中文 [MASK]", "a", "the a, a, the a, a, the a"]


@pytest.mark.parametrize("options", [{}, {"do_lower_case": False}])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_tokenizer_with_only_a_vocabulary(tmp_path, options, newline):
    make(tmp_path, "bert", hf.AutoModel)
    (tmp_path / "vocab.txt").write_text("\n".join(LINES) + "\n", "utf-8", newline=newline)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    expected = hf.AutoTokenizer.from_pretrained(tmp_path)(*SENTENCES[:2])
    found = pb.models.load_tokenizer(tmp_path).encode(*SENTENCES[:2])
    assert (found.ids, found.type_ids) == (expected.input_ids, expected.token_type_ids)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="EsmTokenizer")
    with pytest.raises(ValueError, match="esm tokenizer needs"):
        pb.models.load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("flag", "pool"),
    [
        ("cls_token", lambda x: x[0]),
        ("mean_tokens", lambda x: x.mean(0)),
        ("max_tokens", lambda x: x.amax(0)),
        ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
        ("weightedmean_tokens", lambda x: (at := torch.arange(1.0, len(x) + 1)) @ x / at.sum()),
        ("lasttoken", lambda x: x[-1]),
    ],
)
def test_sentence_embeddings(tmp_path, flag, pool):
    theirs, dense = make(tmp_path, "bert", hf.AutoModel), torch.nn.Linear(32, 5)
    (tmp_path / "vocab.txt").write_text("\n".join(LINES), "utf-8")
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_N": "Normalize"}
    files = {
        "modules.json": [{"path": at, "type": f"models.{kind}"} for at, kind in steps.items()],
        "sentence_bert_config.json": {"max_seq_length": 9},
        "1_Pooling/config.json": {f"pooling_mode_{flag}": True},
        "2_Dense/config.json": {"in_features": 32, "out_features": 5},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    save_file(
        {f"linear.{k}": x for k, x in dense.state_dict().items()},
        tmp_path / "2_Dense/model.safetensors",
    )
    tokenize = hf.AutoTokenizer.from_pretrained(tmp_path)
    limit = {"truncation": True, "max_length": 9, "return_tensors": "pt"}
    rows = torch.stack([pool(theirs(**tokenize(x, **limit))[0][0]) for x in SENTENCES])
    expected = torch.nn.functional.normalize(dense(rows).tanh())
    pb.models.load(tmp_path).save_pretrained(tmp_path / "copy")
    assert_agree(pb.models.load(tmp_path / "copy").embed(SENTENCES, batch_size=2), expected)
    assert_agree(
        pb.models.load(tmp_path, head=True)(**tokenize(SENTENCES, padding=True, **limit)), expected
    )


@pytest.mark.parametrize("kind", ["basic", "bottleneck"])
def test_timm_names_give_the_same_resnet(tmp_path, kind):
    sizes = {"layer_type": kind, "hidden_sizes": [8, 16, 16, 24], "depths": [2, 1, 2, 1]}
    theirs = make(tmp_path, "resnet", IMAGES, **sizes)

    def in_timm(key):
        parts = key.split(".")
        is_norm = parts[-2] == "normalization"
        if parts[0] == "classifier" or parts[1] == "embedder":
            return (
                f"{'fc' if parts[0] == 'classifier' else 'bn1' if is_norm else 'conv1'}.{parts[-1]}"
            )
        block = f"layer{int(parts[3]) + 1}.{parts[5]}"
        if parts[6] == "shortcut":
            return f"{block}.downsample.{int(is_norm)}.{parts[-1]}"
        return f"{block}.{'bn' if is_norm else 'conv'}{int(parts[7]) + 1}.{parts[-1]}"

    rename(tmp_path, in_timm)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 3}')
    assert_same_answer(ours := pb.models.load(tmp_path), theirs, make_inputs("resnet", IMAGES))
    assert len(pb.models.load(tmp_path, num_labels=2).labels) == 2
    ours.save_pretrained(tmp_path / "b")
    assert (
        load_file(tmp_path / "b/model.safetensors").keys()
        == load_file(tmp_path / "model.safetensors").keys()
    )
    edit(tmp_path / "config.json", architecture="resnetblur50")
    with pytest.raises(ValueError, match=r"resnetblur50.*ONNX"):
        pb.models.load(tmp_path)

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import tiny
from scipy.special import softmax

import pullback as pb

WEIGHTS, PROMPT = tiny.random_weights(), [5, 80, 17, 200, 3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    return pb.models.load(folder)


@pytest.mark.parametrize(
    ("length", "count"), [(1, 5), (5, 140), (64, 3), (63, 3), (100, 1), (4, 0)]
)
def test_the_cache_gives_what_rereading_does(model, length, count):
    prompt = np.random.default_rng(length).integers(0, 256, length, np.int32)
    expected = tiny.greedy(WEIGHTS, prompt.tolist(), count)
    assert model.generate(prompt[None], max_new_tokens=count, temperature=0).tolist() == [expected]
    assert model.generate(prompt.tolist(), count).tolist() == expected


def test_new_lengths_and_options_compile_nothing(model):
    model.generate([PROMPT], 2)
    with pb.profile() as p:
        for length, count in [(1, 3), (2, 70), (33, 5), (64, 2), (150, 50)]:
            assert model.generate(np.full((1, length), 7), count).shape == (1, length + count)
        model.generate([PROMPT], 5, temperature=0.7, top_k=5, top_p=0.9, repetition_penalty=1.1)
    assert (p.traces, p.compilations) == (0, 0)


def test_large_batches_share_their_programs(model):
    prompts = np.random.default_rng(0).integers(0, 256, (13, 62))
    model.generate(prompts[:9, :3], 2)
    with pb.profile() as p:
        written = model.generate(prompts, 4).tolist()
    assert (p.traces, p.compilations) == (0, 0)
    assert written == [tiny.greedy(WEIGHTS, row, 4) for row in prompts.tolist()]


def test_a_step_calls_the_embedding_a_group_of_layers_and_the_head(model):
    stream, calls = model.stream([PROMPT], 10, temperature=0.8, top_k=20, top_p=0.9), []
    next(stream), next(stream)
    sys.setprofile(lambda frame, event, f: event == "c_call" and calls.append(f.__name__))
    try:
        steps = len(list(stream))
    finally:
        sys.setprofile(None)
    assert calls.count("run_plan") == 3 * steps == 24


def test_layers_that_are_alike_share_a_program(tmp_path):
    def run(depth, changes=False):
        rng = np.random.default_rng(0)
        weights = WEIGHTS | {
            f"model.layers.{i}.{name}.weight": np.float32(rng.normal(len(shape) == 1, 0.25, shape))
            for i in range(depth)
            for name, shape in tiny.LAYER.items()
        }
        model = pb.models.load(tiny.write(tmp_path, weights, num_hidden_layers=depth))
        if changes:
            model.layers[4].mlp.activation = pb.sin
        with pb.profile() as p:
            written = model.generate(PROMPT, 6).tolist()
        with pb.config(compile="never"):
            assert pb.argmax(model(written[:-1]), axis=-1).tolist()[-6:] == written[-6:]
        return p.traces

    assert run(4) == run(12) == run(12, changes=True) - 2


def test_a_step_writes_into_the_cache_in_place(model):
    stream = model.stream([PROMPT], 10)
    next(stream), next(stream)
    cache = stream.gi_frame.f_locals["run"].cache
    before = [np.asarray(x).ctypes.data for pair in cache for x in pair]
    assert len(list(stream)) == 8
    assert [np.asarray(x).ctypes.data for pair in cache for x in pair] == before
    assert cache[0][0].shape == (1, tiny.GROUPS, 64, tiny.SIZE)
    assert np.asarray(cache[0][0])[0, 0].any(axis=1).sum() == len(PROMPT) + 9


def test_a_padded_batch_stops_row_by_row(model):
    long, short = tiny.greedy(WEIGHTS, PROMPT, 6), tiny.greedy(WEIGHTS, PROMPT[:2], 3)
    written = model.generate(
        [PROMPT, [0, 0, 0, *PROMPT[:2]]],
        50,
        attention_mask=[[1] * 5, [0, 0, 0, 1, 1]],
        eos_token_id=[long[-1], short[-1]],
        pad_token_id=0,
    )
    assert written.tolist() == [long, [0, 0, 0, *short, 0, 0, 0]]


def test_the_pad_token_needs_no_mask(model, monkeypatch):
    texts = [[5, 0, 17], [80]]  # inside a prompt it is text
    expected = [tiny.greedy(WEIGHTS, text, 3)[-3:] for text in texts]
    assert model.generate([texts[0], [0, 0, 80]], 3, pad_token_id=0)[:, 3:].tolist() == expected
    monkeypatch.setattr(model, "generation_config", {"pad_token_id": 0})
    assert model.generate([0, 0, 80], 3).tolist()[3:] == expected[1]


@pytest.mark.parametrize("options", [{}, {"eos_token_id": None}])
def test_padding_that_may_be_text_needs_a_mask(model, monkeypatch, options):
    stored = {"bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": 0}
    monkeypatch.setattr(model, "generation_config", stored)
    for prompts in ([[5, 6], [3, 7]], [[2, 2, 7]], [[5, 6], [7, 0]], [[7, 0, 0]], [[5, 6], [7, 2]]):
        with pytest.raises(ValueError, match="pass attention_mask"):
            model.stream(prompts, **options)
        model.stream(prompts, attention_mask=np.ones_like(prompts), **options)
    for text in ([1, 5, 2], [2, 5], [0]):
        assert model.generate(text, 1, **options).tolist() == tiny.greedy(WEIGHTS, text, 1)


def test_none_turns_an_option_off(model, monkeypatch):
    expected = tiny.greedy(WEIGHTS, PROMPT, 4)
    first = expected[len(PROMPT)]
    for key, value in [
        ("eos_token_id", first),
        ("suppress_tokens", [first]),
        ("repetition_penalty", 1e-3),
    ]:
        monkeypatch.setattr(model, "generation_config", {key: value})
        assert model.generate(PROMPT, 4).tolist() != expected
        assert model.generate(PROMPT, 4, **{key: None}).tolist() == expected


def test_two_streams_do_not_disturb_each_other(model):
    pairs = list(zip(model.stream(PROMPT, 6), model.stream(PROMPT[:2], 6), strict=True))
    assert [a for (a,), _ in pairs] == tiny.greedy(WEIGHTS, PROMPT, 6)[5:]
    assert [b for _, (b,) in pairs] == tiny.greedy(WEIGHTS, PROMPT[:2], 6)[2:]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.5, None, None), (2.0, 4, None), (0.7, None, 0.5), (1.0, 10, 0.6), (1.0, None, 0.0)],
)
def test_sampling_frequencies(model, temperature, top_k, top_p):
    shares = softmax(tiny.logits(WEIGHTS, PROMPT[:2])[-1] / temperature)
    kept = np.argsort(-shares)[:top_k]
    if top_p is not None:
        kept = kept[: 1 + np.searchsorted(np.cumsum(shares[kept]), top_p * shares[kept].sum())]
    expected, draws = np.zeros_like(shares), 4000
    expected[kept] = draws * shares[kept] / shares[kept].sum()
    pb.random.seed(0)
    written = model.generate(
        [PROMPT[:2]] * draws, 1, temperature=temperature, top_k=top_k, top_p=top_p
    )
    counts = np.bincount(np.asarray(written)[:, -1], minlength=len(shares))
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0))


def test_each_step_draws_afresh_and_a_seed_repeats(model):
    def drawn(seed):
        pb.random.seed(seed)
        return model.generate(PROMPT, 30, temperature=1e6).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) > 25
    assert model.generate(PROMPT, 5, temperature=1e-30).tolist() == tiny.greedy(WEIGHTS, PROMPT, 5)


def test_the_checkpoint_gives_the_defaults(model, monkeypatch):
    stored = {"do_sample": True, "temperature": 1e6, "max_length": 9, "min_p": 0.1}
    monkeypatch.setattr(model, "generation_config", stored)
    expected = tiny.greedy(WEIGHTS, PROMPT, 4)
    assert model.generate(PROMPT, temperature=0).tolist() == expected
    pb.random.seed(0)
    assert model.generate(PROMPT, min_p=None).tolist() != expected
    with pytest.raises(ValueError, match=r"min_p=0\.1 is not implemented"):
        model.generate(PROMPT)


def test_it_follows_its_own_weights_and_is_freed(folder):
    model, expected = pb.models.load(folder).requires_grad_(), tiny.greedy(WEIGHTS, PROMPT, 4)
    assert model.generate(PROMPT, 4).tolist() == expected
    flipped = tiny.greedy(WEIGHTS | {"lm_head.weight": -WEIGHTS["lm_head.weight"]}, PROMPT, 4)
    with pb.config(compile="never"), pb.no_grad():
        for other in (pickle.loads(pickle.dumps(model)), pb.tree.map(copy.copy, model), model):
            other.lm_head.weight[...] *= -1
            assert other.generate(PROMPT, 4).tolist() == flipped
        assert model.double().generate(PROMPT, 4).tolist() == flipped
    alive = weakref.ref(model.lm_head)
    del model, other
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([], {}, "no tokens"),
        ([1.5], {}, "must be integers"),
        ([[[1]]], {}, r"\(batch, length\)"),
        ([258], {}, "token 258"),
        ([-1], {}, "token -1"),
        ([1, 2], {"attention_mask": [1, 0]}, "pad on the left"),
        ([1, 2], {"attention_mask": [1]}, "attention_mask"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"do_sample": "false"}, "do_sample"),
        ([1], {"top_k": 2.5}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"num_beam_groups": 2}, "num_beam_groups=2 is not implemented"),
        ([1], {"temprature": 1}, "no option 'temprature'"),
    ],
)
def test_bad_arguments(model, tokens, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        model.stream(tokens, **options)

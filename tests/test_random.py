import copy
import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from scipy import special, stats

import pullback as pb
from pullback import random
from pullback._primitives.random import threefry
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import wrap

N = 20_000
UNLIKELY = 1e-4  # the seeds are fixed, so a test does not fail by chance
FLOATS = [pb.float16, pb.bfloat16, pb.float32, pb.float64]


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_frequencies(draws, probabilities):
    counts = np.bincount(np.ravel(draws), minlength=len(probabilities))
    expected = np.asarray(probabilities) / np.sum(probabilities) * counts.sum()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > UNLIKELY


@pytest.fixture
def extreme_bits(monkeypatch):
    """Make the two elements of every draw come from the lowest and the highest bits."""
    bits = np.array([0, 2**64 - 1], np.uint64)
    for module in (random._continuous, random._discrete):
        monkeypatch.setattr(module, "fresh_bits", lambda shape, rng: pb.asarray(bits))


def test_threefry_known_answers(tier):
    # Random123's kat_vectors (D. E. Shaw Research) for threefry2x32 with 20 rounds.
    counters = [(0, 0), (0xFFFFFFFF, 0xFFFFFFFF), (0x243F6A88, 0x85A308D3)]
    keys = [(0, 0), (0xFFFFFFFF, 0xFFFFFFFF), (0x13198A2E, 0x03707344)]
    answers = [(0x6B200159, 0x99BA4EFE), (0x1CB996FC, 0xBB002BE7), (0xC4923A9C, 0x483DF7A0)]

    def joined(pairs):
        return [low | high << 32 for low, high in pairs]

    bits = threefry(*(node_of(joined(x), pb.uint64) for x in (keys, counters)))
    assert wrap(bits).tolist() == joined(answers)


CONTINUOUS = {
    "normal": (random.normal, stats.norm()),
    "uniform": (partial(random.uniform, low=-1, high=3), stats.uniform(-1, 4)),
    "exponential": (random.exponential, stats.expon()),
    "gumbel": (random.gumbel, stats.gumbel_r()),
    "truncated": (random.truncated_normal, stats.truncnorm(-2, 2)),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, dtype):
    draw, law = CONTINUOUS[name]
    x = draw((N // 10, 10), dtype=dtype)
    assert (x.shape, x.dtype) == ((N // 10, 10), dtype)
    assert stats.kstest(wide(x).ravel(), law.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_extreme_bits_stay_finite_and_in_range(name, dtype, extreme_bits):
    draw, law = CONTINUOUS[name]
    x, (low, high) = wide(draw(2, dtype=dtype)), law.support()
    assert np.isfinite(x).all()
    assert low <= x.min() < x.max() <= high


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_never_gives_high(dtype, extreme_bits, tier):
    for low, high in [(0, 1), (100, 101), (-1, 0), (-3, -2.5)]:
        least, most = wide(random.uniform(2, low=low, high=high, dtype=dtype))
        assert low == least < most < high


def test_certain_events(extreme_bits):
    assert random.bernoulli(0, 2).tolist() == [False, False]
    assert random.bernoulli(1, 2).tolist() == [True, True]
    assert random.choice(4, 2, p=[0, 1, 1, 0]).tolist() == [1, 2]
    assert np.isfinite(wide(random.truncated_normal(2, low=-np.inf, high=np.inf))).all()
    for low, high in [(-3, 4), (-(2**63), 2**63), (0, 2**40 + 1)]:
        assert random.integers(2, low=low, high=high).tolist() == [low, high - 1]


@pytest.mark.parametrize(("low", "high"), [(5.5, np.inf), (-np.inf, -4), (0.1, 0.2)])
def test_truncated_normal_in_the_tails(low, high):
    x = wide(random.truncated_normal(N, low=low, high=high))
    assert stats.kstest(x, stats.truncnorm(low, high).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", [pb.complex64, pb.complex128], ids=str)
def test_complex_normal(dtype):
    z = np.asarray(random.normal(N, dtype=dtype))
    assert z.dtype == dtype
    assert stats.kstest(abs(z) ** 2, stats.expon().cdf).pvalue > UNLIKELY
    assert stats.kstest(np.angle(z), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > UNLIKELY


def test_default_types():
    assert random.normal().dtype == random.uniform().dtype == pb.float32
    assert random.integers(high=2).dtype == random.permutation(2).dtype == pb.int64
    assert random.bernoulli().dtype == pb.bool
    assert random.bernoulli(dtype=pb.float16).dtype == pb.float16
    with pb.config(default_float="float64"):
        assert random.normal().dtype == pb.float64


def test_bounds_may_be_tensors():
    low, high = pb.asarray([0, 10]), pb.asarray([[12], [20]])
    for draw in (random.uniform, random.integers):
        assert draw(low=low, high=high).shape == (2, 2)
        x = wide(draw((1000, 2, 2), low=low, high=high))
        np.testing.assert_array_equal(np.floor(x.min(0)), [[0, 10], [0, 10]])
        np.testing.assert_array_equal(np.floor(x.max(0)), [[11, 11], [19, 19]])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_fill_their_type(dtype):
    info = np.iinfo(dtype)
    x = random.integers(N, low=info.min, high=info.max + 1, dtype=dtype)
    assert x.dtype == dtype
    assert_frequencies([(n - info.min) >> info.bits - 4 for n in x.tolist()], [1] * 16)


@pytest.mark.parametrize("count", [3, 3 << 30, 3 << 62])
def test_integers_have_no_bias(count):
    # A remainder would favour the first third, and a plain scaling the multiples of 3.
    x = random.integers(N, high=count, dtype=pb.uint64).tolist()
    assert_frequencies([n * 3 // count for n in x], [1, 1, 1])
    assert_frequencies([n % 3 for n in x], [1, 1, 1])


def test_bernoulli():
    x = np.asarray(random.bernoulli(pb.asarray([0.02, 0.7]), (N, 2)))
    assert_frequencies(x[:, 0], [0.98, 0.02])
    assert_frequencies(x[:, 1], [0.3, 0.7])


def test_categorical():
    logits = np.array([[0, 1e9], [1, 1e9], [-np.inf, 1e9], [-2, 0]], np.float32)
    x = np.asarray(random.categorical(logits, axis=0, shape=(N, 2)))
    for column in range(2):
        assert_frequencies(x[:, column], special.softmax(wide(logits[:, column])))


def test_permutations_are_equally_likely():
    orders = np.asarray(pb.vmap(lambda: random.permutation(4), axis_size=N)())
    _, which = np.unique(orders, axis=0, return_inverse=True)
    assert (np.sort(orders) == np.arange(4)).all()
    assert_frequencies(which, [1] * 24)


def test_permutation_and_choice_keep_rows_whole():
    table = np.arange(20) * np.array([[1], [-1]])
    for x in (random.permutation(table, axis=1), random.choice(table, 20, False, axis=-1)):
        top, bottom = np.asarray(x)
        assert sorted(top) == list(range(20)) != list(top)
        assert (top == -bottom).all()
    assert random.choice(table, (3, 4), axis=1).shape == (2, 3, 4)
    assert random.choice(0, 0).shape == random.permutation(0).shape == (0,)


def test_choice():
    weights = np.array([5, 0, 3, 2]) / 10
    assert_frequencies(random.choice(4, N), [1] * 4)
    assert_frequencies(random.choice(4, N, p=weights * 7), weights)
    pairs = np.asarray(pb.vmap(lambda: random.choice(4, 2, False, weights), axis_size=N)())
    joint = np.outer(weights / (1 - weights), weights) * (1 - np.eye(4))
    assert_frequencies(pairs @ [4, 1], joint.ravel())


def test_choice_of_a_quarter_is_distinct_and_even():
    samples = np.asarray(pb.vmap(lambda: random.choice(4400, 1100, False), axis_size=300)())
    assert all(len(set(row)) == 1100 for row in samples.tolist())
    for part in (samples[:, :50], samples[:, -50:]):
        assert_frequencies(part.ravel() // 440, [1] * 10)


def one_of_each():
    exact = [
        random.uniform(5),
        random.integers(5, high=2**40),
        random.bernoulli(0.5, 5),
        random.categorical(pb.zeros((5, 9))),
        random.permutation(5),
    ]
    return exact, [random.normal(5), random.gumbel(5)]


def test_draws_are_the_same_with_and_without_jit():
    with pb.config(compile="never"):
        eager = pb.realize([one_of_each(), one_of_each()])
    jitted = pb.jit(one_of_each)
    for _ in range(2):  # the second time, it must follow the new seed
        random.seed(0)
        for exact, rounded in eager:
            ours = jitted()
            pb.testing.assert_close(ours[0], exact, rtol=0, atol=0)
            pb.testing.assert_close(ours[1], rounded)


def test_streams_are_independent():
    rows = [random.normal(N, rng=random.Generator(seed)) for seed in (1, 2, 2**32 + 1)]
    rows += [random.normal(N), random.normal(N)]
    rows += list(pb.vmap(lambda: random.normal(N), axis_size=2)())
    rows += list(pb.scan(lambda c, _: (c, random.normal(N)), 0, length=2)[1])
    rows += [random.normal(N)]
    correlations = np.corrcoef([wide(row) for row in rows]) - np.eye(len(rows))
    assert abs(correlations).max() < 4.5 / N**0.5


def test_scan_draws_as_a_loop_does(tier):
    looped = [random.uniform(2).tolist() for _ in range(3)]
    random.seed(0)
    assert pb.scan(lambda c, _: (c, random.uniform(2)), 0, length=3)[1].tolist() == looped


def test_vmap_can_share_draws_or_map_seeds():
    x = pb.vmap(lambda: random.uniform(), axis_size=2, randomness="same")().tolist()
    assert x[0] == x[1]

    def draw(seed):
        return random.uniform(rng=random.Generator(seed))

    assert pb.vmap(draw, randomness="same")(pb.arange(2)).tolist() == [
        draw(n).item() for n in (0, 1)
    ]


def test_checkpoint_replays_its_draws(tier):
    noise, following = random.uniform(4).tolist(), random.uniform().item()
    random.seed(0)
    f = pb.checkpoint(lambda x: pb.sum(x * random.uniform(4)))
    assert pb.grad(f)(pb.ones(4)).tolist() == noise
    assert random.uniform().item() == following


def test_a_generator_can_be_passed_copied_and_pickled():
    rng, draw = random.Generator(5), pb.jit(lambda rng: random.uniform(rng=rng))
    first = draw(rng).item()
    twins = copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))
    second = draw(rng).item()
    assert first != second
    for twin in twins:
        assert draw(twin).item() == second
        assert type(twin.count) is type(rng.count)
    rng.seed(5)
    assert draw(rng).item() == first


def test_first_use_inside_a_trace_is_unseeded_and_stays_usable():
    code = (
        "import pullback as pb\n"
        "f = pb.jit(lambda: pb.random.integers(high=2**62))\n"
        "print(f().item(), f().item(), pb.random.integers(high=2**62).item())"
    )
    env = os.environ | {"PULLBACK_COMPILE": "never"}
    outputs = [subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(2)]
    assert len(set(b" ".join(outputs).split())) == 6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.seed(-1), ValueError, "seed: -1"),
        (lambda: random.seed(1.5), TypeError, "one integer"),
        (lambda: random.normal(-1), ValueError, "normal: .* negative"),
        (lambda: random.normal((2.0,)), TypeError, "normal: a size"),
        (lambda: random.normal(2, dtype=pb.int32), TypeError, "normal: cannot draw int32"),
        (lambda: random.normal(rng=np.random.default_rng()), TypeError, "not numpy"),
        (lambda: random.uniform(2, low=1, high=0), ValueError, "uniform: high - low"),
        (lambda: random.uniform(2, high=1e6, dtype=pb.float16), ValueError, "finite in float16"),
        (lambda: random.uniform((), low=pb.zeros(2)), ValueError, "do not broadcast"),
        (lambda: random.integers(2), TypeError, "upper bound"),
        (lambda: random.integers(2, low=3, high=3), ValueError, "low < high"),
        (lambda: random.integers(2, high=2.5), TypeError, "must be integers"),
        (lambda: random.integers(2, high=257, dtype=pb.uint8), ValueError, "uint8"),
        (lambda: random.integers(high=pb.asarray([1, 0])), ValueError, "low < high"),
        (lambda: random.bernoulli(1.5), ValueError, "from 0 to 1"),
        (lambda: random.bernoulli((1, 1)), TypeError, "shape="),
        (lambda: random.categorical([np.nan, 0]), ValueError, "finite"),
        (lambda: random.categorical(pb.zeros((2, 0))), ValueError, "no classes"),
        (lambda: random.permutation(300, dtype=pb.uint8), ValueError, "300 items"),
        (lambda: random.choice(2, 3, replace=False), ValueError, "3 of 2"),
        (lambda: random.choice(2, 2, False, p=[1, 0]), ValueError, "2 above 0"),
        (lambda: random.choice(2, p=[2, -1]), ValueError, "not negative"),
        (lambda: random.choice(2, p=[1]), ValueError, "2 items"),
        (lambda: random.truncated_normal(2, low=9, high=10), ValueError, "within"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_bad_traced_parameter_raises_when_it_runs(tier):
    flip = pb.jit(random.bernoulli)
    assert flip(pb.asarray(1.0)).item()
    with pytest.raises(ValueError, match=r"bernoulli: p must be from 0 to 1, at .*test_random"):
        flip(pb.asarray(2.0)).item()


def test_a_jitted_call_that_fails_leaves_the_generator_as_it_was(tier):
    expected = random.uniform(2).tolist()
    random.seed(0)
    with pytest.raises(IndexError):
        pb.jit(lambda i: random.uniform(2)[i])(pb.asarray(2)).item()
    assert random.uniform(2).tolist() == expected


def test_integers_between_huge_unsigned_tensors():
    low, high = (pb.asarray(np.uint64(2**64 - n)) for n in (3, 1))
    samples = pb.random.integers(
        200, low=low, high=high, dtype=pb.uint64, rng=pb.random.Generator(0)
    )
    assert set(samples.tolist()) == {2**64 - 3, 2**64 - 2}
    with pytest.raises(ValueError, match="fitting int64"):
        pb.random.integers(2, low=low, high=high)

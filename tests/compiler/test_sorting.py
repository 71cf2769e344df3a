"""The sort microkernel, beside NumPy's stable sort."""

import ml_dtypes
import numpy as np
import pytest

import pullback as pb
from pullback._codegen.cpu import quicksort

LENGTHS = [2, 3, 5, 8, 15, 16, 17, 33, 64, 65, 127, 129, 257, 1000, 4099]
TYPES = ["float32", "float64", "int32", "int64", "uint32", "uint64", "int8", "bool", "float16"]


def list_lines(dtype, n):
    """Random, tied, constant, sorted both ways, like an organ pipe, and with extreme values."""
    rng, dtype = np.random.default_rng(n), np.dtype(dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x, ends = rng.integers(low, high, n, dtype), np.array([low, high, 0, 1, high - 1], dtype)
    else:
        x = (rng.standard_normal(n) * (rng.random(n) < 0.5 if dtype.kind == "b" else 1)).astype(
            dtype
        )
        ends = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1]).astype(dtype)
    rising = x[np.argsort(x.astype("float64"))]
    pipe, few = np.concatenate([rising[::2], rising[1::2][::-1]]), rng.choice(x[:3], n)
    mixed = np.where(rng.random(n) < 0.2, rng.choice(ends, n), x)
    constant = [np.full(n, value, dtype) for value in ends[:3]]
    return np.stack([x, few, rising, rising[::-1], pipe, mixed, rng.choice(ends, n), *constant])


def find_order(x, descending=False):
    keys = x.astype("float32") if x.dtype == ml_dtypes.bfloat16 else x
    if descending:
        return x.shape[-1] - 1 - np.argsort(keys[..., ::-1], stable=True)[..., ::-1]
    return np.argsort(keys, stable=True)


def assert_sorted(values, order, x, descending=False, count=None):
    expected = find_order(x, descending)[..., :count]
    np.testing.assert_array_equal(order, expected)
    assert np.asarray(values).tobytes() == np.take_along_axis(x, expected, -1).tobytes()


def sorter(descending=False):
    return pb.jit(lambda x: [f(x, descending=descending) for f in (pb.sort, pb.argsort)])


@pytest.mark.parametrize(
    ("dtype", "descending"),
    [*((x, False) for x in TYPES), ("float32", True), ("uint64", True), (ml_dtypes.bfloat16, True)],
)
def test_sorts_are_stable_to_the_bit(dtype, descending):
    f = sorter(descending)
    for n in LENGTHS:
        x = list_lines(dtype, n)
        assert_sorted(*f(x), x, descending)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_one_line(dtype, threads):
    f, lines = sorter(), list_lines(dtype, 20_011)
    with pb.config(threads=threads):
        for x in (*lines, lines[4:6], lines[5:8]):
            assert_sorted(*f(x), x)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", True), ("int64", False)])
def test_topk_selects_the_first_of_equals(dtype, largest):
    for n, k in (7, 1), (64, 2), (1000, 1), (1000, 17), (4099, 100), (300, 299), (50_001, 20_000):
        f, lines = pb.jit(lambda x, k=k: pb.topk(x, k, largest=largest)), list_lines(dtype, n)
        for x in lines if k > 1000 else [lines]:
            assert_sorted(*f(x), x, largest, k)


def test_pivots_that_halve_the_range_sort_too(monkeypatch):
    """They take over where sampled ones keep failing. No other test compiles this type."""
    monkeypatch.setattr(quicksort, "SAMPLED_DEPTH", 1)
    x = list_lines("uint16", 3000)
    assert_sorted(*sorter(True)(x), x, True)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 4), (300, 7)])
def test_any_axis_even_an_empty_one(shape):
    x = np.random.default_rng(0).integers(0, 9, shape)
    values, order = pb.jit(lambda x: (pb.sort(x, 0), pb.argsort(x, 0)))(x)
    assert_sorted(np.asarray(values).T, np.asarray(order).T, x.T)

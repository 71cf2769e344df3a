"""Where NumPy shares memory, or Python shares an iterator, a script agrees or raises."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pullback as pb


def matrix():
    return np.arange(6.0).reshape(2, 3)


def write_through(x, take):
    take(x)[...] = 50
    return x.sum()


def assert_is_pythons(f, *rest):
    np.testing.assert_allclose(pb.script(f)(matrix(), *rest), f(matrix(), *rest))


@pytest.mark.parametrize(
    "take",
    [
        lambda x: np.ascontiguousarray(x),
        lambda x: np.ascontiguousarray(x[1]),
        lambda x: np.asarray(x.T, order="F"),
        lambda x: x[1, 1:].ravel(),
        lambda x: x.T.ravel("F"),
        lambda x: x[:, 0].reshape(-1),
        lambda x: np.astype(x, np.float64, copy=False),
        lambda x: np.astype(x, np.float64),
        lambda x: np.einsum("ij->i", x),
        lambda x: np.einsum(x, [0, 1], [0]),
        lambda x: np.einsum("ij,ij->ij", x, x),
        lambda x: np.einsum(x, [0, 1], x, [0, 1], [0, 1]),
        lambda x: x.view(),
        lambda x: x.mT[0],
    ],
)
def test_a_write_lands_where_numpys_does(take):
    assert_is_pythons(write_through, take)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: np.ascontiguousarray(x.T),
        lambda x: np.asarray(x, order="F"),
        lambda x: x[:, 0].ravel(),
        lambda x: x[0, ::2].ravel(),
        lambda x: np.einsum("ii->i", x[:, :2]),
        lambda x: np.einsum(x, [0, 1], [1, 0]),
        lambda x: np.unstack(x)[0],
        lambda x: np.linalg.matrix_transpose(x),
    ],
)
def test_a_write_that_cannot_be_followed_raises(take):
    def read_through(x, take):
        return take(x) + 1

    assert_is_pythons(read_through, take)
    with pytest.raises(TypeError, match="the same one"):
        pb.script(write_through)(matrix(), take)


def test_a_view_of_a_constant_does_not_miss_a_write():
    def f(x):
        windows = sliding_window_view(buffer := np.zeros(3), 2)
        buffer[:] = x[0]
        return windows.sum()

    with pytest.raises(TypeError, match="the same one"):
        pb.script(f)(matrix())


@pytest.mark.parametrize("order", "KA")
def test_an_order_that_depends_on_memory_raises(order):
    with pytest.raises(TypeError, match="use 'C' or 'F'"):
        pb.script(lambda x: x.flatten(order))(matrix())


def test_iterators_advance_as_pythons_do():
    def in_pairs(x):
        items, total = reversed(x.ravel()), 0.0
        for a, b in zip(items, items, strict=False):
            total += a * b
        return total

    def used_up(x):
        items, total = enumerate(zip(x[0], x[1], strict=True)), 0.0
        for _ in range(3):
            for i, (a, b) in items:
                total += i * a * b
        return total

    def resumed(x):
        items = reversed(x[0])
        for a in items:
            if a > 0:
                break
        return sum(a for a in items)

    assert_is_pythons(in_pairs)
    assert_is_pythons(used_up)
    with pytest.raises(TypeError, match="used again"):
        pb.script(resumed)(matrix())

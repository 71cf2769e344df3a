"""Routines that compiled code runs, natively or by calling Python, and checks that raise."""

import numpy as np
import pytest

import pullback as pb
from pullback._primitives.arithmetic import cast, less, mul_no_nan
from pullback._primitives.extern import ExternCall
from pullback._primitives.indexing import Failure, ensure
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import wrap


class Split(ExternCall):
    """The square and the sign, or an error for a NaN."""

    def infer(self, inputs, params):
        return (inputs[0].type, (inputs[0].shape, pb.int8)), None

    def numpy(self, step):
        def split(x):
            if np.isnan(x).any():
                raise ArithmeticError("split: a NaN")
            return [x * x, np.sign(x).astype(np.int8)]

        return split

    def jvp_all(self, inputs, outputs, tangents, params):
        return [mul_no_nan(tangents[0], mul_no_nan(inputs[0], 2)), None]


def signed_square(x):
    square, sign = Split("split")(node_of(x))
    return wrap(square) * wrap(cast(sign, x.dtype))


def test_a_routine_under_every_transformation(tier):
    x = np.linspace(-2, 2, 12).reshape(3, 4)
    slopes = pb.jit(pb.vmap(pb.grad(lambda row: pb.sum(signed_square(row[::-1] + 1)))))(x)
    np.testing.assert_allclose(np.asarray(slopes), 2 * abs(x + 1))
    last = pb.scan(lambda c, _: (signed_square(c), None), pb.asarray(x), length=3)[0]
    np.testing.assert_allclose(np.asarray(last), np.sign(x) * x**8)


def test_an_exception_in_a_routine_reaches_the_caller(tier):
    f = pb.jit(signed_square)
    with pytest.raises(ArithmeticError, match="split: a NaN"):
        f(pb.asarray([np.nan]))
    assert f(pb.asarray([-3.0])).tolist() == [-9.0]


def test_ensure_raises_for_values_and_for_gradients(tier):
    def guarded(x):
        node = node_of(x)
        return pb.sum(wrap(ensure(less(node, 5), node, Failure(OverflowError, "too large"))))

    for f in (pb.jit(guarded), pb.jit(pb.grad(guarded))):
        assert pb.sum(f(pb.ones(3))).item() == 3
        with pytest.raises(OverflowError, match=r"too large, at .*test_routines"):
            f(pb.arange(7.0))


def awkward_matrices(m, n, dtype):
    rng, limits = np.random.default_rng(m), np.finfo(dtype)
    a = rng.normal(size=(m, n)) + (1j * rng.normal(size=(m, n)) if dtype in "FD" else 0)
    grades = np.logspace(0, np.log10(limits.tiny), n)
    edge = np.sqrt(limits.tiny / limits.eps) / limits.eps  # below it, LAPACK takes over
    plain = [a, a[:, :2] @ a[:2], np.eye(m, n), np.triu(a), a * (np.arange(n) % 3 == 1), a * grades]
    wild = 10 ** rng.uniform(-17, 0, (2, n))
    diagonals = (0, 1), (1, 1), (np.arange(n) % 2, 1), (1, 3 * limits.eps), (grades[::-1],) * 2
    plain += [np.eye(m, n) * on + np.eye(m, n, 1) * above for on, above in (*diagonals, wild)]
    return [x.astype(dtype) for x in (*plain, a * grades * edge, a * edge / 9, a / edge / 9)]


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize(("m", "n"), [(12, 12), (26, 26), (27, 41), (70, 49)])
def test_a_small_svd_is_backward_stable(m, n, dtype):
    svd, eps = pb.jit(lambda a: pb.linalg.svd(a, full_matrices=False)), np.finfo(dtype).eps
    matrices = awkward_matrices(m, n, dtype)
    stacked = [np.asarray(x) for x in svd(np.stack(matrices))]
    for at, a in enumerate(matrices):
        want = np.linalg.svd(a.astype("D"), compute_uv=False)
        for u, s, vh in (map(np.asarray, svd(a)), (x[at] for x in stacked)):
            np.testing.assert_allclose(s, want, rtol=0, atol=50 * eps * want[0])
            np.testing.assert_allclose(u * s @ vh, a, rtol=0, atol=50 * eps * want[0])
            for gram in (u.conj().T @ u, vh @ vh.conj().T):
                np.testing.assert_allclose(gram, np.eye(len(s)), rtol=0, atol=50 * eps)

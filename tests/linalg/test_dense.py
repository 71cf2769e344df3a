"""The values of the factorisations, solvers, determinants, powers and norms."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
from numerics import line_of
from spectra import TYPES, adjoint, draw

import pullback as pb
from pullback import linalg
from pullback._runtime.cpu import callbacks

SQUARE = [(2, 5, 5), (5, 5), (1, 1), (0, 0), (2, 0, 0), (0, 3, 3), (2, 1, 19, 19)]
OBLONG = [(2, 6, 3), (2, 3, 6), (1, 4), (4, 1), (0, 3), (3, 0), (0, 4, 2), (37, 18)]

types = pytest.mark.parametrize("dtype", TYPES)


@pytest.fixture(params=["plain", "traced", "compiled"])
def run(request):
    """Each way to a result: NumPy's own function, the program on NumPy, and machine code."""

    def call(f, *arrays):
        with pb.config(compile="always" if request.param == "compiled" else "never"):
            found = (pb.jit(f) if request.param == "traced" else f)(*arrays)
            return pb.tree.map(np.asarray, pb.realize(found))

    call.some = lambda cases: list(cases)[: 1 if request.param == "compiled" else None]
    return call


def wide(x):
    return x.astype(np.result_type(x, float))


def near(got, want, dtype):
    assert (got.dtype, got.shape) == (dtype, want.shape)
    tolerance = 100 * np.finfo(dtype).eps
    largest = np.max(abs(want), initial=0, where=np.isfinite(want))
    np.testing.assert_allclose(got, want, tolerance, tolerance * largest)


def real(dtype):
    return np.finfo(dtype).dtype


def regular(shape, dtype):
    """Well conditioned, but in need of pivoting."""
    n = shape[-1]
    return (draw(shape, dtype) / max(n, 1) + 2 * np.roll(np.eye(n), 1, 0)).astype(dtype)


def positive(shape, dtype):
    return (a := regular(shape, dtype)) @ adjoint(a)


@types
def test_cholesky_reads_one_triangle(run, dtype):
    for shape in run.some(SQUARE):
        a = positive(shape, dtype)
        junk, want = np.tril(np.full_like(a, np.nan), -1), np.linalg.cholesky(wide(a))
        near(run(linalg.cholesky, a + junk.mT), want, dtype)
        near(run(lambda a: linalg.cholesky(a, upper=True), a + junk), adjoint(want), dtype)


@types
def test_lu(run, dtype):
    for shape in run.some(SQUARE) + run.some(OBLONG):
        a = draw(shape, dtype)
        p, lower, upper = run(linalg.lu, a)
        near(p @ lower @ upper, a, dtype)
        if a.size:
            for got, want in zip((p, lower, upper), scipy.linalg.lu(wide(a)), strict=True):
                near(got, want, real(dtype) if got is p else dtype)
        order = run(lambda a: linalg.lu(a, p_indices=True)[0], a)
        near(np.take_along_axis(lower, order[..., None], -2), p @ lower, dtype)
        near(run(lambda a: linalg.lu(a, permute_l=True)[0], a), p @ lower, dtype)


@types
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_qr(run, dtype, mode):
    for shape in OBLONG[:2] + run.some(SQUARE + OBLONG[2:]):
        a = draw(shape, dtype)
        got, want = run(lambda a: linalg.qr(a, mode=mode), a), np.linalg.qr(wide(a), mode)
        for ours, theirs in [(got, want)] if mode == "r" else zip(got, want, strict=True):
            near(ours, theirs, dtype)


@types
@pytest.mark.parametrize("name", ["inv", "det", "slogdet"])
def test_inverse_and_determinants(run, dtype, name):
    for shape in run.some(SQUARE):
        a = regular(shape, dtype)
        got, want = run(getattr(linalg, name), a), getattr(np.linalg, name)(wide(a))
        if name == "slogdet":
            near(got.logabsdet, np.asarray(want.logabsdet), real(dtype))
            got, want = got.sign, want.sign
        near(got, np.asarray(want), dtype)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_determinants_that_are_zero_or_extreme(run, dtype):
    big = float(np.finfo(dtype).max) ** 0.6
    diagonals = [[1, 0, 2, 3], [big, big, 1 / big, -1 / big], [big, big, 0, 1], [1 / big] * 4]
    a = np.array(list(map(np.diag, diagonals)), dtype)
    near(run(linalg.det, a), np.array([0, -1, 0, 0.0]), dtype)
    sign, size = run(linalg.slogdet, a)
    near(sign, np.array([0, -1, 0, 1.0]), dtype)
    near(size, np.array([-np.inf, 0, -np.inf, -4 * math.log(big)]), real(dtype))


SYSTEMS = [
    ((2, 1, 4, 4), (3, 4, 2)),
    ((4, 4), (4,)),
    ((3, 4, 4), (4,)),
    ((4, 4), (2, 3, 4, 1)),
    ((1, 1), (1, 5)),
    ((4, 4), (4, 0)),
    ((0, 0), (0,)),
    ((0, 2, 2), (2, 3)),
    ((2, 2), (0, 2, 3)),
]


@types
def test_solve_and_cho_solve(run, dtype):
    for left, right in run.some(SYSTEMS):
        a, b = regular(left, dtype), draw(right, dtype, 1)
        near(run(linalg.solve, a, b), np.linalg.solve(wide(a), b), dtype)
        a = positive(left, dtype)
        factor = np.linalg.cholesky(a) + np.triu(np.full_like(a, np.nan), 1)
        want = np.linalg.solve(wide(a), b)
        near(run(lambda c, b: linalg.cho_solve((c, True), b), factor, b), want, dtype)
        near(run(lambda c, b: linalg.cho_solve((c, False), b), adjoint(factor), b), want, dtype)


@types
def test_solve_triangular(run, dtype):
    options = list(itertools.product(["C", "T", 0], [True, False], [False, True]))
    for (left, right), (trans, lower, unit) in itertools.product(run.some(SYSTEMS), options):
        a, b, n = positive(left, dtype), draw(right, dtype, 1), left[-1]
        read = np.tri(n, k=-unit, dtype=bool)
        read = read if lower else read.T
        seen = wide(np.where(read, a, 0)) + unit * np.eye(n)
        want = np.linalg.solve({"C": adjoint(seen), "T": seen.mT, 0: seen}[trans], b)

        def solve(a, b, options=(trans, lower, unit)):
            return linalg.solve_triangular(a, b, *options)

        near(run(solve, np.where(read, a, np.nan), b), want, dtype)


@types
def test_expm(run, dtype):
    for shape in run.some([(4, 3, 3), *SQUARE[1:-1]]):
        a = draw(shape, dtype)
        if shape[0] == 4:  # each needs its own number of squarings
            a = (a - adjoint(a)) * np.array([0, 1e-3, 1, 4], dtype)[:, None, None]
        want = wide(a)
        for at in np.ndindex(shape[:-2]) if a.size else ():
            want[at] = mpmath.expm(mpmath.matrix(a[at].tolist())).tolist()
        near(run(linalg.expm, a), want, dtype)


def test_expm_of_awkward_matrices(run):
    stack = [[[1, 1e9], [0, -1]], [[-1e300, 0], [0, -1e300]], [[np.inf, 0], [0, 0]]]
    got = run(linalg.expm, np.array([*stack, [[np.nan, 0], [0, 0]]]))
    want = [[math.e, 1e9 * math.sinh(1)], [0, 1 / math.e]]
    np.testing.assert_allclose(got[:2], [want, np.zeros((2, 2))], 1e-13)
    assert np.isnan(got[2:]).all()


@pytest.mark.parametrize("n", [-3, -1, 0, 1, 2, 11])
def test_matrix_power(n):
    a = regular((2, 3, 3), "complex128")
    near(np.asarray(linalg.matrix_power(a, n)), np.linalg.matrix_power(a, n), a.dtype)
    counts = np.array([[1, 1], [1, 0]])
    pb.testing.assert_close(
        linalg.matrix_power(counts, abs(n)), np.linalg.matrix_power(counts, abs(n))
    )


@types
def test_norms(dtype):
    x, matrix_orders = draw((2, 3, 4), dtype), ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]
    cases = [(x, None, None), (x[0, 0, 0], None, None), (x[0], 2, None), (x[0, 0], 1, None)]
    cases += itertools.product([x], [None, *matrix_orders], [(1, 2), (-1, 0)])
    cases += itertools.product([x], [None, 0, 1, 3, -1.5, np.inf, -np.inf], [1, (-1,)])
    for (a, order, axis), keep in itertools.product(cases, [False, True]):
        want = np.asarray(np.linalg.norm(wide(a), order, axis, keep))
        near(np.asarray(linalg.norm(a, order, axis, keep)), want, real(dtype))
    for order in matrix_orders:
        want = np.linalg.matrix_norm(wide(x), ord=order)
        near(np.asarray(linalg.matrix_norm(x, ord=order)), want, real(dtype))


@pytest.mark.parametrize("order", ["fro", "nuc", 1, 2, np.inf])
def test_an_empty_matrix_has_norm_zero(order):
    assert [linalg.norm(np.zeros(shape), order).item() for shape in [(0, 3), (3, 0)]] == [0, 0]


def test_products_use_the_last_two_axes():
    x = draw((2, 3, 4))
    pb.testing.assert_close(linalg.diagonal(x, offset=1), np.linalg.diagonal(x, offset=1))
    pb.testing.assert_close(linalg.trace(x, offset=-1), np.linalg.trace(x, offset=-1))
    pb.testing.assert_close(linalg.outer(x[0, 0], x[1, 1]), np.outer(x[0, 0], x[1, 1]))


def test_types_are_promoted():
    assert linalg.inv([[2, 0], [0, 4]]).tolist() == [[0.5, 0], [0, 0.25]]
    assert linalg.solve(np.eye(2, dtype="f8"), np.ones(2, "c8")).dtype == "complex128"


SOLVERS = {
    "inv": linalg.inv,
    "solve": lambda a: linalg.solve(a, a),
    "cholesky": linalg.cholesky,
    "matrix_power": lambda a: linalg.matrix_power(a, -1),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a),
    "cho_solve": lambda a: linalg.cho_solve((a, True), a),
}
FUNCTIONS = SOLVERS | {name: getattr(linalg, name) for name in ("det", "slogdet", "qr", "lu")}


@pytest.mark.parametrize("name", SOLVERS)
def test_one_singular_matrix_in_a_stack_raises(run, name):
    a = np.stack([np.eye(3), np.diag([1.0, 0, 1])])
    for f in run.some([SOLVERS[name], pb.grad(lambda a: SOLVERS[name](a).sum())]):
        with pytest.raises(np.linalg.LinAlgError, match=f"^{name}: the matrix is (singular|not)"):
            run(f, a)


def test_each_error_names_its_own_line(run):
    first = lambda a: linalg.inv(a)  # noqa: E731  # first
    second = lambda a: linalg.inv(a)  # noqa: E731  # second
    for f, line in (first, line_of("first")), (second, line_of("second")):
        with pytest.raises(np.linalg.LinAlgError, match=line):
            run(f, np.zeros((2, 2)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_nan_spreads_only_through_its_own_matrix(run, name):
    a = positive((2, 5, 5), "float64")
    clean = pb.tree.leaves(run(FUNCTIONS[name], a))
    a[1, 2] = a[1, :, 2] = np.nan
    try:
        spoilt = pb.tree.leaves(run(FUNCTIONS[name], a))
    except np.linalg.LinAlgError:  # some builds of LAPACK refuse it
        assert name == "cholesky"
    else:
        assert np.isnan(spoilt[-1][1]).any()
        pb.testing.assert_close([x[0] for x in spoilt], [x[0] for x in clean])


def test_compiled_programs_stay_out_of_python(monkeypatch):
    monkeypatch.setattr(callbacks, "_array_at", None)  # the way back into Python
    a = positive((2, 5, 5), "float64")
    pb.testing.assert_close(
        pb.jit(lambda a: [f(a) for f in FUNCTIONS.values()])(a), [f(a) for f in FUNCTIONS.values()]
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.inv(pb.ones(3)), np.linalg.LinAlgError, "inv: needs at least 2 axes"),
        (lambda: linalg.det(pb.ones((2, 3))), np.linalg.LinAlgError, "det: needs square"),
        (lambda: linalg.lu(pb.eye(2, dtype=pb.float16)), TypeError, "lu: not defined for float16"),
        (lambda: linalg.qr(pb.eye(2), mode="raw"), ValueError, "qr: mode must be"),
        (lambda: linalg.solve(pb.eye(2), pb.ones(3)), ValueError, "solve: the sizes differ"),
        (lambda: linalg.solve(pb.eye(2), 1.0), ValueError, "solve: the sizes differ"),
        (lambda: linalg.solve(pb.ones((2, 1, 1)), pb.ones((3, 1, 1))), ValueError, "broadcast"),
        (lambda: linalg.solve_triangular([[1]], [1], "H"), ValueError, "trans must be"),
        (lambda: linalg.cho_solve(pb.eye(2), pb.ones(2)), TypeError, "must be a pair"),
        (lambda: linalg.matrix_power(pb.eye(2), 0.5), TypeError, "must be an integer"),
        (lambda: linalg.norm(pb.ones(2), "fro"), ValueError, "^norm: ord must be a number"),
        (lambda: linalg.norm(pb.eye(2), 3), ValueError, "^norm: ord must be 'fro'"),
        (lambda: linalg.norm(pb.ones((2, 2, 2)), 2), ValueError, "norm: needs 1 or 2 axes"),
        (lambda: linalg.matrix_norm(pb.ones(2)), ValueError, "matrix_norm: needs at least 2"),
        (lambda: linalg.outer(pb.eye(2), pb.ones(2)), ValueError, "outer: needs 1 axis"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_vmap_batches_a_draw_that_depends_on_no_argument():
    def both(_):
        a = pb.random.normal((2, 2), dtype=pb.float64, rng=pb.random.Generator(0))
        return a, linalg.det(a)

    a, got = pb.vmap(both)(pb.ones(3))
    near(np.asarray(got), np.linalg.det(np.asarray(a)), a.dtype)

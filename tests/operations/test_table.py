"""One set of tests for every row of the table, on each tier.

Each test computes all its cases together, so that they share compiled kernels.
"""

import functools
import importlib
import itertools
import pathlib
import pkgutil

import numpy as np
import pytest
from numerics import close, slope
from table import SPECIAL

import pullback as pb
from pullback._ir.node import Leaf, Primitive
from pullback._tracing.boundary import trace_closure

FILES = sorted(pathlib.Path(__file__).parent.glob("table*.py"))
ROWS = [row for file in FILES for row in importlib.import_module(file.stem).ROWS]
EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "complex64": 2**-23}


def rows(selected):
    return pytest.mark.parametrize("row", selected, ids=lambda row: row.name)


def skip_if_heavy(tier, row):
    if row.heavy and tier == "always":
        pytest.skip("tests/peers has this one compiled")


def is_inexact(dtype):
    return dtype.kind in "fcV"


def widest(row):
    """The row's real and complex types in double precision, or else its last type."""
    return [d for d in row.dtypes if d.name in ("float64", "complex128")] or row.dtypes[-1:]


def draw(rng, row, shape, dtype):
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        large = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        small = rng.integers(max(info.min, -9), 10, shape, dtype)
        return np.where(rng.random(shape) < 0.3, large, small)
    values = rng.uniform(row.low, row.high, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(-0.2, 0.2, shape) * (row.high - row.low)
    return np.array(values, dtype)


def sample(row, dtype, n, seed=0):
    """The arguments of the row's type, and the fixed ones."""
    rng = np.random.default_rng(seed)
    return [draw(rng, row, shape, dtype) for shape in row.shapes(n)], row.fixed(rng, n)


def with_specials(arrays):
    dtype = arrays[0].dtype
    if dtype.kind in "bc":
        return arrays
    values = SPECIAL
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, info.bits - 1, info.bits, info.max, info.min, -1 if info.min else 3]
    grid = np.array(list(itertools.product(values, repeat=len(arrays))), dtype)
    return [np.concatenate([x, column]) for x, column in zip(arrays, grid.T, strict=True)]


def apply(f, *arrays):
    return f(*map(pb.asarray, arrays))


def expected(row, arrays, fixed):
    """The reference's result, rounded to the type that the operation should give."""
    dtype = arrays[0].dtype
    if is_inexact(dtype):
        arrays = [x.astype(complex if dtype.kind == "c" else float) for x in arrays]
    with np.errstate(all="ignore"):
        want = np.asarray(row.reference(*arrays, *fixed))
        if row.result:
            return want.astype(row.result(dtype))
        return want.astype(dtype) if is_inexact(want.dtype) and is_inexact(dtype) else want


def assert_matches(got, want, exact, label):
    got = np.asarray(got)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    if not is_inexact(want.dtype):
        return np.testing.assert_array_equal(got, want, label)
    tolerance = (
        0 if exact else EPSILON.get(want.dtype.name, 2**-50) * (4 if got.itemsize < 4 else 32)
    )
    got, want = (x.astype(complex if x.dtype.kind == "c" else float) for x in (got, want))
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=label)


EITHER_ZERO = ("maximum", "minimum", "mul_no_nan", "chain")  # their definitions leave the sign open


def assert_values(row, got, want, label):
    assert_matches(got, want, row.exact, label)
    if row.special and want.dtype.kind in "fV" and row.name not in EITHER_ZERO:
        zeros = (want == 0) & (np.asarray(got) == 0)
        assert (np.signbit(got) == np.signbit(want))[zeros].all(), f"{label}: signs of zeros"


@rows(ROWS)
def test_values_and_types(tier, row):
    skip_if_heavy(tier, row)
    cases = [(dtype, 67) for dtype in row.dtypes]
    sizes = [n for n in (0, 1, 17) if n >= row.smallest]
    cases += itertools.product(row.dtypes if tier == "never" else widest(row)[:1], sizes)
    results = []
    for dtype, n in cases:
        arrays, fixed = sample(row, dtype, n)
        if row.special and n == 67:
            arrays = with_specials(arrays)
        results.append((apply(row.f, *arrays, *fixed), expected(row, arrays, fixed)))
    for (dtype, n), (got, want) in zip(cases, pb.realize(results), strict=True):
        assert_values(row, got, want, f"{dtype}, size {n}")


def is_differentiable(row):
    if not (row.smooth and is_inexact(dtype := widest(row)[0])):
        return False
    return is_inexact(expected(row, *sample(row, dtype, 2)).dtype)


def like(rng, x):
    parts = rng.standard_normal((2, *x.shape))
    return np.array(parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0])


def inner(xs, ys):
    return sum(np.vdot(np.asarray(x), np.asarray(y)).real for x, y in zip(xs, ys, strict=True))


class Problem:
    """A row at one point, with two directions there and a cotangent."""

    def __init__(self, row, dtype):
        self.row, (self.xs, self.fixed) = row, sample(row, dtype, 5)
        rng = np.random.default_rng(1)
        self.u, self.v = ([like(rng, x) for x in self.xs] for _ in range(2))
        self.c = like(rng, self.at())

    def at(self, s=0.0, t=0.0, u=None):
        moved = (x + s * a + t * b for x, a, b in zip(self.xs, u or self.u, self.v, strict=True))
        return np.asarray(self.row.reference(*map(np.asarray, moved), *self.fixed))

    def only(self, index):
        """The direction `u`, in one argument alone."""
        return [x * (i == index) for i, x in enumerate(self.u)]

    def f(self, xs):
        return self.row.f(*xs, *map(pb.asarray, self.fixed))

    def loss(self, xs):
        """Not linear in the result, so that a linear operation's second derivative shows."""
        y = self.f(xs)
        return pb.sum(pb.real(pb.conj(self.c) * y * y))

    def alone(self, index):
        return lambda x: self.f([x if i == index else pb.asarray(y) for i, y in enumerate(self.xs)])


@rows(list(filter(is_differentiable, ROWS)))
def test_first_derivatives(tier, row):
    skip_if_heavy(tier, row)
    for p in (Problem(row, dtype) for dtype in widest(row)):
        parts = range(len(p.xs))
        # Alone, an argument meets the symbolic zeros of the others.
        alone = [i for i in parts if len(parts) > 1 and tier == "never"]
        tangent, (cotangents,), singles = pb.realize(
            (
                pb.jvp(p.f, (p.xs,), (p.u,))[1],
                pb.vjp(p.f, p.xs)[1](p.c),
                [
                    (
                        pb.jvp(p.alone(i), (p.xs[i],), (p.u[i],))[1],
                        pb.vjp(p.alone(i), p.xs[i])[1](p.c),
                    )
                    for i in alone
                ],
            )
        )
        shares = [slope(lambda s, p=p, i=i: p.at(s, u=p.only(i)), 1e-4) for i in parts]
        close(tangent, sum(shares), 1e-7, 1e-7)
        for x, u, cotangent, share in zip(p.xs, p.u, cotangents, shares, strict=True):
            assert (cotangent.dtype, cotangent.shape) == (x.dtype, x.shape)
            close(inner([cotangent], [u]), inner([p.c], [share]), 1e-7, 1e-7)
        for i, (single_tangent, (single_cotangent,)) in zip(alone, singles, strict=True):
            close(single_tangent, shares[i], 1e-7, 1e-7)
            close(single_cotangent, np.asarray(cotangents[i]))


@rows(list(filter(is_differentiable, ROWS)))
def test_second_derivatives(tier, row):
    skip_if_heavy(tier, row)
    for p in (Problem(row, dtype) for dtype in widest(row)):

        def along_u(xs, p=p):
            return pb.jvp(p.loss, (xs,), (p.u,))[1]

        def gradient_dot_u(xs, p=p):
            pairs = zip(pb.grad(p.loss)(xs), p.u, strict=True)
            return sum(pb.sum(pb.real(g * np.conj(u))) for g, u in pairs)

        want = slope(lambda t, p=p: slope(lambda s: inner([p.c], [p.at(s, t) ** 2]), 3e-4), 3e-4)
        got = [inner(pb.jvp(pb.grad(p.loss), (p.xs,), (p.u,))[1], p.v)]
        if tier == "never":  # the other orders differ before the program reaches a tier
            got += [inner(pb.grad(f)(p.xs), p.v) for f in (along_u, gradient_dot_u)]
            got += [pb.jvp(along_u, (p.xs,), (p.v,))[1].item()]
        close(got, [want] * len(got), 1e-5, 1e-5)
        if tier == "always":
            break


@rows([row for row in ROWS if is_differentiable(row) and np.dtype("float16") in row.dtypes])
def test_derivatives_keep_narrow_types(row):
    with pb.config(compile="never"):
        for dtype in (d for d in row.dtypes if d.name in EPSILON):
            xs, fixed = sample(row, dtype, 3)

            def f(xs, fixed=fixed):
                return row.f(*xs, *map(pb.asarray, fixed))

            def derivatives(xs):
                y, tangent = pb.jvp(f, (xs,), (xs,))
                assert tangent.dtype == y.dtype
                return [tangent, *pb.vjp(f, xs)[1](pb.ones_like(y))[0]]

            wide = [x.astype(complex if dtype.kind == "c" else float) for x in xs]
            got, tolerance = derivatives(xs), 64 * EPSILON[dtype.name]
            assert [g.dtype for g in got[1:]] == [dtype] * len(xs)
            for ours, want in zip(got, map(np.asarray, derivatives(wide)), strict=True):
                close(np.asarray(ours).astype(want.dtype), want, tolerance, tolerance)


@rows(ROWS)
def test_vmap(tier, row):
    skip_if_heavy(tier, row)
    dtype = widest(row)[0]
    samples = [sample(row, dtype, 5, seed) for seed in range(3)]
    count, elements = len(samples[0][0]), [[*xs, *fixed] for xs, fixed in samples]
    masks = list(itertools.product([False, True], repeat=len(elements[0])))[1:]
    if tier == "always":
        masks = [mask for mask in masks if sum(mask) in (1, len(mask))]
    results = []
    for mask in masks:
        chosen = [[(e if m else elements[0])[i] for i, m in enumerate(mask)] for e in elements]
        columns = zip(zip(*chosen, strict=True), mask, strict=True)
        arguments = [np.stack(xs, -1) if mapped else xs[0] for xs, mapped in columns]
        each = pb.vmap(row.f, tuple(-1 if mapped else None for mapped in mask))
        if row.sizing is not None and mask[row.sizing]:
            with pytest.raises(TypeError, match=r"vmap: .*size"):
                apply(each, *arguments)
            continue
        want = np.stack([expected(row, xs[:count], xs[count:]) for xs in chosen])
        results.append((mask, apply(each, *arguments), want))
    for mask, got, want in pb.realize(results):
        assert_matches(got, want, row.exact, f"batched: {mask}")


def test_every_primitive_has_a_row():
    names = [module.name for module in pkgutil.walk_packages(pb.__path__, "pullback.")]
    names = [name for name in names if "._runtime.cuda." not in name]  # those need the extra
    values = (x for name in names for x in vars(importlib.import_module(name)).values())
    primitives = {x for x in values if isinstance(x, Primitive) and not isinstance(x, Leaf)}
    exercised = set()
    for row in ROWS:
        xs, fixed = sample(row, widest(row)[0], 3)
        tensors = list(map(pb.asarray, xs + fixed))
        program = trace_closure("test", functools.partial(row.f, *tensors)).program
        exercised |= {step.op for step in program.all_steps()}
    assert len(primitives) > 80
    # The first two only exist while a derivative is being traced, which every row does. The last
    # needs several processes, and tests/training/collectives.py puts it through the same.
    assert {op.name for op in primitives - exercised} == {
        "mark",
        "linear",
        "recalled",
        "collective",
        "onnx",  # only in a program that is being exported
        "surrogate",  # of solve_ivp, whose row is among the composite ones
        *("sparse_product", "quantized_product"),  # what the rows of those products expand into
        *("blank", "stand_in", "repeat", "print"),  # of loops, whose own tests reach them
    }

"""Edge cases in gradients, fused kernels and lazy evaluation.

Tiny and plain runs on NumPy; large or jitted is compiled. Each case is followed, at the end of the
file, over the other operations and types that its kind of fault can touch.
"""

import multiprocessing

import numpy as np
import pytest
from numerics import close, normal, same

import pullback as pb

INF, NAN = np.inf, np.nan


@pytest.fixture(params=["plain", "jit"])
def run(request):
    if request.param == "jit":
        return pb.jit
    return lambda f: lambda *args: f(*(put(x) if type(x) is np.ndarray else x for x in args))


@pytest.fixture(params=[13, 100_003], ids=["tiny", "large"])
def n(request):
    return request.param


def put(values, dtype=None):
    return pb.asarray(np.array(values, dtype=dtype))


def tiled(values, n, dtype="float64"):
    return np.resize(np.array(values, dtype=dtype), n)


def test_where_grad_ignores_untaken_branch(run, n):
    """A NaN in the branch that where() discards does not reach the gradient."""
    x = tiled([4.0, -1.0, 0.25, -9.0], n)
    grad = pb.grad(lambda x: pb.sum(pb.where(x > 0, pb.sqrt(x), 3 * x)))
    close(run(grad)(put(x)), tiled([0.25, 3.0, 1.0, 3.0], n))


def test_squared_norm_grad_at_origin(run, n):
    """The squared length of a vector has gradient 2x, also at the origin."""
    x = normal(0, n, 3)
    x[::4] = 0
    grad = pb.grad(lambda x: pb.sum(pb.linalg.vector_norm(x, axis=1) ** 2))
    close(run(grad)(put(x)), 2 * x)


def test_pow_derivatives_at_zero_base(run):
    """Powers of zero have their finite derivatives in both base and exponent."""
    powers, coeffs = put([0.0, 1.0, 2.0, 3.0]), put([7.0, -2.0, 5.0, 4.0])

    def poly(x):
        return pb.sum(coeffs * x**powers)

    close(run(pb.grad(poly))(put(0.0)), -2.0)
    close(run(pb.hessian(poly))(put(0.0)), 10.0)
    bases = put([0.0, 3.0])
    grad = pb.grad(lambda p: pb.sum(bases**p))
    close(run(grad)(put([1.5, 2.0])), [0.0, 9 * np.log(3)])


def test_max_grad_with_ties(run, n):
    """Tied maxima share one unit of gradient and the other entries get none."""
    x = tiled([1.0, 6.0, -2.0, 6.0, 6.0], n)
    grad = np.asarray(run(pb.grad(pb.max))(put(x)))
    assert (grad >= 0).all() and (grad[x < 6] == 0).all()
    close(grad.sum(), 1.0)
    twice = pb.grad(lambda x: pb.sum(pb.maximum(x, x)))
    close(run(twice)(put(x)), np.ones(n))


def test_prod_grad_with_zeros(run, n):
    """Each factor's gradient is the product of the others, zeros included."""
    rows = np.arange(n) % 3
    x = np.array([[2.0, 3.0, -5.0], [2.0, 0.0, -5.0], [0.0, 3.0, 0.0]])
    want = np.array([[-15.0, -10.0, 6.0], [0.0, -10.0, 0.0], [0.0, 0.0, 0.0]])
    grad = pb.grad(lambda x: pb.sum(pb.prod(x, axis=1)))
    close(run(grad)(put(x[rows])), want[rows])


def test_gather_grad_adds_repeats(run, n):
    """An element read many times, by either sign of index, gets every contribution."""
    index, weights = tiled([1, 4, 1, -1, -4, 0], n, "int64"), normal(1, n)
    want = np.zeros(5)
    np.add.at(want, index, weights)
    i, w = put(index), put(weights)
    grad = pb.grad(lambda x: pb.sum(x[i] * w))
    close(run(grad)(put(np.ones(5))), want, atol=1e-9)


def test_nested_derivatives_stay_apart(run):
    """An inner derivative treats a closed-over outer variable as a constant."""
    one = put(1.0)

    def forward(f):
        return lambda x: pb.jvp(f, (x,), (one,))[1]

    for outer in (pb.grad, forward):
        for inner in (pb.grad, forward):
            # The inner derivative is 2xy at y = x, so the product is 2x^3.
            slope = outer(lambda x, inner=inner: x * inner(lambda y: x * y * y)(x))
            close(run(slope)(put(3.0)), 54.0)


def test_complex_chain_conjugates_once(run, n):
    """A complex gradient is dL/dRe + i dL/dIm, and jvp does not conjugate."""
    z, v, w = (0.3 * (normal(s, n, 2) + 1j * normal(s + 1, n, 2)) for s in (2, 4, 6))
    b = np.array([[0.5 + 1j, -0.25j], [1 - 0.5j, 0.75]])
    y = np.exp(z @ b)

    def f(z):
        return pb.exp(pb.einsum("ij,jk->ik", z, put(b)))

    def loss(z):
        return pb.sum(pb.abs(f(z) - put(w)) ** 2)

    close(run(pb.grad(loss))(put(z)), (2 * (y - w) * y.conj()) @ b.conj().T)
    tangent = run(lambda z, v: pb.jvp(f, (z,), (v,))[1])(put(z), put(v))
    close(tangent, y * (v @ b))
    cotangent = run(lambda z, v: pb.vjp(f, z)[1](v)[0])(put(z), put(v))
    close(cotangent, (v * y.conj()) @ b.conj().T)


def test_rewrites_keep_nan_and_inf(run, n):
    """Neither algebraic shortcuts nor vectorised maxima may lose a NaN or an infinity."""
    x = tiled([2.0, INF, 0.0, -INF, -3.0], n, "float32")
    x[n // 2] = NAN

    def f(xp, x):
        return x * 0, x - x, x / x, x == x, xp.maximum(x, -x), xp.max(x), xp.min(x)

    with np.errstate(all="ignore"):
        wanted = f(np, x)
    for got, want in zip(run(lambda x: f(pb, x))(put(x)), wanted, strict=True):
        same(got, want)


def test_integer_division_floors(run, n):
    """Integer // rounds down and % takes the divisor's sign, for constants too."""
    a = tiled([-9, 9, -1, 0, -8, 2**31 - 1, -(2**31)], n, "int32")
    b = tiled([4, -4, 7, -3, 2], n, "int32")

    def f(a, b):
        return a // b, a % b, a // 4, a % 4, a // -3, a % -3

    for got, want in zip(run(f)(put(a), put(b)), f(a, b), strict=True):
        same(got, want)


def test_integer_division_never_traps(run, n):
    """The lowest integer over -1 wraps, and division by zero gives 0."""
    for dtype in ("int32", "int64"):
        low = np.iinfo(dtype).min
        a, b = tiled([low, 17, -5, 0, 9], n, dtype), tiled([-1, 0, 0, 0, 2], n, dtype)
        quotient, rest = run(lambda a, b: (a // b, a % b))(put(a), put(b))
        same(quotient, tiled([low, 0, 0, 0, 4], n, dtype))
        same(rest, tiled([0, 0, 0, 0, 1], n, dtype))


def test_padding_survives_fusion(run, n):
    """Padding holds its fill value whatever is fused before or after it."""
    x = tiled([0.5, 2.0, 4.0], n)

    def f(xp, x):
        return (
            xp.pad(xp.exp(x), (2, 3)),
            xp.pad(1 / x, (2, 3)),
            xp.exp(xp.pad(x, (2, 3))),
            xp.sum(xp.pad(xp.log(x), (2, 3), constant_values=7.0)[1:]),
            xp.pad(x, (0, 1), constant_values=-6.0)[-1],
        )

    for got, want in zip(run(lambda x: f(pb, x))(put(x)), f(np, x), strict=True):
        close(got, want)


def test_trig_of_large_arguments(run, n):
    """Sine and cosine stay accurate far from zero."""
    for dtype, top, tol in (("float32", 2e37, 1e-6), ("float64", 3e290, 1e-14)):
        x = tiled([0.7, 123456.0, -4e7, 6e9, -5e15, 8e21, top], n, dtype)
        sin, cos = run(lambda x: (pb.sin(x), pb.cos(x)))(put(x))
        close(sin, np.sin(x.astype("float64")), rtol=0, atol=tol)
        close(cos, np.cos(x.astype("float64")), rtol=0, atol=tol)


def test_long_float32_sums_do_not_drift(run):
    """Millions of float32 terms add up to within 0.1% along any axis."""
    rows = 2_000_001
    x = put(np.full((rows, 2), 0.3), "float32")
    close(run(pb.sum)(x), 0.6 * rows, rtol=1e-3)
    close(run(lambda x: pb.mean(x, axis=0))(x), [0.3, 0.3], rtol=1e-3)
    close(run(lambda x: pb.sum(x.T * x.T, axis=1))(x), [0.09 * rows] * 2, rtol=1e-3)


def test_empty_and_scalar_shapes(run, n):
    """Reducing nothing gives the identity, and gradients keep empty and 0-d shapes."""
    a, b = put(np.ones((n, 0))), put(np.ones((0, 3)))
    same(run(lambda a, b: a @ b + 1)(a, b), np.ones((n, 3)))
    same(run(lambda a: pb.prod(pb.exp(a), axis=1))(a), np.ones(n))
    same(run(lambda a: pb.all(a > 5))(a), True)
    same(run(pb.grad(lambda a: pb.sum(a @ b)))(a), np.ones((n, 0)))
    same(run(pb.grad(lambda s: pb.sum(s * a) + 2 * s))(put(5.0)), 2.0)


def test_masked_softmax(run, n):
    """Masked logits weigh nothing, and a fully masked row leaves other rows alone."""
    x = np.full((3, n), -INF)
    x[1, -2:] = np.log([1.0, 3.0])
    x[2] = -2000.0
    want = np.zeros((2, n))
    want[0, -2:], want[1] = [0.25, 0.75], 1 / n
    total = run(lambda x: pb.logsumexp(x, axis=1))(put(x))
    close(total, [-INF, np.log(4), np.log(n) - 2000])
    close(run(lambda x: pb.nn.softmax(x, 1))(put(x))[1:, :], want)
    grad = pb.grad(lambda x: pb.sum(pb.logsumexp(x, axis=1)))
    close(run(grad)(put(x))[1:, :], want)


def test_out_of_range_index_raises(run, n):
    """One bad index in a read or an update raises IndexError."""
    x = put(np.arange(6.0))
    for bad in (6, -7, 2**32 + 1):
        index = tiled([0, 5, -6], n, "int64")
        index[-2] = bad
        for f in (lambda x, i: pb.sum(x[i] * 2), lambda x, i: x.at[i].add(1.0)):
            with pytest.raises(IndexError):
                np.asarray(run(f)(x, put(index)))


def test_results_ignore_later_writes_to_source(run, n):
    """Reusing a NumPy buffer does not change results already asked for."""
    spare = np.empty(n + 8)
    start = -spare.ctypes.data % 64 // 8  # Aligned memory invites zero-copy sharing.
    buffer = spare[start : start + n]
    double, results = run(lambda x: x * 2), []
    for step in range(20):
        buffer[:] = step
        results.append(double(pb.asarray(buffer, dtype=pb.float64)))
    buffer[:] = -1
    for step, got in enumerate(results):
        same(got, np.full(n, 2.0 * step))


def test_deep_graphs():
    """Long chains can be compiled, differentiated and dropped without recursion."""

    def chain(y, depth):
        for _ in range(depth):
            y = pb.sin(y)
        return y

    value, slope = 0.9, 1.0
    for _ in range(2000):
        value, slope = np.sin(value), slope * np.cos(value)
    x = put(0.9)
    close(pb.jit(lambda x: chain(x, 2000))(x), value)
    close(pb.grad(lambda x: chain(x, 2000))(x), slope)
    unread = chain(x, 100_000)
    del unread
    close(x + 1, 1.9)


def test_jit_cache_tells_scalars_apart():
    """Python scalars that compare or hash alike do not share a compiled result."""
    lift = pb.jit(lambda s: pb.asarray(s))
    kinds = [np.asarray(lift(s)).dtype.kind for s in (1, 1.0, True, 1 + 0j, 1)]
    assert kinds == ["i", "f", "b", "c", "i"]
    scale = pb.jit(lambda x, s: x * s)
    for s in (-1, -2, 0.5, 2**60):
        same(scale(put([3.0]), s), [3.0 * s])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_can_compute():
    """A child forked after parallel work can run old and new kernels."""
    x = normal(9, 400_000)
    energy = pb.jit(lambda x: pb.sum(x * x))
    close(energy(put(x)), np.sum(x * x))

    def work():
        close(energy(put(x + 1)), np.sum((x + 1) ** 2))
        close(pb.sum(pb.cos(put(x))), np.sum(np.cos(x)))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    status = child.exitcode
    child.kill()
    child.join()
    assert status == 0, "the child hung" if status is None else "the child failed"


FLOATS = [pb.float16, pb.bfloat16, pb.float32, pb.float64]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def wide(x):
    return np.asarray(x).astype("complex128" if np.iscomplexobj(x) else "float64")


def each(run, f, *cases):
    """`f` on each case, all in one program."""
    tensors = [pb.tree.map(pb.asarray, case) for case in cases]
    return pb.realize(run(lambda cases: [f(case) for case in cases])(tensors))


def test_no_singular_function_poisons_the_branch_that_is_taken(run):
    singular = [
        *(pb.sqrt, pb.log, pb.log2, pb.log10, pb.log1p, pb.reciprocal, pb.asin, pb.acos, pb.acosh),
        *(pb.atanh, pb.erfinv, pb.gammaln, pb.digamma, pb.exp, pb.expm1, pb.sinh, pb.tan),
        *(lambda x: x**0.3, lambda x: x**x, lambda x: x / x, lambda x: x * x * x),
        *(lambda x: pb.atan2(x, x), lambda x: pb.hypot(x, x), lambda x: 1 % x),
    ]
    x = np.array([0.0, -1.0, 1.0, -2.0, 1e4, INF, -INF, NAN], "float32")
    untaken = pb.zeros(8, dtype=pb.bool)

    def f(x):
        return pb.where(untaken, sum(g(x) for g in singular), 3 * x)

    def derivatives(x):
        gradient = pb.grad(lambda x: pb.sum(f(x)))
        return pb.jvp(f, (x,), (pb.ones(8),))[1], *pb.jvp(gradient, (x,), (pb.ones(8),))

    same(pb.stack(run(derivatives)(x)), np.float32([[3] * 8, [3] * 8, [0] * 8]))


def test_every_way_of_discarding_a_value_discards_its_slope(run):
    def overwritten(y):
        y[0] = 0
        return y

    first = pb.asarray([0])
    ways = [
        lambda y: y[1:],
        lambda y: y[first + 1],
        overwritten,
        lambda y: y.at[first].set(0),
        lambda y: pb.maximum(y, -5),
        lambda y: pb.clip(y, -5, 5),
        pb.max,
        lambda y: pb.sort(y)[1],
        lambda y: pb.nn.relu(y),
        lambda y: pb.nan_to_num(y),
        lambda y: y * pb.asarray([0.0, 1.0]),
    ]
    gradients = run(lambda x: [pb.grad(lambda x, w=w: pb.sum(w(pb.log(x))))(x) for w in ways])
    same(pb.stack(gradients(put([0.0, 2.0]))), np.tile([0.0, 0.5], (len(ways), 1)))


def test_a_real_infinity_is_reported(run):
    slopes = run(lambda x: [pb.grad(f)(x) for f in (pb.sqrt, pb.log, lambda x: x**0.5)])
    same(pb.stack(slopes(put(0.0))), np.full(3, INF))


def test_every_squared_length_is_smooth_at_the_origin(run):
    lengths = [
        pb.linalg.vector_norm,
        lambda x: pb.linalg.vector_norm(x, ord=3),
        lambda x: pb.linalg.vector_norm(x, ord=1),
        lambda x: pb.linalg.vector_norm(x, ord=INF),
        lambda x: pb.sum(abs(x)),
        lambda x: pb.hypot(*abs(x)),
        pb.std,
    ]
    origins = [np.zeros(2, dtype) for dtype in (pb.float16, pb.float32, pb.complex128)]
    gradient = pb.grad(lambda x: sum(length(x) ** 2 for length in lengths))
    for got, origin in zip(each(run, gradient, *origins), origins, strict=True):
        same(got, origin)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_whole_powers_of_zero_at_every_order(run, dtype):
    def derivatives(x):
        def f(x):
            return pb.concat(
                [x ** pb.arange(4).astype(x.dtype), pb.stack([x**k for k in range(4)])]
            )

        found = []
        for _ in range(3):
            f = pb.jacfwd(f, holomorphic=dtype == "complex128")
            found.append(f(x))
        return pb.stack(found)

    close(run(derivatives)(put(0, dtype)), np.tile([[0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 6]], 2))


def test_all_ties_share_equally(run):
    index = pb.zeros(3, dtype=pb.int64)
    extremes = [
        pb.max,
        pb.min,
        lambda x: pb.sum(pb.max(x.reshape(2, 1, 2), axis=(0, 2))),
        lambda x: pb.maximum(pb.minimum(x[0], x[1]), pb.minimum(x[2], x[3])),
        lambda x: x[:1].at[index].max(x[1:])[0],
        lambda x: x[:1].at[index].min(x[1:])[0],
    ]
    ties = [
        np.full(4, value, dtype) for dtype, value in zip(FLOATS, (2, 0, INF, -INF), strict=True)
    ]
    for got in each(run, lambda x: pb.stack([pb.grad(f)(x) for f in extremes]), *ties):
        same(wide(got), np.full((6, 4), 0.25))


def test_every_product_is_right_at_zeros_to_second_order(run):
    index = pb.zeros(3, dtype=pb.int64)
    products = [pb.prod, lambda x: pb.cumprod(x)[-1], lambda x: x[:1].at[index].multiply(x[1:])[0]]
    xs = np.array([[2, 3, -5, 7], [2, 0, -5, 7], [0, 3, 0, 7], [2, 0, 0, 7], [2, 0, 0, 0.0]])
    first = [[np.prod(np.delete(x, i)) for i in range(4)] for x in xs]
    second = [
        [[(i != j) * np.prod(np.delete(x, [i, j])) for i in range(4)] for j in range(4)] for x in xs
    ]
    for f in products:
        close(run(pb.vmap(pb.grad(f)))(xs), first)
        close(run(pb.vmap(pb.hessian(f)))(xs), second)


def test_every_repeating_read_adds_its_gradients(run):
    index = np.array([2, 0, 2, -1])
    reads = [
        lambda xp, x: xp.take(x, index, axis=1),
        lambda xp, x: xp.take_along_axis(x, xp.asarray(np.stack([index, index[::-1]])), axis=1),
        lambda xp, x: x[[[1], [1]], index],
        lambda xp, x: xp.repeat(x, 3, axis=0),
        lambda xp, x: xp.tile(x, (2, 2)),
        lambda xp, x: xp.broadcast_to(x[:, None], (2, 4, 3)),
        lambda xp, x: xp.concat([x[:, :2], x[:, 1:], x[::-1]], axis=1),
        lambda xp, x: xp.pad(x, 2, mode="edge"),
    ]
    gradients = run(lambda x: [pb.grad(lambda x, f=f: pb.sum(f(pb, x)))(x) for f in reads])
    for got, f in zip(gradients(put(np.ones((2, 3)))), reads, strict=True):
        close(
            got, np.bincount(f(np, np.arange(6).reshape(2, 3)).ravel(), minlength=6).reshape(2, 3)
        )


def test_nested_derivatives_stay_apart_through_every_wrapper(run):
    wrappers = [
        pb.jit,
        pb.checkpoint,
        lambda f: lambda y: pb.vmap(f)(y[None])[0],
        lambda f: lambda y: pb.cond(y > 0, f, pb.sin, y),
        lambda f: lambda y: pb.scan(lambda c, _: (f(c), None), y, length=1)[0],
    ]

    def product(x, inner, wrap):
        return x * inner(wrap(lambda y: x * y * y))(x)

    def slopes(x):
        modes = pb.jacfwd, pb.jacrev
        return pb.stack([a(product)(x, b, w) for a in modes for b in modes for w in wrappers])

    close(run(slopes)(put(3.0)), [54.0] * 20)


def test_no_identity_is_assumed_that_a_nan_an_infinity_or_a_signed_zero_breaks(run, n):
    def f(xp, x):
        y = x[::-1]
        return xp.stack([
            *(x + 0, 0 + x, x - 0, 0 - x, x * 1, x * -1, x * 0, 0 / x, x / x, x - x, -x + x),
            *(-(x - y), (x + y) - y, (x * y) / y, x / 1, 1 / (1 / x), x**0, x**1, abs(-x)),
            *(xp.sqrt(x * x), xp.sqrt(x) ** 2, xp.where(x < y, x, y), xp.where(x == 0, 0, x)),
            *(xp.where(~(x < y), x, y), xp.where(x <= x, x, 7), xp.minimum(x, INF)),
        ])  # fmt: skip

    cases = [tiled([0.0, -0.0, INF, -INF, NAN, 4.0, -1.0], n, t) for t in ("float16", "float64")]
    for got, x in zip(each(run, lambda x: f(pb, x), *cases), cases, strict=True):
        with np.errstate(all="ignore"):
            want = f(np, x)
        same(got, want)
        same(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_nan_anywhere_reaches_every_reduction(run, dtype):
    x = np.where(np.eye(67) == 1, NAN, 1.0).astype(dtype)
    reductions = pb.max, pb.min, pb.sum, pb.prod, pb.logsumexp

    def f(x):
        values = [reduce(x, axis=axis) for reduce in reductions for axis in (0, 1)]
        return pb.stack([*values, pb.sort(x)[:, -1]]), pb.argmax(x, axis=1), pb.argmin(x, axis=0)

    values, *places = run(f)(x)
    assert np.isnan(wide(values)).all()
    same(pb.stack(places), np.tile(np.arange(67), (2, 1)))


def test_a_multiply_and_an_add_round_twice(run, n):
    cases = [tiled([1 + 2.0**-bits], n, t) for t, bits in (("f2", 6), ("f4", 13), ("f8", 28))]
    for got, x in zip(each(run, lambda x: x * x - 1, *cases), cases, strict=True):
        same(got, x * x - 1)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_division_of_every_integer_type_by_tensors_and_constants(run, dtype):
    info = np.iinfo(dtype)
    values = [v for v in (info.min, -9, -8, -1, 0, 1, 2, 7, 8, info.max) if v >= info.min]
    a = np.array(values, dtype)

    def f(xp, a):
        quotients = xp.concat([a[:, None] // a, xp.stack([a // v for v in values])])
        return quotients, xp.concat([a[:, None] % a, xp.stack([a % v for v in values])])

    with np.errstate(all="ignore"):
        wanted = f(np, a)
    for got, want in zip(run(lambda a: f(pb, a))(a), wanted, strict=True):
        same(got, want)


def test_integers_wrap_before_they_are_widened_or_compared(run):
    def f(xp, x):
        parts = (x + 1) // 2, x * 2 // 2, -x, abs(x), x + 1 > x, (x << 1) >> 1, x * x
        return xp.stack([part.astype("float64") for part in parts])

    cases = [np.array([np.iinfo(t).max, np.iinfo(t).min, 3], t) for t in INTEGERS]
    for got, x in zip(each(run, lambda x: f(pb, x), *cases), cases, strict=True):
        same(got, f(np, x))


def test_every_filled_region_survives_fusion(run, n):
    def assigned(x):
        x[1::2] = 3
        return x

    def f(xp, x):
        square = xp.reshape(x[:9], (3, 3))
        filled = [
            xp.concat([1 / x, xp.zeros(2, dtype=x.dtype), xp.log(x)]),
            assigned(1 / x),
            xp.roll(xp.pad(1 / x, (0, 2)), 3),
            xp.pad(xp.pad(1 / x, 1)[::-2], 2, constant_values=5),
            xp.tril(1 / square),
            xp.diag(1 / x[:3]),
            xp.pad(1 / square, 1) @ xp.pad(square, 1, constant_values=2),
        ]
        return [g(y) for y in filled for g in (xp.cos, xp.min)]

    x = tiled([0.5, 2.0, 4.0], n)
    for got, want in zip(run(lambda x: f(pb, x))(x), f(np, x), strict=True):
        close(got, want)


def test_other_functions_of_large_arguments(run, n):
    def f(xp, x):
        turn = xp.exp(1j * x)
        parts = xp.tan(x), turn.real, turn.imag, xp.tanh(x), xp.atan(x), xp.asinh(x)
        return xp.stack([*parts, xp.hypot(x, x), abs(x + 1j * x), x % 7, xp.logaddexp(x, x)])

    for dtype, top, tolerance in (("float32", 2e37, 2e-6), ("float64", 3e290, 1e-14)):
        x = tiled([0.7, 123456.0, -4e7, 6e9, -5e15, 8e21, top], n, dtype)
        close(run(lambda x: f(pb, x))(x), f(np, wide(x)), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("dtype", "count", "tolerance"),
    [(pb.float16, 20_001, 2e-3), (pb.bfloat16, 20_001, 1e-2), (pb.complex64, 2_000_001, 1e-3)],
    ids=str,
)
def test_no_long_sum_drifts(run, dtype, count, tolerance):
    def totals(x):
        gradient = pb.grad(lambda s: pb.real(pb.sum(s * x)))(x[0])
        return pb.stack(
            [pb.sum(x), pb.mean(x) * count, pb.cumsum(x)[-1], x @ (x * 0 + 1), gradient]
        )

    x = np.full(count, 0.3, dtype)
    close(wide(run(totals)(x)), [wide(x[0]) * count] * 5, rtol=tolerance)


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16], ids=str)
def test_a_half_type_counts_many_repeats_of_an_index(run, dtype):
    index = pb.zeros(4096, dtype=pb.int64)
    gradient = pb.grad(lambda x: pb.sum(x[index]))
    same(wide(run(gradient)(pb.ones(2, dtype=dtype))), [4096.0, 0.0])
    added = run(lambda x: x.at[index].add(1))(pb.full((2, 1), 512, dtype=dtype))
    same(wide(added), [[4608.0], [512.0]])


def test_empty_results_and_identities_of_every_family(run):
    def f(xp, x):
        nowhere = xp.zeros(0, dtype=xp.int64)
        return [
            *(reduce(x, axis=1) for reduce in (xp.sum, xp.prod, xp.all, xp.any, xp.cumsum)),
            *(xp.max(x, axis=0), xp.sort(x, axis=1), x[:, nowhere], x[::-1, ::-1], x @ x.T),
            *(xp.concat([x, xp.ones_like(x @ x.T)], axis=1), xp.pad(x, 1), xp.roll(x, 1)),
        ]

    cases = [np.ones((3, 0), dtype) for dtype in ("bool", "int64", "float16")]
    for results, x in zip(each(run, lambda x: f(pb, x), *cases), cases, strict=True):
        for got, want in zip(results, f(np, x), strict=True):
            same(got, want)
    with pytest.raises(ValueError, match=r"max: .*\(3, 0\)"):
        run(pb.max)(cases[2])


@pytest.mark.parametrize("dtype", [pb.float16, pb.float32], ids=str)
def test_masked_logits_in_every_function_of_them(run, dtype):
    x = np.array([[-INF, 0, -INF, 0], [-60000, -60000, -INF, -INF]], dtype)
    weights, labels = np.array([[0, 0.5, 0, 0.5], [0.5, 0.5, 0, 0]]), pb.asarray([1, 0])

    def f(x):
        return [
            pb.exp(pb.nn.log_softmax(x, 1)),
            pb.grad(lambda x: pb.sum(pb.logsumexp(x, axis=1)))(x),
            pb.grad(lambda x: 2 * pb.nn.cross_entropy(x, labels))(x)
            + (labels[:, None] == np.r_[:4]),
            pb.grad(lambda x: pb.sum(pb.logaddexp(x[:, :2], x[:, :1:-1])[0, 1]))(x)[0],
        ]

    *results, pairwise = run(f)(x)
    for got in results:
        close(wide(got), weights, atol=2e-3)
    close(wide(pairwise), [0, 1, 0, 0])


def test_every_use_of_a_bad_index_raises(run):
    def assigned(x, i):
        x[i] = 1.0
        return x

    uses = [
        assigned,
        pb.take,
        lambda x, i: pb.take_along_axis(x, i, axis=0),
        lambda x, i: x[i] * 0,
        lambda x, i: x[None][0, i],
        lambda x, i: pb.vmap(lambda i: x[i])(i),
        pb.grad(lambda x, i: pb.sum(x[i])),
        *(lambda x, i, m=m: getattr(x.at[i], m)(2.0) for m in ("set", "multiply", "min", "max")),
    ]
    for use in uses:
        with pytest.raises(IndexError):
            np.asarray(run(use)(pb.ones(6), put([0, 6])))
    for bad in (np.uint64([2**64 - 1]), np.uint8([255]), np.int8([-128]), np.int64([-(2**63)])):
        with pytest.raises(IndexError):
            np.asarray(run(lambda x, i: x[i])(pb.ones(6), put(bad)))


def test_every_way_in_copies_a_numpy_array():
    x = pb.arange(3.0)

    def assigned(array):
        y = pb.zeros(3)
        y[:] = array
        return y

    ways = [
        *(pb.positive, pb.nn.Parameter, assigned, lambda a: x * 0 + a, lambda a: a + x * 0),
        *(lambda a: x[a], lambda a: pb.stack([a])[0], lambda a: pb.where(a > 0, a, x * 0)),
        *(pb.jit(lambda a: a), pb.vmap(lambda a: a), lambda a: pb.cond(True, abs, abs, a)),
        lambda a: pb.scan(lambda c, a: (c, a), None, a)[1],
        lambda a: pb.vjp(lambda x: x, x)[1](a)[0],
    ]
    for way in ways:
        array = np.array([2, 0, 1])
        result = way(array)
        array[:] = 0
        assert result.tolist() == [2, 0, 1]


def test_deep_graphs_under_the_other_transformations():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    x = put(0.0).requires_grad_()
    chain(x).backward()
    results = [
        x.grad + 2999,
        pb.jvp(chain, (0.0,), (3000.0,))[1],
        pb.vmap(chain)(put([0.0]))[0],
        pb.checkpoint(chain)(put(0.0)),
        pb.cond(True, chain, abs, put(0.0)),
    ]
    assert [result.item() for result in results] == [3000] * 5


def test_no_cache_confuses_numbers_that_compare_alike(run):
    x = put([3.0])
    for wrap in (run, pb.checkpoint, lambda f: lambda x: pb.vmap(f)(x[None])[0]):
        for s in (0.0, -0.0, -1, -2, 1, True, 2**61, 2**61 - 1 + 2**61):
            got = wrap(lambda x, s=s: 1 / (x * s))(x)
            with np.errstate(all="ignore"):
                same(got, 1 / (np.array([3.0]) * s))

"""Derivatives at singular points, zeros, ties and repeats, and inside other derivatives."""

import numpy as np
import pytest
from edges import FLOATS, INF, NAN, each, put, tiled, wide
from numerics import close, normal, same

import pullback as pb


def test_where_grad_ignores_untaken_branch(run, n):
    """A NaN in the branch that where() discards does not reach the gradient."""
    x = tiled([4.0, -1.0, 0.25, -9.0], n)
    grad = pb.grad(lambda x: pb.sum(pb.where(x > 0, pb.sqrt(x), 3 * x)))
    close(run(grad)(put(x)), tiled([0.25, 3.0, 1.0, 3.0], n))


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


def test_squared_norm_grad_at_origin(run, n):
    """The squared length of a vector has gradient 2x, also at the origin."""
    x = normal(0, n, 3)
    x[::4] = 0
    grad = pb.grad(lambda x: pb.sum(pb.linalg.vector_norm(x, axis=1) ** 2))
    close(run(grad)(put(x)), 2 * x)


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


def test_max_grad_with_ties(run, n):
    """Tied maxima share one unit of gradient and the other entries get none."""
    x = tiled([1.0, 6.0, -2.0, 6.0, 6.0], n)
    grad = np.asarray(run(pb.grad(pb.max))(put(x)))
    assert (grad >= 0).all() and (grad[x < 6] == 0).all()
    close(grad.sum(), 1.0)
    twice = pb.grad(lambda x: pb.sum(pb.maximum(x, x)))
    close(run(twice)(put(x)), np.ones(n))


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


def test_prod_grad_with_zeros(run, n):
    """Each factor's gradient is the product of the others, zeros included."""
    rows = np.arange(n) % 3
    x = np.array([[2.0, 3.0, -5.0], [2.0, 0.0, -5.0], [0.0, 3.0, 0.0]])
    want = np.array([[-15.0, -10.0, 6.0], [0.0, -10.0, 0.0], [0.0, 0.0, 0.0]])
    grad = pb.grad(lambda x: pb.sum(pb.prod(x, axis=1)))
    close(run(grad)(put(x[rows])), want[rows])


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


def test_gather_grad_adds_repeats(run, n):
    """An element read many times, by either sign of index, gets every contribution."""
    index, weights = tiled([1, 4, 1, -1, -4, 0], n, "int64"), normal(1, n)
    want = np.zeros(5)
    np.add.at(want, index, weights)
    i, w = put(index), put(weights)
    grad = pb.grad(lambda x: pb.sum(x[i] * w))
    close(run(grad)(put(np.ones(5))), want, atol=1e-9)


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


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16], ids=str)
def test_a_half_type_counts_many_repeats_of_an_index(run, dtype):
    index = pb.zeros(4096, dtype=pb.int64)
    gradient = pb.grad(lambda x: pb.sum(x[index]))
    same(wide(run(gradient)(pb.ones(2, dtype=dtype))), [4096.0, 0.0])
    added = run(lambda x: x.at[index].add(1))(pb.full((2, 1), 512, dtype=dtype))
    same(wide(added), [[4608.0], [512.0]])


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

"""The ends of tensors: padding, empty shapes and indices out of range."""

import numpy as np
import pytest
from edges import each, put, tiled
from numerics import close, same

import pullback as pb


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


def test_empty_and_scalar_shapes(run, n):
    """Reducing nothing gives the identity, and gradients keep empty and 0-d shapes."""
    a, b = put(np.ones((n, 0))), put(np.ones((0, 3)))
    same(run(lambda a, b: a @ b + 1)(a, b), np.ones((n, 3)))
    same(run(lambda a: pb.prod(pb.exp(a), axis=1))(a), np.ones(n))
    same(run(lambda a: pb.all(a > 5))(a), True)
    same(run(pb.grad(lambda a: pb.sum(a @ b)))(a), np.ones((n, 0)))
    same(run(pb.grad(lambda s: pb.sum(s * a) + 2 * s))(put(5.0)), 2.0)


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


def test_out_of_range_index_raises(run, n):
    """One bad index in a read or an update raises IndexError."""
    x = put(np.arange(6.0))
    for bad in (6, -7, 2**32 + 1):
        index = tiled([0, 5, -6], n, "int64")
        index[-2] = bad
        for f in (lambda x, i: pb.sum(x[i] * 2), lambda x, i: x.at[i].add(1.0)):
            with pytest.raises(IndexError):
                np.asarray(run(f)(x, put(index)))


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

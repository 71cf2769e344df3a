"""Attention and its gradient, against the formula in NumPy and against finite differences."""

import numpy as np
import pytest
from numerics import close, slope

import pullback as pb
from pullback.nn import scaled_dot_product_attention as attention


def formula(q, k, v, mask=None, causal=False):
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    terms = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(float).min))
    total = terms.sum(-1, keepdims=True)
    return terms / np.where(total == 0, 1, total) @ v


def operands(stack, m, n, d, e, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((*stack, *shape)) for shape in ((m, d), (n, d), (n, e), (m, e))]


def with_gradient(f):
    def both(q, k, v, cotangent, *rest):
        out, back = pb.vjp(lambda *xs: f(*xs, *rest), q, k, v)
        return out, back(cotangent)

    return both


def check(compiled, reference, arrays, *rest, tolerance=1e-7, dtype=float):
    *xs, cotangent = arrays
    out, gradients = compiled(*(x.astype(dtype) for x in arrays), *rest)
    close(out, reference(*xs, *rest), tolerance, tolerance)
    rng = np.random.default_rng(1)
    for at, gradient in enumerate(gradients):
        way = rng.standard_normal(xs[at].shape)

        def loss(step, at=at, way=way):
            moved = [x + step * way if i == at else x for i, x in enumerate(xs)]
            return np.sum(reference(*moved, *rest) * cotangent)

        close(np.sum(np.asarray(gradient) * way), slope(loss, 1e-4), tolerance, 100 * tolerance)


SIZES = [(7, 1, 1, 1), (33, 97, 5, 19), (130, 70, 48, 48), (200, 290, 17, 3), (1, 9, 4, 4)]


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-7), (np.float32, 1e-4)])
@pytest.mark.parametrize("causal", [False, True])
def test_one_kernel_serves_all_sizes(causal, dtype, tolerance):
    specs = [pb.Spec(("b", 2, *axes), dtype) for axes in ("md", "nd", "ne", "me")]
    compiled = pb.compile(with_gradient(lambda *xs: attention(*xs, is_causal=causal)), *specs)
    for batch, sizes in enumerate([*SIZES, (8, 0, 2, 2), (0, 8, 2, 2)]):
        arrays = operands((1 + batch % 3, 2), *sizes)
        reference = lambda *xs: formula(*xs, causal=causal)  # noqa: E731
        check(compiled, reference, arrays, tolerance=tolerance, dtype=dtype)


@pytest.mark.parametrize("stack, sizes", [((), (300, 300, 8, 8)), ((3, 5), (9, 1, 1, 1))])
def test_fixed_sizes(stack, sizes):
    f = pb.jit(with_gradient(lambda *xs: attention(*xs, is_causal=True)))
    check(f, lambda *xs: formula(*xs, causal=True), operands(stack, *sizes))


@pytest.mark.parametrize("shape", [(40, 110), (3, 1, 1, 110), (3, 2, 40, 1)])
def test_masks(shape):
    rng, f = np.random.default_rng(2), pb.jit(with_gradient(attention))
    arrays = operands((3, 2), 40, 110, 6, 5)
    visible = rng.random(shape) < 0.5
    visible[..., :100] &= shape[-1] == 1  # no key of the first block is seen
    visible[0] = False  # and some queries see none at all
    check(f, formula, arrays, visible)
    check(f, formula, arrays, 30 * rng.standard_normal(shape))


def test_a_row_of_the_lowest_float_attends_evenly():
    q, k, v, cotangent = operands((), 20, 30, 4, 4)
    out, (_, _, to_v) = pb.jit(with_gradient(attention))(
        q, k, v, cotangent, np.full((20, 30), np.finfo(float).min)
    )
    close(out, np.broadcast_to(v.mean(0), (20, 4)))
    close(to_v, np.broadcast_to(cotangent.sum(0) / 30, (30, 4)))


def test_views_and_grouped_heads_are_read_where_they_lie():
    def ours(q, k, v):
        q, k = pb.swapaxes(q, 1, 2), pb.reshape(k.mT, (2, 2, 20, 6))
        return attention(q, k, v[..., ::-1, ::2], enable_gqa=True)

    def reference(q, k, v):
        k, v = (x.repeat(3, axis=1) for x in (k.mT.reshape(2, 2, 20, 6), v[..., ::-1, ::2]))
        return formula(q.swapaxes(1, 2), k, v)

    rng = np.random.default_rng(0)
    shapes = (2, 35, 6, 6), (2, 2, 30, 4), (2, 2, 20, 10), (2, 6, 35, 5)
    check(pb.jit(with_gradient(ours)), reference, list(map(rng.standard_normal, shapes)))


def test_nan_stays_with_the_queries_that_see_it():
    q, k, v, _ = operands((), 40, 40, 4, 4)
    k[30, 0] = np.nan
    out = np.asarray(pb.jit(attention)(q, k, v, is_causal=True))
    assert np.isfinite(out[:30]).all() and np.isnan(out[30:]).all()


def test_the_scores_are_never_stored():
    x = pb.zeros((4096, 8))
    gradient = pb.grad(lambda *xs: pb.sum(attention(*xs, is_causal=True)), (0, 1, 2))
    report = str(pb.explain(gradient, x, x, x))
    assert "attention[" in report and "4096, 4096" not in report


def test_the_mask_and_the_scale_have_gradients():
    q, k, v, _ = operands((), 8, 8, 3, 2)

    def f(bias, scale):
        return attention(q, k, v, bias, scale=scale)

    pb.testing.check_grads(f, (pb.asarray(q @ k.T), pb.asarray(0.3, pb.float64)), order=2)


def test_dropout_keeps_the_mean():
    pb.random.seed(0)
    out = attention(pb.zeros((400, 2)), pb.zeros((50, 2)), pb.ones((50, 1)), dropout_p=0.25)
    assert abs(out.mean().item() - 1) < 0.02 and 0.06 < out.std().item() < 0.1


@pytest.mark.parametrize(
    "shapes, options, message",
    [
        ([(2, 3), (2, 4), (2, 4)], {}, "features or lengths"),
        ([(2, 2, 3), (3, 2, 3), (3, 2, 3)], {}, "do not broadcast"),
        ([(4, 2, 3), (3, 2, 3), (3, 2, 3)], {"enable_gqa": True}, "whole groups"),
        ([(2, 3), (2, 3), (2, 3), (3, 2)], {}, "does not fit"),
    ],
)
def test_bad_shapes(shapes, options, message):
    with pytest.raises(ValueError, match=f"scaled_dot_product_attention: .*{message}"):
        attention(*map(pb.zeros, shapes), **options)

"""Zero times infinity in a derivative: zero if that was discarded, and never a wrong number."""

import numpy as np
import pytest
from scipy import special

import pullback as pb
from pullback import nn

MODES = {"reverse": pb.jacrev, "forward": pb.jacfwd}
SECOND = {f"{a} over {b}": (MODES[a], MODES[b]) for a in MODES for b in MODES}


def in_scan(f):
    return lambda x: pb.scan(lambda c, _: (f(c), None), x, length=1)[0]


def over_rows(f):
    return lambda x: pb.scan(lambda c, row: (c, f(row)), 0.0, x)[1]


def in_while(f):
    return lambda x: pb.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def in_cond(f):
    return lambda x: pb.cond(pb.sum(x) < 1e9, f, lambda x: x, x)


WRAPPERS = [lambda f: f, pb.jit, pb.vmap, pb.checkpoint, in_scan, over_rows, in_while, in_cond]
wrappers = pytest.mark.parametrize("through", WRAPPERS)
modes = pytest.mark.parametrize("jacobian", MODES.values(), ids=MODES)


def right_or_not_finite(got, want):
    got = np.asarray(got)
    np.testing.assert_allclose(np.where(np.isfinite(got), got, want), want, atol=1e-12)


COMPUTED = {  # an inner function, an outer one, a point, and the slope there
    "cos(sqrt)": (pb.sqrt, pb.cos, 0.0, -0.5),
    "exp(log)": (pb.log, pb.exp, 0.0, 1.0),
    "1/(1/x)": (pb.reciprocal, pb.reciprocal, 0.0, 1.0),
    "cube root of a cube": (lambda x: x**3, lambda x: x ** (1 / 3), 0.0, 1.0),
    "cube of a cube root": (lambda x: x ** (1 / 3), lambda x: x**3, 0.0, 1.0),
    "cos(acos)": (pb.acos, pb.cos, 1.0, 1.0),
    "cosh(acosh)": (pb.acosh, pb.cosh, 1.0, 1.0),
    "tanh(atanh)": (pb.atanh, pb.tanh, 1.0, 1.0),
    "prod": (pb.sqrt, lambda r: pb.prod(pb.stack([r, r]), axis=0), 0.0, 1.0),
    "norm": (pb.sqrt, lambda r: pb.linalg.vector_norm(pb.stack([r, r * 0 + 1]), axis=0), 0.0, 0.5),
}


@modes
@pytest.mark.parametrize("name", COMPUTED)
def test_a_computed_zero_hides_no_infinity(name, jacobian, tier):
    inner, outer, x, slope = COMPUTED[name]
    right_or_not_finite(jacobian(lambda x: outer(inner(x)))(np.array([x])), [[slope]])


@modes
@wrappers
def test_nor_does_one_from_the_far_side_of_a_loop_or_branch(through, jacobian):
    """Another element is discarded, so that both kinds of zero cross together."""
    x, keep = np.zeros(2), np.array([True, False])
    for f in (lambda x: pb.cos(through(pb.sqrt)(x)), lambda x: through(pb.cos)(pb.sqrt(x))):
        got = np.asarray(jacobian(lambda x, f=f: pb.sum(pb.where(keep, f(x), 0)))(x))
        right_or_not_finite(got[0], -0.5)
        assert got[1] == 0


DISCARDS = {
    "where": lambda y: pb.sum(pb.where(pb.asarray([False, True]), y, 0)),
    "index": lambda y: y[1],
    "gather": lambda y: y[pb.asarray([1, 1])].mean(),
    "mask": lambda y: pb.sum(y * pb.asarray([0.0, 1.0])),
    "max": pb.max,
    "write": lambda y: y.at[0].set(0).sum(),
}


@modes
@wrappers
@pytest.mark.parametrize("discard", DISCARDS)
def test_a_discarded_zero_stays_zero(discard, through, jacobian):
    f = lambda x: DISCARDS[discard](through(lambda x: pb.sin(pb.sqrt(x)))(x))  # noqa: E731
    np.testing.assert_allclose(jacobian(f)(np.array([0.0, 4.0])), [0, np.cos(2) / 4])


@modes
@wrappers
def test_a_jacobian_is_only_infinite_where_it_should_be(through, jacobian):
    got = jacobian(through(pb.sqrt))(np.array([0.0, 4.0]))
    assert got.tolist() == [[np.inf, 0], [0, 0.25]]


@pytest.mark.parametrize("order", SECOND)
@pytest.mark.parametrize("bad", [0.0, -1.0, np.nan])
def test_a_discarded_branch_stays_out_of_the_hessian(order, bad, tier):
    outer, inner = SECOND[order]
    f = lambda x: pb.sum(pb.where(x > 0, pb.exp(pb.sqrt(x)), 0) ** 2)  # noqa: E731
    want = np.diag([0, np.exp(4) * (1 / 4 - 1 / 16)])
    np.testing.assert_allclose(outer(inner(f))(np.array([bad, 4.0])), want)


def test_the_tape_tells_the_zeros_apart_too():
    x = pb.zeros(2).requires_grad_()
    pb.cos(pb.sqrt(x))[0].backward()
    assert not np.isfinite(x.grad[0].item()) and x.grad[1].item() == 0


norm = pb.linalg.vector_norm
SQUARES = {  # each is `sum(x * x)`
    "norm ** 2": lambda x: norm(x) ** 2,
    "norm * norm": lambda x: norm(x) * norm(x),
    "scaled": lambda x: 4 * (norm(x) / 2) ** 2,
    "half r r": lambda x: 2 * (0.5 * (r := norm(x)) * r),
    "jitted": lambda x: pb.square(pb.jit(norm)(x)),
    "matrix": lambda x: pb.linalg.matrix_norm(x[None]) ** 2,
    "abs": lambda x: pb.sum(abs(x) ** 2),
    "complex abs": lambda x: abs(x[0] + 1j * x[1]) ** 2,
    "hypot": lambda x: pb.hypot(x[0], x[1]) ** 2,
    "sqrt": lambda x: pb.sqrt(pb.sum(x * x)) ** 2,
    "power": lambda x: (pb.sum(x * x) ** 0.5) ** 2,
    "std": lambda x: 2 * pb.std(pb.concat([x, -x])) ** 2,
    "indexed": lambda x: pb.sum(abs(x)[::-1, None] ** 2),
}


@pytest.mark.parametrize("run", [lambda f: f, pb.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("name", SQUARES)
def test_a_squared_root_is_right_at_every_order(name, run):
    f, origin = SQUARES[name], np.zeros(2)
    for outer, inner in SECOND.values():
        np.testing.assert_allclose(run(outer(inner(f)))(origin), 2 * np.eye(2))
    fourth = lambda t: f(pb.stack([t, 2 * t])) ** 2  # noqa: E731
    for _ in range(4):
        fourth = pb.grad(fourth)
    assert run(fourth)(np.float64(0)[...]).item() == pytest.approx(24 * 25)


LENGTHS = {
    "norm": norm,
    "sum": lambda x: pb.sqrt(pb.sum(x * x)),
    "mean": lambda x: pb.sqrt(pb.mean(x**2)),
    "scaled": lambda x: pb.sqrt(0.5 * pb.sum((x + x) * (x + x))),
    "power": lambda x: (x[0] ** 2 + x[1] ** 2) ** 0.5,
    "long": lambda x: pb.sqrt(sum((x**2).sum() for _ in range(30))),
    "weighted": lambda x: pb.sqrt(pb.stack([x[0] ** 2, 2 * x[1] ** 2 - x[1] ** 2]).sum()),
    "variance": lambda x: pb.sqrt(pb.concat([x, -x]).var()),
    "dot": lambda x: pb.sqrt(x @ x),
    "einsum": lambda x: pb.sqrt(pb.einsum("i,i->", x, x)),
    "complex": lambda x: pb.sqrt(pb.sum(abs(x * 1j) ** 2)),
}


@pytest.mark.parametrize("run", [lambda f: f, pb.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_has_a_kink_at_the_origin_however_it_is_written(name, run):
    f, origin = LENGTHS[name], np.zeros(2)
    for jacobian in MODES.values():
        assert run(jacobian(f))(origin).tolist() == [0, 0]
    curvature = -(f(pb.asarray(np.array([1.0, 0]))).item() ** 2) * np.eye(2)
    for outer, inner in SECOND.values():
        right_or_not_finite(run(outer(inner(lambda x: pb.cos(f(x)))))(origin), curvature)


def test_three_zero_factors_at_one_place_give_no_wrong_third_derivative():
    def f(t):
        return pb.ones(1, dtype=t.dtype).at[[0, 0, 0]].multiply(t * np.ones(3))[0]

    assert pb.grad(pb.grad(f))(0.0).item() == 0
    right_or_not_finite(pb.grad(pb.grad(pb.grad(f)))(0.0), 6)


@modes
def test_a_constant_zero_in_a_numerator_is_a_mask(jacobian):
    t = np.arange(3.0)
    slope = jacobian(lambda a: pb.sum(pb.exp(-((t / a) ** 0.7))))(1.0)
    assert slope.item() == pytest.approx(np.sum(0.7 * t**0.7 * np.exp(-(t**0.7))))


def test_a_length_is_smooth_where_only_some_squares_vanish():
    hessian = pb.hessian(lambda x: pb.sqrt(x[0] ** 2 + x[1] ** 2))(np.array([0.0, 2]))
    np.testing.assert_allclose(hessian, [[0.5, 0], [0, 0]], atol=1e-15)
    assert pb.grad(lambda x: pb.sqrt(x**2 - 1))(1.0).item() == np.inf


def test_a_difference_of_squares_is_no_length():
    interval = pb.grad(lambda x: pb.sqrt(pb.sum(pb.asarray([1.0, -1.0]) * (x * x))))
    assert not np.isfinite(interval(np.ones(2))).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_slopes_keep_their_digits_in_the_tails(tier, dtype):
    x = np.array([-40, -17, -3, 0, 3, 17, 40], dtype)
    slope = special.expit(x.astype(float)) * special.expit(-x.astype(float))
    tolerance = {"rtol": 50 * np.finfo(dtype).eps}
    np.testing.assert_allclose(pb.vmap(pb.grad(nn.sigmoid))(x), slope, **tolerance)
    np.testing.assert_allclose(pb.vmap(pb.grad(pb.tanh))(x / 2), 4 * slope, **tolerance)
    second = pb.vmap(pb.grad(pb.grad(nn.sigmoid)))(x)
    np.testing.assert_allclose(second, -slope * np.tanh(x.astype(float) / 2), **tolerance)


def unrolled(w, count):
    return sum((w[0] * 1).astype(pb.float32) for _ in range(count))


def scanned(w, count):
    return pb.scan(lambda c, _: (c + w[0].astype(pb.float32), None), 0.0, length=count)[0]


def looped(w, count):
    step = lambda c: (c[0] + 1, c[1] + w[pb.asarray(0)].astype(pb.float32))  # noqa: E731
    return pb.while_loop(lambda c: c[0] < count, step, (0, pb.zeros(())))[1]


def nested(w, count):
    return pb.scan(lambda c, _: (c + scanned(w, 3), None), 0.0, length=count // 3)[0]


@pytest.mark.parametrize("loss", [unrolled, scanned, looped, nested])
def test_half_gradients_add_up_in_float32(loss):
    gradient = pb.grad(loss)(pb.ones(2, dtype=pb.bfloat16), 600)
    assert gradient.dtype == pb.bfloat16 and gradient.tolist() == [600, 0]


def test_the_tape_adds_half_gradients_up_in_float32():
    w = pb.ones(2, dtype=pb.bfloat16).requires_grad_()
    for _ in range(300):
        w.sum().backward()
    assert w.grad.tolist() == [300, 300]
    w.grad[...] = 1
    w.sum().backward()
    assert w.grad.tolist() == [2, 2]


def test_a_linear_rule_may_use_itself_and_keeps_its_other_derivatives():
    times = pb.custom_jvp(lambda a, x: a * x)
    times.defjvp(lambda p, t: (times(*p), times(t[0], p[1]) + times(p[0], t[1])))
    f = lambda v: times(v[0] ** 2, v[1])  # noqa: E731
    for outer, inner in SECOND.values():
        assert outer(inner(f))(np.array([3.0, 5.0])).tolist() == [[10, 6], [6, 0]]


@modes
@pytest.mark.parametrize("c", [np.int8(-20), np.int32(100_000), np.float16(1e-4), np.float16(300)])
def test_a_narrow_factor_of_a_squared_root_is_not_squared_in_its_own_type(c, jacobian):
    slope = jacobian(lambda x, c: (pb.abs(c) * x) ** 2)(np.float32(3), np.asarray(c))
    np.testing.assert_allclose(slope, 6 * float(c) ** 2, rtol=1e-6)


@modes
@pytest.mark.parametrize("root", [pb.abs, pb.linalg.vector_norm, lambda x: pb.hypot(x, 0 * x)])
def test_a_squared_root_in_half_precision_may_have_a_large_divisor(root, jacobian):
    slope = jacobian(lambda x: (root(x) / 300) ** 2)(np.asarray(300, np.float16))
    np.testing.assert_allclose(slope, 2 / 300, rtol=2e-3)


@modes
@pytest.mark.parametrize("c", [1e25, -1e25, 1e-25])
@pytest.mark.parametrize(
    "ratio",
    [
        lambda x, c: abs(x) / c,
        lambda x, c: x / abs(c),
        lambda x, c: (-abs(x)[None] / abs(c))[0],
        lambda x, c: abs(x) * (1 / c),
    ],
)
def test_a_squared_abs_may_have_a_factor_whose_square_is_out_of_range(ratio, c, jacobian):
    slope = jacobian(lambda x, c: ratio(x, c) ** 2)(np.float32(3 * c), np.float32(c))
    np.testing.assert_allclose(slope, 6 / c, rtol=1e-6)

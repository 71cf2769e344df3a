"""Custom rules and checkpoints. The rules are wrong on purpose, to show that they are used."""

import numpy as np
import pytest
from numerics import close, same

import pullback as pb
from pullback import nn

pytestmark = pytest.mark.usefixtures("tier")


def ruled(kind, f, derivative, calls_itself=True):
    """`f`, with the slope `derivative(x, y)`."""
    g = (pb.custom_jvp if kind == "jvp" else pb.custom_vjp)(f)
    primal = g if calls_itself else f
    if kind == "jvp":
        g.defjvp(lambda xs, ts: (y := primal(xs[0]), derivative(xs[0], y) * ts[0]))
    else:
        g.defvjp(lambda x: (y := primal(x), (x, y)), lambda kept, c: (derivative(*kept) * c,))
    return g


def forward(f):
    return lambda x: pb.jvp(f, (x,), (1.0,))[1]


AROUND = {
    "plain": lambda f: f,
    "jit": pb.jit,
    "checkpoint": pb.checkpoint,
    "scan": lambda f: lambda x: pb.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: pb.cond(x > 0, f, pb.cos, x),
    "vmap": lambda f: lambda x: pb.vmap(f)(pb.stack([x, 2 * x]))[0],
    "while": lambda f: lambda x: pb.while_loop(lambda c: c > 0.69, f, x),
}
kinds = pytest.mark.parametrize("kind", ["jvp", "vjp"])


@kinds
@pytest.mark.parametrize("around", AROUND)
def test_a_rule_holds_at_every_order(kind, around):
    f = AROUND[around](ruled(kind, lambda x: pb.sin(x + 0.0), lambda x, y: 3 * y))
    want = np.sin(0.7)
    for outer in (pb.grad, forward):
        close(outer(f)(0.7), 3 * want)
        for inner in (pb.grad, forward):
            close(outer(inner(f))(0.7), 9 * want)
    close(forward(forward(pb.grad(f)))(0.7), 27 * want)


@kinds
@pytest.mark.parametrize("around", ["plain", "scan", "vmap"])
def test_a_rule_that_computes_the_result_itself_still_holds_at_second_order(kind, around):
    f = AROUND[around](ruled(kind, pb.floor, lambda x, y: 1, calls_itself=False))
    for outer in (pb.grad, forward):
        for inner in (pb.grad, forward):
            close(outer(inner(lambda x: f(x) ** 3))(2.2), 12.0)


@kinds
def test_a_rule_holds_on_the_tape(kind):
    x = pb.asarray([0.5, 1.0]).requires_grad_()
    ruled(kind, pb.sin, lambda x, y: 3 * x)(x).sum().backward()
    assert x.grad.tolist() == [1.5, 3.0]


@kinds
def test_closures(kind):
    def f(x, a, b):
        return ruled(kind, lambda x: a * x, lambda x, y: b * y)(x)

    xs, a, b = np.array([1.0, 2.0]), np.array([3.0, 4.0]), np.array([5.0, 6.0])
    close(pb.vmap(pb.grad(f))(xs, a, b), a * b * xs)
    close(pb.grad(lambda x: pb.sum(pb.vmap(f)(x, a, b)))(xs), a * b * xs)
    close(pb.grad(lambda x: pb.sum(pb.jit(f)(x, a, b)))(xs), a * b * xs)
    close(pb.vmap(pb.grad(pb.grad(pb.jit(f))))(xs, a, b), a * b * b * xs)
    # One argument for the whole batch gets the sum.
    close(pb.grad(lambda x: pb.sum(pb.vmap(f, (None, 0, 0))(x, a, b)))(2.0), 2 * a @ b)
    close(pb.grad(f, 1)(5.0, 2.0, 3.0), 5.0)


@kinds
def test_a_closed_over_tensor_is_read_afresh(kind):
    gain = pb.asarray(np.float64(2))
    slope = pb.jit(pb.grad(ruled(kind, pb.sin, lambda x, y: gain)))
    assert slope(1.0).item() == 2
    gain[...] = 5
    assert slope(1.0).item() == 5


@kinds
def test_a_closure_that_a_loop_carries_but_does_not_differentiate(kind):
    def f(x):
        _, gain = pb.scan(lambda c, _: ((c[0] * 2, c[1] + 1), None), (x, 1.0), length=2)[0]
        return ruled(kind, pb.sin, lambda x, y: gain)(x)

    twice = lambda x: pb.scan(lambda c, _: (f(c), None), x, length=2)[0]  # noqa: E731
    close(pb.grad(twice)(1.0), 9.0)


@kinds
def test_state_is_written_once(kind):
    calls = pb.asarray(0)

    def counted(x):
        calls[...] += 1
        return x * x

    close(pb.grad(pb.grad(ruled(kind, counted, lambda x, y: y)))(3.0), 9.0)
    assert calls.item() == 1


def test_trees_and_arguments_that_are_not_differentiated():
    def apply(function, point, shift=1):
        return {"y": function(point["a"]) * point["b"] + shift, "n": pb.asarray(1)}

    f = pb.custom_vjp(apply, nondiff_argnums=(0,))
    f.defvjp(
        lambda function, point, shift: (f(function, point, shift), point["b"]),
        lambda function, b, c: ({"a": function(c["y"] * b), "b": None}, None),
    )
    gradient = pb.grad(lambda p: f(pb.square, point=p)["y"])({"a": 2.0, "b": 3.0})
    assert (gradient["a"].item(), gradient["b"].item()) == (9, 0)


def test_a_python_number_keeps_its_precision_and_has_a_zero_tangent():
    f = pb.custom_jvp(lambda x, a: a * x)
    f.defjvp(lambda xs, ts: (f(*xs), xs[1] * ts[0] + xs[0] * ts[1]))
    same(pb.value_and_grad(f)(1.0, 0.1), np.array([0.1, 0.1]))
    assert pb.jit(f)(pb.ones(2, dtype=pb.float16), 0.1).dtype == pb.float16


def test_a_rule_may_branch_on_values_and_loop_over_tangents():
    f = pb.custom_jvp(lambda x: x if x > 0 else 0 * x)

    @f.defjvp
    def _(xs, ts):
        doubled = pb.scan(lambda c, _: (2 * c, None), ts[0], length=3)[0]
        return f(xs[0]), doubled if xs[0] > 0 else -ts[0]

    assert [pb.grad(f)(x).item() for x in (1.0, -1.0, 2.0)] == [8, -1, 8]


@kinds
def test_the_function_may_use_numpy(kind):
    f = ruled(kind, lambda x: pb.asarray(np.exp(np.asarray(x))), lambda x, y: y)
    close([pb.grad(f)(x) for x in (0.0, 1.0)], [1, np.e])


def test_a_fixed_point_by_the_implicit_function_theorem():
    def iterate(step, start):
        changing = lambda c: abs(c[0] - c[1]) > 1e-14  # noqa: E731
        return pb.while_loop(changing, lambda c: (c[1], step(c[1])), (start, step(start)))[1]

    root = pb.custom_vjp(lambda a: iterate(lambda x: (x + a / x) / 2, a))

    def backward(kept, c):
        pullback = pb.vjp(lambda a, x: (x + a / x) / 2, *kept)[1]
        return pullback(iterate(lambda u: c + pullback(u)[1], c))[:1]

    root.defvjp(lambda a: (x := root(a), (a, x)), backward)
    close(pb.grad(root)(2.0), 0.5 * 2**-0.5)
    close(pb.grad(pb.grad(root))(2.0), -0.25 * 2**-1.5)


def test_a_complex_vjp_rule_is_the_adjoint():
    z, t = np.array(1 + 2j), np.array(0.5 - 1j)
    f = pb.custom_vjp(lambda z: z * z)
    f.defvjp(lambda z: (f(z), z), lambda z, c: (pb.conj(2 * z) * c,))
    close(pb.jvp(f, (z,), (t,))[1], 2 * z * t)
    close(pb.grad(lambda z: abs(f(z)) ** 2)(z), 4 * abs(z) ** 2 * z)


def test_bad_rules():
    x = pb.ones(2)
    with pytest.raises(TypeError, match="custom_jvp: sin has not been given its rule"):
        pb.vjp(pb.custom_jvp(pb.sin), x)
    with pytest.raises(ValueError, match=r"float32\[3, 2\] where float32\[2\] is needed"):
        pb.vjp(ruled("vjp", pb.sin, lambda x, y: pb.ones((3, 1))), x)
    f = pb.custom_jvp(pb.sin)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * ts[0]))
    with pytest.raises(TypeError, match="needs tangents to be used linearly"):
        pb.vjp(f, x)
    g = pb.custom_vjp(pb.sin)
    g.defvjp(lambda x: (x, None), lambda _, c: c)
    with pytest.raises(TypeError, match="a tuple of 1 cotangents"):
        pb.vjp(g, x)
    with pytest.raises(TypeError, match=r"nondiff_argnums=\(1,\), but 1 arguments"):
        wrong = pb.custom_jvp(pb.sin, nondiff_argnums=(1,))
        wrong.defjvp(None)
        pb.vjp(wrong, x)


def test_checkpoint_keeps_only_its_inputs():
    from pullback._tracing.autodiff import Differentiated
    from pullback._transforms.autodiff import split, vjp_program

    def residuals(f):
        program = Differentiated("vjp", f, [pb.ones(5)]).program
        return len(split(vjp_program(program, (True,), (True,)), 1, 1)[0].outputs) - 1

    deep = lambda x: pb.sin(pb.sin(pb.sin(x)))  # noqa: E731
    assert (residuals(deep), residuals(pb.checkpoint(deep))) == (3, 1)


def test_checkpoint_covers_closed_over_parameters():
    layer, x = nn.Linear(2, 2), pb.ones((3, 2))
    gradient = pb.grad(lambda m: pb.sum(pb.checkpoint(m)(x)))(layer)
    same(gradient.weight, np.full((2, 2), 3, "float32"))

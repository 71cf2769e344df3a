"""The derivative transformations' own conventions, and modules as their arguments."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from numerics import close, line_of, normal, same

import pullback as pb
from pullback import nn

pytestmark = pytest.mark.usefixtures("tier")

DERIVATIVES = {
    "grad": lambda f, x: pb.grad(f)(x),
    "jvp": lambda f, x: pb.jvp(f, (x,), (1.0,))[1],
    "vjp": lambda f, x: pb.vjp(f, x)[1](1.0)[0],
    "linearize": lambda f, x: pb.linearize(f, x)[1](1.0),
    "jacfwd": lambda f, x: pb.jacfwd(f)(x),
    "jacrev": lambda f, x: pb.jacrev(f)(x),
}
each_derivative = pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)


@each_derivative
def test_python_may_look_at_values(derivative):
    seen = []

    def f(x):
        while x < 10:
            x = x * x
        seen.append((x.item(), str(x), float(x.detach()), np.asarray(x > 0).item()))
        return x

    assert [derivative(f, x).item() for x in (2.0, 4.0)] == [32, 8]
    assert seen == [(16, "16.0", 16, True)] * 2


@each_derivative
@pytest.mark.parametrize("drop", [float, complex, np.asarray, np.from_dlpack, np.array])
def test_dropping_a_derivative_raises(derivative, drop):
    def f(x):
        return x * drop(x * 2)  # dropped

    with pytest.raises(TypeError, match=rf"(?s){line_of('dropped')}.*Keep it a tensor"):
        derivative(f, 1.0)


@each_derivative
def test_a_closed_over_tensor_is_a_constant_even_when_passed(derivative):
    x = pb.asarray(3.0)
    assert derivative(lambda y: x * y, x).item() == 3


@pytest.mark.parametrize("x", [pb.asarray(3.0), nn.Parameter(pb.asarray(3.0))])
def test_arguments_are_differentiated_by_position(x):
    assert [g.item() for g in pb.grad(lambda a, b: a * b * b, (0, -1))(x, x)] == [9, 18]


@each_derivative
def test_state_is_written_once_and_assignment_is_differentiable(derivative):
    buffer = pb.zeros(2, dtype=pb.float64)

    def f(x):
        buffer[0] += x * x
        buffer[1] = buffer[0] * x
        return pb.sum(buffer)

    assert (derivative(f, 2.0).item(), buffer.tolist()) == (16, [4, 8])
    assert (derivative(f, 2.0).item(), buffer.tolist()) == (20, [8, 16])


def test_a_tensor_that_outlives_grad_keeps_its_value_and_outer_derivative():
    kept = []

    def outer(x):
        pb.grad(lambda y: kept.append(y**3) or y)(x)
        return kept[-1]

    assert pb.grad(outer)(2.0).item() == pb.jit(pb.grad(outer))(2.0).item() == 12
    assert float(kept[0]) == 8


def test_gradients_have_the_type_shape_and_structure_of_their_primals():
    Pair = collections.namedtuple("Pair", "a b")
    record = dataclasses.make_dataclass("Record", ["x", "name"], frozen=True)
    half, z = pb.ones(2, dtype=pb.bfloat16), pb.asarray([1j])
    tree = {"z": Pair(half, [z, None]), "r": record(np.ones((2, 0)), "unused")}
    got = pb.grad(lambda t: pb.sum(t["z"].a * np.float64(3)) + pb.sum(abs(t["z"].b[0]) ** 2))(tree)
    assert list(got) == ["z", "r"] and got["z"].b[1] is None and got["r"].name == "unused"
    same(got["z"].a, np.full(2, 3, pb.bfloat16))
    same(got["z"].b[0], np.array([2j], "complex64"))
    same(got["r"].x, np.ones((2, 0)))


def test_auxiliary_data():
    def f(x):
        return x * x, {"twice": 2 * x, "note": "kept"}

    auxes = [
        pb.grad(f, has_aux=True)(3.0)[1],
        pb.value_and_grad(f, has_aux=True)(3.0)[0][1],
        pb.jvp(f, (3.0,), (1.0,), has_aux=True)[2],
        pb.vjp(f, 3.0, has_aux=True)[2],
        pb.linearize(f, 3.0, has_aux=True)[2],
        pb.hessian(f, has_aux=True)(3.0)[1],
    ]
    assert [(aux["twice"].item(), aux["note"]) for aux in auxes] == [(6, "kept")] * 6


def test_a_pullback_uses_the_values_of_its_forward_pass_and_does_not_run_python():
    x, w, calls = pb.realize(pb.full(2000, 2.0)), pb.realize(pb.full(2000, 3.0)), []
    f = lambda x: calls.append(1) or x * x * w  # noqa: E731
    pullback, pushforward = pb.vjp(f, x)[1], pb.linearize(f, x)[1]
    x[0] = w[0] = 0
    pb.realize((x, w))
    for linear in (lambda c: pullback(c)[0], pushforward):
        for g in (linear, pb.jit(linear), pb.grad(lambda c, linear=linear: pb.sum(linear(c)))):
            assert g(pb.ones(2000))[0].item() == 12
    assert len(calls) == 2


def test_integer_outputs_and_missing_cotangents():
    (_, index), pullback = pb.vjp(lambda x: (x * 2, pb.argmax(x)), pb.asarray([1.0, 3.0]))
    assert index.item() == 1 and pullback((pb.ones(2), None))[0].tolist() == [2, 2]
    assert pullback((None, 0))[0].tolist() == [0, 0]


@pytest.mark.parametrize("jacobian", [pb.jacfwd, pb.jacrev])
def test_jacobians_of_trees(jacobian):
    a, x = normal(0, 2, 3), normal(1, 3)
    got = jacobian(lambda a, x: {"y": a @ x, "t": a.T, "none": x[:0]}, (0, 1))(a, x)
    close(got["y"][0], np.einsum("ij,k->ijk", np.eye(2), x))
    close(got["y"][1], a)
    close(got["t"][0], np.einsum("il,jk->ijkl", np.eye(3), np.eye(2)))
    close(got["t"][1], np.zeros((3, 2, 3)))
    assert got["none"][0].shape == (0, 2, 3)


def test_hessian_blocks():
    a, x = normal(2, 3, 3), normal(3, 3)
    (xx, xs), (sx, ss) = pb.hessian(lambda x, s: s**2 * (x @ a @ x), (0, 1))(x, 2.0)
    close(xx, 4 * (a + a.T))
    close(pb.stack([xs, sx]), [4 * (a + a.T) @ x] * 2)
    close(ss, 2 * x @ a @ x)


def test_complex_conventions():
    z, a = normal(4, 2) + 1j * normal(5, 2), normal(6, 2, 2) + 1j * normal(7, 2, 2)
    f, matrix = lambda z: a @ (z * z), a * 2 * z
    close(pb.grad(lambda z: pb.sum(abs(z) ** 2))(z), 2 * z)
    close(pb.vjp(f, z)[1](a[0])[0], matrix.conj().T @ a[0])
    for jacobian in (pb.jacfwd, pb.jacrev):
        close(jacobian(f, holomorphic=True)(z), matrix)
        with pytest.raises(TypeError, match="holomorphic=True"):
            jacobian(f)(z)
    close(pb.hessian(lambda z: z**3, holomorphic=True)(1 + 2j), 6 + 12j)
    with pytest.raises(TypeError, match=r"grad: .* real .* not complex128"):
        pb.grad(lambda z: z * z)(1j)


def test_bad_arguments():
    x = pb.ones(2)
    for call, error, message in [
        (lambda: pb.grad(pb.sin)(x), TypeError, r"grad: .* not float32\[2\]"),
        (lambda: pb.grad(pb.sum)(pb.arange(2)), TypeError, r"grad: .* int64\[2\]"),
        (lambda: pb.grad(pb.sum, 1)(x), TypeError, "argnums=1, but 1 positional"),
        (lambda: pb.grad(pb.sum, (0, -1))(x), ValueError, "twice"),
        (lambda: pb.grad(pb.sum, has_aux=True)(x), TypeError, "must return a pair"),
        (lambda: pb.jvp(pb.sin, x, x), TypeError, "must be tuples"),
        (lambda: pb.jvp(pb.sin, (x,), (x[:1],)), ValueError, r"float32\[1\].*float32\[2\]"),
        (lambda: pb.jvp(pb.sin, (1.0,), (1j,)), TypeError, "tangent is complex"),
        (lambda: pb.vjp(lambda x: [x], x)[1]({"a": x}), ValueError, "vjp: the trees differ"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_an_object_that_is_no_tree_is_not_mistaken_for_its_gradient():
    x = pb.ones(())
    for opaque in (types.SimpleNamespace(w=x), collections.UserDict(w=x)):
        for argument in (opaque, [x, opaque]):
            with pytest.raises(TypeError, match=f"respect to a {type(opaque).__name__}"):
                pb.grad(lambda _: x)(argument)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Parameter(pb.asarray(3.0))
        self.frozen = nn.Parameter(pb.asarray(2.0)).requires_grad_(False)
        self.buffer, self.count, self.power = pb.asarray(5.0), pb.asarray(0), 2

    def forward(self):
        self.count += 1
        return self.first * self.second**self.power * self.frozen * self.buffer


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["plain", "jit"])
def test_the_gradient_of_a_module(wrap):
    model, gradient = Tied(), wrap(pb.grad(lambda m: m()))
    got = gradient(model)
    assert type(got) is Tied and got.first is got.second and got.first.item() == 270
    assert (got.frozen, got.buffer, got.count, model.count.item()) == (None, None, None, 1)
    model.frozen.requires_grad_()
    assert gradient(model).frozen.item() == 135
    assert pb.jvp(lambda m: m(), (model,), (gradient(model),))[1].item() == 270**2 + 135**2


def test_freezing_is_seen_by_a_jitted_function_that_closes_over_the_module():
    model = Tied()
    gradient = pb.jit(lambda: pb.grad(lambda m: m())(model))
    assert gradient().first.item() == 270
    model.first.requires_grad_(False)
    assert gradient().first is None


@pytest.mark.parametrize(
    "hide",
    [
        lambda m: m.forward,
        lambda m: pb.checkpoint(m.layer),
        lambda m: pb.jit(m.forward),
        lambda m: lambda x: m.layer(x),
    ],
)
def test_parameters_behind_a_stored_function_are_not_silently_constant(hide):
    class Model(nn.Module):
        def forward(self, x):
            return self.layer(x)

    model, x = Model(), pb.ones((1, 2))
    model.layer = nn.Linear(2, 1)
    model.shortcut = hide(model)
    for wrap in (lambda f: f, pb.jit):
        with pytest.raises(TypeError, match="grad: the function `shortcut` hides a module"):
            wrap(pb.grad(lambda m: pb.sum(m.shortcut(x))))(model)
    assert pb.grad(lambda m: pb.sum(m(x)))(model).layer.weight.tolist() == [[1, 1]]

"""Krylov methods against NumPy's dense solutions, and the derivatives of those."""

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close, check_grads

rng = np.random.default_rng(0)
methods = pytest.mark.parametrize("name", ["cg", "gmres", "bicgstab"])


def normal(*shape, kind=float):
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind is complex else 0)


def system(name, n, kind=float):
    a = normal(n, n, kind=kind) / n**0.5
    return a @ a.conj().T + np.eye(n) if name == "cg" else a + 3 * np.eye(n), normal(n, kind=kind)


@methods
@pytest.mark.parametrize("kind", [float, complex])
def test_values_and_derivatives_are_those_of_solve(name, kind, on_numpy):
    (a, b), weights, way = system(name, 7, kind), normal(7), normal(7, 7, kind=kind)
    jacobi = np.diag(1 / np.diag(a))

    def derivatives(solve):
        slopes = pb.grad(lambda a, b: pb.sum(abs(solve(a, b) + weights) ** 2), (0, 1))
        return solve(a, b), pb.jvp(solve, (a, b), (way, b)), pb.jvp(slopes, (a, b), (way, b))

    wanted, solver = derivatives(pb.linalg.solve), getattr(pb.linalg, name)
    exact = np.linalg.solve(a, b)  # a start that takes no step has the same derivatives
    assert_close(derivatives(lambda a, b: solver(a, b, exact, rtol=1e-12)), wanted)
    assert_close(derivatives(lambda a, b: solver(lambda v: a @ v, b, rtol=1e-12, M=jacobi)), wanted)


@methods
def test_compiled_for_a_grid_of_any_size_and_scale(name):
    @pb.jit
    def solve(shift, b):
        def apply(u):
            return (4 + shift) * u - sum(pb.roll(u, s, axis) for s in (1, -1) for axis in (0, 1))

        x, back = pb.vjp(lambda b: getattr(pb.linalg, name)(apply, b), b)
        return x, back(b)[0]

    for side, scale in [(8, 1.0), (21, 1e-30), (30, 1e25), (9, 0.0)]:
        b, waves = normal(side, side), 2 - 2 * np.cos(2 * np.pi * np.fft.fftfreq(side))
        wanted = np.fft.ifft2(np.fft.fft2(b) / (0.5 + waves + waves[:, None])).real * scale
        for x in solve(pb.asarray(0.5, pb.float32), pb.asarray(b * scale, pb.float32)):
            np.testing.assert_allclose(x, wanted, atol=1e-3 * scale)


@methods
def test_no_convergence_raises_or_gives_nan_in_its_lane(name, on_numpy):
    solver, (a, b) = getattr(pb.linalg, name), system(name, 5)
    stack = np.stack([a, np.diag([1.0, 1, 1, 1, 0])])
    with pytest.raises(np.linalg.LinAlgError, match=f"{name}: did not converge"):
        pb.realize(solver(stack[1], b))
    found = pb.vmap(lambda a: solver(a, b, rtol=1e-10, check=False))(stack)
    np.testing.assert_allclose(found, [np.linalg.solve(a, b), np.full(5, np.nan)], 1e-7)
    assert np.isnan(solver(a, b * np.inf)).all()


def test_the_tape_reaches_a_closure():
    scale = pb.asarray(2.0).requires_grad_()
    pb.sum(pb.linalg.cg(lambda v: scale * v, pb.ones(3))).backward()
    assert_close(scale.grad, -0.75)


def test_cg_refuses_the_derivative_of_a_matrix_that_is_not_hermitian(on_numpy):
    a, b = np.array([[1.0, 0], [-1, 2]]), np.array([0.0, 1])
    assert_close(pb.linalg.cg(a, b), [0.0, 0.5])
    with pytest.raises(np.linalg.LinAlgError, match="Hermitian"):
        pb.realize(pb.grad(lambda b: pb.sum(pb.linalg.cg(a, b) * np.array([1, 3])))(b))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pb.linalg.cg(np.eye(2), np.ones(3)), ValueError, "sizes differ"),
        (lambda: pb.linalg.cg(np.ones((2, 3)), np.ones(3)), ValueError, "square"),
        (lambda: pb.linalg.gmres(pb.sum, np.ones(3)), ValueError, r"maps the shape \(3,\)"),
        (lambda: pb.linalg.cg(np.eye(2), np.ones(2), rtol=-1), ValueError, "rtol"),
        (lambda: pb.linalg.cg(lambda v: pb.random.normal(2), np.ones(2)), TypeError, "random"),
        (lambda: pb.linalg.eigsh(np.eye(3), 3), ValueError, "k=3"),
        (lambda: pb.linalg.eigsh(pb.negative, 1), TypeError, "needs v0"),
        (lambda: pb.linalg.eigsh(np.eye(3), 1, which="SM"), ValueError, "which"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def with_spectrum(values, kind=float):
    q = np.linalg.qr(normal(len(values), len(values), kind=kind))[0]
    return q * values @ q.conj().T


@pytest.mark.parametrize("which", ["LM", "LA", "SA"])
@pytest.mark.parametrize(
    "values",
    [np.linspace(-3, 2.5, 60), [-5, -5, -5, *np.linspace(-4, 4, 50), 6, 6], [1, 2, 3, 4], [0] * 30],
    ids=["spread", "repeated", "tiny", "zero"],
)
def test_eigsh_finds_every_copy_of_a_value(which, values, on_numpy):
    values = np.array(values, float)
    wanted = values[np.argsort({"LM": -abs(values), "LA": -values, "SA": values}[which])[:3]]
    for a in (with_spectrum(values, complex), np.diag(values)):
        found, vectors = map(np.asarray, pb.linalg.eigsh(a, 3, which=which))
        assert_close((found, a @ vectors), (np.sort(wanted), vectors * found))
        assert_close(vectors.conj().T @ vectors, np.eye(3, dtype=a.dtype))


@pytest.mark.parametrize(("kind", "which"), [(float, "LM"), (complex, "SA")])
@pytest.mark.slow
def test_eigsh_has_two_derivatives(kind, which, on_numpy):
    a, weights = with_spectrum([-9, -5, -1, 0, 1, 2, 7.0], kind), normal(7, 2)
    way = with_spectrum(normal(7), kind)

    def loss(t):
        values, vectors = pb.linalg.eigsh(a + t * way, 2, which=which)
        return pb.sum(abs(vectors) ** 2 * weights * values)

    check_grads(loss, (0.1,), order=2)


def test_the_ground_state_of_a_chain_compiled():
    def energy(hopping):
        def apply(v):
            return hopping * (pb.pad(v[1:], (0, 1)) + pb.pad(v[:-1], (1, 0)))

        return pb.linalg.eigsh(apply, 1, which="SA", v0=pb.ones(100))[0][0]

    wanted = -2 * np.cos(np.pi / 101)
    assert_close(pb.jit(pb.value_and_grad(energy))(pb.asarray(1.5)), (1.5 * wanted, wanted))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_that_leave_the_range_of_floats_do_no_harm(scale, on_numpy):
    values = np.arange(1, 51, dtype=np.float32)
    a = np.diag(values * np.float32(scale))
    found = pb.linalg.eigsh(a, 2, return_eigenvectors=False)
    np.testing.assert_allclose(np.asarray(found) / scale, [49, 50], rtol=1e-5)
    np.testing.assert_allclose(np.asarray(pb.linalg.gmres(a, values)) * scale, 1, rtol=1e-2)

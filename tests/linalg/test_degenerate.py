"""Derivatives where singular values or eigenvalues repeat or vanish, against finite differences."""

import numpy as np
import pytest
from numerics import close, numeric_grad
from scipy.linalg import expm
from spectra import adjoint, draw, with_eigenvalues, with_values

import pullback as pb
from pullback import linalg

pytestmark = pytest.mark.filterwarnings("error")


def of_hermitian(f):
    def function(xp, a):
        w, v = xp.linalg.eigh((a + adjoint(a)) / 2)
        return (v * f(xp, w)) @ adjoint(v)

    return function


def leading(rank, power=1):
    def function(xp, a):
        if xp is pb and power == 1:
            u, s, vh = linalg.truncated_svd(a, max_rank=rank)
        else:
            u, s, vh = xp.linalg.svd(a, full_matrices=False)
        return (u[:, :rank] * s[:rank] ** power) @ vh[:rank]

    return function


def low_rank(rank):
    def function(xp, a):
        return pb.matmul(*linalg.low_rank(a, max_rank=rank)) if xp is pb else leading(rank)(np, a)

    return function


def exp_by_eig(xp, a):
    if xp is np:
        return expm(a)
    w, v = linalg.eig(a)
    return (v * pb.exp(w)) @ linalg.inv(v)


def exp_of_gram(xp, a):
    u, s, _ = xp.linalg.svd(a)
    return (u * xp.exp(s * s)) @ adjoint(u)


def eigenvalues(*values):
    return lambda dtype: with_eigenvalues(values, dtype)


def singular(values, shape):
    return lambda dtype: with_values(values, shape, dtype)


def diagonal(*values):
    return lambda dtype: np.diag(values).astype(dtype)


def jordan(dtype):
    return np.array([[1, 1], [0, 1]], dtype)


log, exp = of_hermitian(lambda xp, w: xp.log(w)), of_hermitian(lambda xp, w: xp.exp(w))
SMOOTH = {
    "log at the identity": (log, diagonal(1, 1, 1)),
    "log": (log, eigenvalues(1, 1, 2, 2, 2)),
    "exp at zero": (exp, diagonal(0, 0, 0)),
    "a gap of 1e-9": (exp, eigenvalues(1, 1 + 1e-9, 2)),
    "a gap of 1e-13": (exp, eigenvalues(1, 1 + 1e-13, 2)),
    "a tiny matrix": (exp, eigenvalues(-1e-12, 1e-12, 2e-12)),
    "positive part": (of_hermitian(lambda xp, w: xp.maximum(w, 0)), eigenvalues(-1, -1, 2, 2)),
    "a split that rounds away": (of_hermitian(lambda xp, w: xp.log(1 + w)), diagonal(0, 0, 1e-7)),
    "power of a truncation": (leading(3, 1.5), singular([2, 2, 1, 0.3, 0.3], (5, 5))),
    "repeated tail": (leading(1), singular([2, 1, 1, 0, 0], (6, 5))),
    "vanishing values": (leading(4), singular([2, 2, 0, 0], (4, 5))),
    "one vanishing value": (exp_of_gram, singular([1.5, 0], (2, 2))),
    "polar factor": (leading(3, 0), singular([1, 1, 1], (5, 3))),
    "opposite values": (lambda xp, a: leading(3, 0)(xp, a + adjoint(a)), diagonal(1, -1, 2)),
    "rising rank": (low_rank(4), singular([2, 1, 0, 0], (5, 4))),
    "rank rising from zero": (low_rank(2), diagonal(0, 0)),
    "eig": (exp_by_eig, eigenvalues(1, 1, 0.2)),
    "defective": (lambda xp, a: xp.sum(xp.linalg.eigvals(a) ** 2), jordan),
    "eigvalsh": (lambda xp, a: xp.sum(xp.exp(xp.linalg.eigvalsh(a))), eigenvalues(1, 1, 0, 0)),
    "svdvals": (lambda xp, a: xp.sum(xp.linalg.svdvals(a) ** 2), singular([1, 1, 0], (4, 3))),
    "nuclear norm": (lambda xp, a: xp.linalg.norm(a, "nuc"), diagonal(1, 1, 1)),
    "spectral norm": (lambda xp, a: xp.linalg.norm(a, 2), singular([2, 1, 1, 0], (5, 4))),
    "product of qr": (lambda xp, a: xp.matmul(*xp.linalg.qr(a)), singular([1, 0, 0], (3, 3))),
}


def loss_of(f, xp):
    def loss(a):
        y = f(xp, a)
        y = xp.real(y * draw(y.shape, np.dtype(a.dtype), 4))
        return xp.sum(y + xp.sin(0.3 * y))

    return loss


def differences(f, a, t, h=4e-3):
    """The first two derivatives along `t`, with errors of order h**6."""
    y = [f(a.astype(np.result_type(a, float)) + np.float64(i * h) * t) for i in range(-3, 4)]
    first, second = [-1, 9, -45, 0, 45, -9, 1], [2, -27, 270, -490, 270, -27, 2]
    return np.dot(first, y) / (60 * h), np.dot(second, y) / (180 * h * h)


def direction(a):
    t = draw(a.shape, a.dtype, 3)
    return t / np.linalg.norm(t)


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32"])
@pytest.mark.parametrize("name", SMOOTH)
def test_a_loss_that_ignores_the_gauge(name, dtype):
    f, a = SMOOTH[name][0], SMOOTH[name][1](dtype)
    loss, t, tolerance = loss_of(f, pb), direction(a), 1e-4 if dtype == "float32" else 1e-7
    first, second = differences(loss_of(f, np), a, t)
    gradient, curvature = pb.jvp(pb.grad(loss), (a,), (t,))
    close(pb.jvp(loss, (a,), (t,))[1], first, tolerance, tolerance)
    close(np.vdot(gradient, t).real, first, tolerance, tolerance)
    close(np.vdot(curvature, t).real, second, 10 * tolerance, 10 * tolerance)


LOSS, STACK = loss_of(log, pb), np.stack([with_eigenvalues(w) for w in ([1, 1, 2], [1, 2, 3])])


def scanned(stack):
    return pb.scan(lambda total, a: (total + LOSS(a), None), np.float64(0), stack)[0]


def taped(stack):
    x = pb.asarray(stack).requires_grad_()
    (LOSS(x[0]) + LOSS(x[1])).backward()
    return x.grad


GRADIENTS = {
    "jit": pb.jit(pb.grad(scanned)),
    "vmap": pb.vmap(pb.grad(LOSS)),
    "of vmap": pb.grad(lambda stack: pb.sum(pb.vmap(pb.checkpoint(LOSS))(stack))),
    "in scan": lambda stack: pb.scan(lambda _, a: (0, pb.grad(LOSS)(a)), 0, stack)[1],
    "jacfwd": pb.jacfwd(scanned),
    "vjp": lambda stack: pb.vjp(scanned, stack)[1](1.0)[0],
    "transposed": lambda stack: pb.grad(pb.linearize(scanned, stack)[1])(stack),
    "cond": pb.vmap(pb.grad(lambda a: pb.cond(a[0, 0] > 0, LOSS, pb.sum, a))),
    "tape": taped,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_transformations(name):
    want = [numeric_grad(loss_of(log, np), a, 1e-5) for a in STACK]
    close(GRADIENTS[name](STACK), np.stack(want), 0, 1e-7)


@pytest.mark.parametrize("outer", [pb.jacfwd, pb.jacrev])
@pytest.mark.parametrize("inner", [pb.jacfwd, pb.jacrev])
def test_hessians(outer, inner):
    t = direction(STACK[0])
    got = np.einsum("ijkl,ij,kl", outer(inner(lambda a: scanned(a[None])))(STACK[0]), t, t)
    close(got, differences(loss_of(log, np), STACK[0], t)[1], 1e-6)


def test_symbolic_sizes():
    gradient = pb.compile(pb.grad(lambda a: log(pb, a)[0, 1]), pb.Spec(("n", "n"), pb.float64))
    for n in 2, 5:
        close(gradient(n * np.eye(n))[1, 0], 0.5 / n, 1e-7)


def test_a_rank_that_depends_on_data():
    def product(_, a):
        u, s, vh = linalg.truncated_svd(a, rtol=0.2)
        return (u * s) @ vh

    a = with_values([2, 2, 0.1], (3, 3))
    want = numeric_grad(loss_of(leading(2), np), a, 1e-5)
    close(pb.grad(loss_of(product, pb))(a), want, 0, 1e-7)


@pytest.mark.parametrize(
    ("large", "dtype"), [(2e5, "float32"), (1e8, "float32"), (1e17, "float64")]
)
def test_small_values_beside_a_large_one(large, dtype):
    for f, small, want in (log, 1, np.log(2) / 2), (log, 2, 0.25), (leading(3, 0), 1, 1 / 3):
        a = np.diag([small, 2, large]).astype(dtype)
        close(pb.grad(lambda a, f=f: f(pb, a)[0, 1])(a)[0, 1], want, 1e-6)


def test_a_function_that_varies_on_a_fine_scale():
    ridged = of_hermitian(lambda xp, w: xp.log(w + 1e-7))
    close(pb.grad(lambda a: ridged(pb, a)[0, 1])(np.diag([0.0, 0, 1]))[0, 1], 0.5e7, 1e-6)


def test_a_rank_that_rises_at_second_order():
    def product(x):
        return low_rank(2)(pb, np.diag([1.0, 0]) + x * np.array([[0.0, 1], [1, 0]])) ** 2

    close(pb.jacfwd(pb.jacfwd(product))(np.float64(0)), np.array([[0.0, 2], [2, 0]]), 0, 1e-6)


@pytest.mark.parametrize("weight", [1, 1e-2, 1e-4])
def test_values_that_only_split_at_second_order(weight):
    def corner(x):
        return log(pb, np.eye(2) + weight * x * x * np.ones((2, 2)))[0, 1]

    close(pb.grad(pb.grad(corner))(np.float64(0)), 2 * weight, 1e-6)


def test_a_gradient_of_zero():
    close(pb.grad(lambda a: pb.sum(log(pb, a) ** 2))(np.eye(3)), np.zeros((3, 3)), 0, 1e-9)
    gradient = pb.grad(lambda a: pb.sum(linalg.eigh(a).eigenvectors ** 2))
    close(gradient(STACK[0]), np.zeros((3, 3)), 0, 1e-9)


ROUGH = {
    "a cut through a multiplet": (leading(1), singular([1, 1, 0.3], (3, 3))),
    "the same in low_rank": (low_rank(2), singular([2, 1, 1], (4, 3))),
    "one vector of a multiplet": (lambda _, a: linalg.eigh(a)[1] ** 4, eigenvalues(1, 1, 2)),
    "polar factor at a low rank": (leading(3, 0), singular([1, 0, 0], (3, 3))),
    "a root of zero": (of_hermitian(lambda xp, w: xp.sqrt(abs(w))), diagonal(0, 0, 1)),
    "a defective eigenvalue": (lambda _, a: pb.max(pb.real(linalg.eigvals(a))), jordan),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ROUGH)
def test_no_derivative_is_nan(name, dtype):
    loss, a = loss_of(ROUGH[name][0], pb), ROUGH[name][1](dtype)
    assert np.isnan(pb.grad(loss)(a)).any()
    assert np.isnan(pb.jvp(loss, (a,), (direction(a),))[1].item())


@pytest.mark.parametrize("a", [draw((3, 3), "complex128"), draw((5, 2))], ids=["phase", "basis"])
def test_a_loss_that_depends_on_the_gauge_has_a_nan_gradient(a):
    assert np.isnan(pb.grad(loss_of(lambda _, a: linalg.svd(a).U, pb))(a)).any()


def test_a_nan_stays_in_its_element_of_a_batch():
    stack = np.stack([with_values(s, (3, 3)) for s in ([1, 1, 0.3], [2, 1, 1])])
    rough, smooth = np.asarray(pb.vmap(pb.grad(loss_of(leading(1), pb)))(stack))
    assert np.isnan(rough).any()
    close(smooth, numeric_grad(loss_of(leading(1), np), stack[1], 1e-5), 0, 1e-7)


def test_a_tolerance_on_a_repeated_value_raises():
    a = np.diag([2.0, 1 + 2**-52, 1])
    with pytest.raises(np.linalg.LinAlgError, match="pinv: there is no derivative"):
        pb.realize(pb.grad(lambda a: pb.sum(linalg.pinv(a, rtol=0.5)))(a))


def test_the_basis_of_a_constant_matrix_is_the_one_that_the_value_used():
    constant, a = with_eigenvalues([1, 1, 1, 2], "float32"), np.eye(4, dtype="float32")

    def corner(a, basis):
        return log(pb, basis.mT @ a @ basis)[0, 1]

    got = pb.grad(lambda a: corner(a, linalg.eigh(constant).eigenvectors))(a)
    v = np.asarray(linalg.eigh(constant).eigenvectors)
    close(got, (np.outer(v[:, 0], v[:, 1]) + np.outer(v[:, 1], v[:, 0])) / 2, 0, 1e-5)

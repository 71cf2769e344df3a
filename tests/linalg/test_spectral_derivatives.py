"""Derivatives of the spectral decompositions. See also test_degenerate.py."""

import numpy as np
import pytest
from numerics import close, normal, numeric_grad, slope
from spectra import TYPES, adjoint, draw, with_eigenvalues, with_values

import pullback as pb
from pullback import linalg
from pullback.testing import check_grads

pytestmark = pytest.mark.filterwarnings("error")
doubles = pytest.mark.parametrize("dtype", ["float64", "complex128"])
shapes = pytest.mark.parametrize("shape", [(4, 4), (2, 6, 4), (4, 5)], ids=str)


def joined(u, s, vh):
    return (u * s[..., None, :]) @ vh


def polar(a):
    u, _, vh = linalg.svd(a, full_matrices=False)
    return u @ vh


def of_full_svd(a):
    (u, s, vh), k = linalg.svd(a), min(a.shape[-2:])
    left, right = u[..., k - 1 :], vh[..., k - 1 :, :]
    return joined(u[..., :k], s**2, vh[..., :k, :]), left @ adjoint(left), adjoint(right) @ right


def truncated(a, rank=2):
    return joined(*linalg.truncated_svd(a, max_rank=rank))


def of_low_rank(m, rank=2):
    a, b = linalg.low_rank(m, max_rank=rank)
    return a @ b, a @ adjoint(a), adjoint(b) @ b


def exp_by_eigh(a):
    w, v = linalg.eigh(a)
    return joined(v, pb.exp(w), adjoint(v))


def projector(a):
    v = linalg.eigh(a).eigenvectors[..., :2]
    return v @ adjoint(v)


def of_eig(a):
    w, v = linalg.eig(a)
    return joined(v, pb.sin(w), adjoint(v))


RECTANGULAR = {
    "svd": polar,
    "full svd": of_full_svd,
    "svdvals": linalg.svdvals,
    "truncated_svd": truncated,
    "low_rank": of_low_rank,
    "pinv": linalg.pinv,
    "pinv with a cut": lambda a: linalg.pinv(a, rtol=0.4),
    "lstsq": lambda a: linalg.lstsq(a, a[..., :2] ** 2),
}
SQUARE = {
    "eigh": exp_by_eigh,
    "eigvalsh": lambda a: linalg.eigvalsh(a, UPLO="U"),
    "eig": of_eig,
    "eigvals": lambda a: pb.sum(pb.sin(linalg.eigvals(a)), axis=-1),
}
ALL = RECTANGULAR | SQUARE


def energy(f):
    """A real number that depends on all that `f` gives, and not linearly."""

    def loss(a):
        parts = [x for x in pb.tree.leaves(f(a)) if x.dtype != pb.int64]
        return sum(pb.sum(pb.abs(x + draw(x.shape, x.dtype, 9)) ** 2) for x in parts)

    return loss


@doubles
@shapes
@pytest.mark.parametrize("name", RECTANGULAR)
def test_second_order(name, shape, dtype):
    check_grads(RECTANGULAR[name], (with_values([3, 2, 1, 0.6], shape, dtype),), order=2)


@doubles
@pytest.mark.parametrize("name", SQUARE)
def test_second_order_of_eigenvalues(name, dtype):
    check_grads(SQUARE[name], (draw((2, 4, 4), dtype) / 2,), order=2)


@doubles
@pytest.mark.parametrize("name", ["truncated_svd", "low_rank"])
def test_a_rank_that_depends_on_data(name, dtype):
    def product(m):
        parts = getattr(linalg, name)(m, rtol=0.2)
        return joined(*parts) if name == "truncated_svd" else pb.matmul(*parts)

    m = np.stack([with_values(s, (4, 3), dtype) for s in ([3, 2, 0.1], [3, 0.4, 0.1])])
    check_grads(product, (m,), order=2)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("name", ALL)
def test_single_precision(name, dtype):
    def derivatives(a):
        return pb.jvp(pb.grad(energy(ALL[name])), (a,), (draw(a.shape, a.dtype, 1),))

    a = with_values([3, 2, 1, 0.6], (4, 4) if name in SQUARE else (5, 4), dtype)
    wanted = derivatives(a.astype(np.result_type(dtype, float)))
    for got, want in zip(derivatives(a), map(np.asarray, wanted), strict=True):
        assert got.dtype == dtype
        close(got, want, 0, 1e-4 * abs(want).max())


@pytest.mark.parametrize("name", ALL)
def test_vmap_and_empty_stacks(name):
    a, gradient = draw((3, 4, 4), "complex128"), pb.grad(energy(ALL[name]))
    close(pb.vmap(gradient)(a), np.stack([gradient(x) for x in a]), 1e-9)
    for shape in (0, 4, 4), (2, 0, 0):
        if name != "full svd":
            empty = np.zeros(shape)
            assert np.asarray(pb.jvp(gradient, (empty,), (empty,))[1]).shape == shape


@pytest.mark.parametrize("name", ["truncated_svd", "low_rank", "eigh", "eig"])
def test_compiled_derivatives(name):
    a, gradient = draw((4, 4) if name in SQUARE else (5, 4)), pb.grad(energy(ALL[name]))
    close(pb.jit(gradient)(a), numeric_grad(lambda x: energy(ALL[name])(x).item(), a, 1e-4), 1e-6)


mixed = pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 4), "float64"), ((2, 6, 4), "complex128"), ((4, 5), "complex128")]
)


@mixed
@pytest.mark.parametrize("values", [[2, 2, 0.5, 0.5], [2, 1, 0, 0]], ids=str)
def test_low_rank_with_repeated_values(values, shape, dtype):
    check_grads(of_low_rank, (with_values(values, shape, dtype),), order=2)


def test_low_rank_at_third_order():
    m = with_values([2, 2, 1, 0.3, 0.3], (6, 5), "complex128")
    check_grads(lambda m: of_low_rank(m, 3), (m,), order=3, modes=["rev"])


@mixed
def test_pinv_with_repeated_values_and_at_constant_rank(shape, dtype):
    check_grads(linalg.pinv, (with_values([1, 1, 1, 1], shape, dtype),), order=2)
    x, y = draw((*shape[:-1], 2), dtype), draw((2, shape[-1]), dtype, 1)
    check_grads(lambda x, y: linalg.pinv(x @ y, rtol=1e-9), (x, y), order=2)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_loss_that_ignores_the_basis_of_a_multiplet(dtype):
    tolerance = 1e-7 if np.finfo(dtype).bits == 64 else 1e-3
    for f, a in (
        (polar, with_values([2, 2, 1, 1], (5, 4), dtype)),
        (lambda a: truncated(a, 1), with_values([3, 1, 1, 0, 0], (5, 6), dtype)),
        (projector, with_eigenvalues([-1, -1, 2, 2], dtype)),
        (lambda a: pb.sum(linalg.svdvals(a) ** 3), with_values([1, 1, 0], (4, 3), dtype)),
        (lambda a: pb.sum(linalg.eigvalsh(a) ** 3), np.eye(3, dtype=dtype)),
        (SQUARE["eigvals"], with_eigenvalues([1, 1, 2], dtype)),
    ):
        loss, wide = energy(f), a.astype(np.result_type(dtype, float))
        t = draw(a.shape, wide.dtype, 2)
        want = slope(lambda x, loss=loss, a=wide, t=t: loss(pb.asarray(a + x * t)).item(), 1e-5)
        close(np.vdot(pb.grad(loss)(a), t).real, want, tolerance)


def test_truncated_svd_grad_with_repeated_tail(tier):
    """Repeats among the discarded singular values do not spoil the gradient."""
    a, w = np.eye(6, 5) * [4.0, 1.0, 1.0, 0.0, 0.0], normal(8, 6, 5)

    def loss(xp, a):
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        return xp.sum(w * ((u[:, :1] * s[:1]) @ vh[:1, :]))

    close(pb.grad(lambda a: loss(pb, a))(a), numeric_grad(lambda a: loss(np, a), a), atol=1e-7)


def test_truncation_hides_a_repeated_tail_in_forward_mode():
    check_grads(truncated, (with_values([4, 2, 1, 1, 0], (6, 5)),))


def test_a_perturbation_that_keeps_a_degeneracy():
    x = draw((2, 2))
    check_grads(lambda x: truncated(pb.kron(x, np.eye(2))), (x,), order=2, modes=["fwd"])


def test_low_rank_with_room_to_spare_at_constant_rank():
    x, y = draw((5, 2), "complex128"), draw((2, 4), "complex128", 1)
    check_grads(lambda x: of_low_rank(x @ y, 3), (x,), order=2)


@pytest.mark.parametrize("name", ["svd", "low_rank", "truncated_svd", "pinv"])
def test_symbolic_sizes_and_ranks(name):
    def f(a):
        if name in ("svd", "pinv"):
            return ALL[name](a)
        parts = getattr(linalg, name)(a, rtol=0.2)
        return joined(*parts) if name == "truncated_svd" else pb.matmul(*parts)

    def curvature(a, c, t):
        return pb.jvp(pb.grad(lambda a: pb.sum(c * f(a) ** 2)), (a,), (t,))[1]

    spec = pb.Spec(("m", "n"), pb.float64)
    general = pb.compile(curvature, spec, pb.eval_shape(f, spec), spec)
    for values, shape in ([3, 2, 0.1], (4, 3)), ([3, 0.1], (2, 5)), ([], (0, 2)):
        a, t = with_values(values, shape), draw(shape)
        c = draw(f(a).shape, seed=1)
        close(general(a, c, t), np.asarray(curvature(a, c, t)), 1e-9)

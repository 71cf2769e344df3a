"""Structured tensors against the dense arrays that they stand for."""

import copy
import pickle

import numpy as np
import pytest
from numerics import close, normal, numeric_grad

import pullback as pb
from pullback import nn, optim

V, W, M = normal(0, 3), normal(1, 3), normal(2, 3, 3)
HUGE = 1_000_000  # a dense matrix of this size cannot be made
CUBES = [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (0, 1, 2)]


@pytest.fixture(autouse=True)
def _small_graphs_on_numpy():
    with pb.config(compile="auto"):
        yield


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return pb.jit if request.param == "jit" else lambda f: f


def dense(payload, classes):
    array = np.zeros([payload.shape[c] for c in classes], payload.dtype)
    for place in np.ndindex(payload.shape):
        array[tuple(place[c] for c in classes)] = payload[place]
    return array


def pair(classes, seed=0, size=3, complex_=False):
    shape = [size] * len(set(classes))
    payload = normal(seed, *shape) + (1j * normal(seed + 50, *shape) if complex_ else 0)
    return pb.structured(payload, classes), dense(payload, classes)


def diagonal(values=V):
    return pb.structured(values, (0, 0))


def mask(classes, size=3):
    return dense(np.ones([size] * len(set(classes))), classes)


def check(got, want, classes=None):
    close(got, want)
    assert got.shape == np.shape(want)
    assert got.axis_classes == (classes or tuple(range(got.ndim)))
    close(dense(np.asarray(got.payload), got.axis_classes), want)


def test_construction():
    payload = normal(0, 2, 3)
    check(pb.structured(payload, (0, 0, 1)), dense(payload, (0, 0, 1)), (0, 0, 1))
    check(pb.structured(payload, [1, 0, 1]), dense(payload, (1, 0, 1)), (0, 1, 0))
    check(pb.structured(payload, (1, 0)), payload.T)
    check(pb.structured(diagonal(), (0, 1, 1)), dense(V, (0, 0, 0)), (0, 0, 0))
    check(pb.structured(np.zeros(0), (0, 0)), np.zeros((0, 0)), (0, 0))
    for ordinary in (pb.diag(V), pb.eye(3), pb.einsum("i->ii", V), nn.Parameter(diagonal())):
        assert ordinary.axis_classes == (0, 1) and ordinary.payload.shape == (3, 3)
    for classes in [(0,), (0, 2), (0, 1, 2), (0, -1)]:
        with pytest.raises(ValueError, match=r"must name each axis .* \(2, 3\)"):
            pb.structured(payload, classes)
    with pytest.raises(TypeError, match="sequence of integers"):
        pb.structured(V, "ii")
    with pytest.raises(ValueError, match="limit of 60"):
        pb.structured(V, [0] * 61)


def test_no_tensor_is_a_view_of_another():
    v = pb.asarray(V)
    d = diagonal(v)
    v[0] = 9
    for other in (d.payload, d.copy(), copy.copy(d), copy.deepcopy(d), d[...], d.T, +d):
        other *= 2
        assert other.sum().item() == pytest.approx(2 * V.sum())
    check(d, np.diag(V), (0, 0))
    d.payload[0] = 9
    check(d, np.diag([9, *V[1:]]), (0, 0))
    d.T[0, 1] = 8
    assert (d[1, 0].item(), d[0, 1].item()) == (8, 0)


KEEPING = {
    "negative": lambda xp, x: -x,
    "scaled": lambda xp, x: 2 * x * 1j / 4,
    "by_arrays": lambda xp, x: xp.asarray(2.0) * (np.float64(3) * x) / xp.asarray(4),
    "conj": lambda xp, x: xp.conj(x) + x.real - x.imag,
    "functions": lambda xp, x: xp.subtract(xp.multiply(x, 3), xp.divide(xp.add(x, x), 4)),
    "product": lambda xp, x: x * x,
    "builtin_sum": lambda xp, x: sum([x, x, x]),
    "converted": lambda xp, x: xp.asarray((x != 0).any() * x.real.astype(np.int8), np.float64),
}


@pytest.mark.parametrize("name", KEEPING)
def test_elementwise_operations_that_keep_the_structure(name):
    x, want = pair((0, 1, 0), complex_=True)
    check(KEEPING[name](pb, x), KEEPING[name](np, want), (0, 1, 0))


def test_other_operations_are_dense(run):
    def f(xp, x):
        return [
            *(x + 1, 1 - x, xp.exp(x), x * W, x + M, x**0, 2 / (x + 5), x == 0, x[1], x[:, ::-1]),
            *(x.sum(0), x.reshape(9), xp.max(x), xp.stack([x, x]), x[0, 1], x[-1, 2]),
            xp.fft.fft(x),
        ]

    for got, want in zip(run(lambda x: f(pb, x))(diagonal()), f(np, np.diag(V)), strict=True):
        check(got, want)


def test_zeros_off_the_structure_meet_no_infinity():
    d = diagonal(np.array([1.0, 2.0]))
    for scaled in (d * np.inf, d / 0, d @ np.array([[np.inf, 0], [0, np.inf]])):
        assert scaled.tolist() == [[np.inf, 0], [0, np.inf]]
    assert np.isnan(np.asarray(d * np.nan)).tolist() == [[True, False], [False, True]]


def test_permutations():
    payload = normal(0, 2, 3)
    x, want = pb.structured(payload, (0, 0, 1)), dense(payload, (0, 0, 1))
    check(x.T, want.T, (0, 1, 1))
    check(x.mT, want.mT, (0, 1, 0))
    check(pb.permute_dims(x, (1, 2, 0)), want.transpose(1, 2, 0), (0, 1, 0))
    check(pb.moveaxis(x, -1, 0), np.moveaxis(want, -1, 0), (0, 1, 1))
    check(x.swapaxes(0, 1), want, (0, 0, 1))
    with pytest.raises(ValueError, match=r"transpose: .* does not reorder"):
        x.transpose(0, 2)


def ties(array):
    """The tightest classes of an array whose structure shows in its zeros."""
    places = [tuple(axis) for axis in np.nonzero(array)]
    return tuple(list(dict.fromkeys(places)).index(axis) for axis in places)


@pytest.mark.parametrize("first", CUBES)
@pytest.mark.parametrize("second", CUBES)
def test_mixing_structures_and_types(first, second):
    (a, x), (b, y) = pair(first), pair(second, 1, complex_=True)
    check(a - b, x - y, ties(x - y))
    check(a @ b, x @ y, ties(x @ y))
    for equation in ("ijk,klm->mjli", "iij,jkl", "ijk,ijk->kj", "ijk,jlk->"):
        want = np.einsum(equation, x, y)
        check(pb.einsum(equation, a, b), want, ties(want) if want.ndim else None)

    def loss(xp, a, b):
        return xp.sum(xp.abs(xp.einsum("ijk,klm->ijlm", a + b, a) + 1) ** 2)

    da, db = pb.grad(lambda a, b: loss(pb, a, b), (0, 1))(a, b)
    assert (da.axis_classes, db.axis_classes) == (first, second)
    assert (da.dtype, db.dtype) == (pb.float64, pb.complex128)
    close(da, numeric_grad(lambda x: loss(np, x, y), x) * mask(first), 1e-7, 1e-7)
    close(db, numeric_grad(lambda y: loss(np, x, y), y) * mask(second), 1e-7, 1e-7)


@pytest.mark.parametrize("classes", [(0, 0, 0, 0), (0, 1, 0, 1), (0, 1, 1, 2)])
def test_sums_along_axes(classes):
    x, array = pair(classes)
    for axis in (None, (), 0, -1, (2, 0), (1, 2), (3, 0, 1)):
        want = array.sum(axis)
        check(x.sum(axis), want, ties(want) if want.ndim else None)
        close(x.sum(axis, keepdims=True), array.sum(axis, keepdims=True))
    assert diagonal(np.int8([100, 100])).sum().item() == 200
    check(pb.grad(pb.sum)(x), mask(classes), classes)


def test_every_contraction_keeps_the_structure():
    (a, x), (b, y) = pair((0, 0, 1)), pair((0, 1, 1), 1, complex_=True)
    for f in (
        *(lambda xp, a, b, n=n: xp.tensordot(a, b, n) for n in (0, 1, 2, ([2, 0], [0, 1]))),
        *(lambda xp, a, b: xp.dot(a, b), lambda xp, a, b: xp.inner(a, b)),
        *(lambda xp, a, b: xp.dot(a, V), lambda xp, a, b: xp.inner(2, b)),
    ):
        check(f(pb, a, b), f(np, x, y), ties(f(np, x, y)))


def test_products(run):
    d, stack, single = np.diag(V), normal(3, 2, 3, 3), pb.structured(np.array([2.0]), (0, 0))

    def f(x):
        return x @ W, W @ x, M @ x, stack @ x, pb.einsum("ij,jk->ik", single, x)

    wanted = d @ W, W @ d, M @ d, stack @ d, 2 * V[None]
    for got, want in zip(run(f)(diagonal()), wanted, strict=True):
        check(got, want)
    check(pb.einsum("ij->iij", diagonal()), dense(V, (0, 0, 0)), (0, 0, 0))
    longest = pb.einsum("ij,jk->ik", diagonal(), M, semiring="max_plus")
    check(longest, (d[:, :, None] + M).max(1))
    with pytest.raises(ValueError, match=r"matmul: the inner sizes differ: \(3, 3\) @ \(2,\)"):
        diagonal() @ pb.ones(2)


def test_huge_tensors_stay_on_their_payloads():
    d, x = pb.structured(pb.full(HUGE, 2.0), (0, 0)), pb.ones((HUGE, 2))
    gradient = pb.grad(lambda d: pb.sum((d @ d.T - d / 2) @ x))(d)
    gradient[5, 5] += 1
    assert (gradient[4, 4].item(), gradient[5, 5].item()) == (7, 8)
    assert [y.item() for y in (d.sum(), d.trace(), pb.tensordot(d, d) / 2)] == [2 * HUGE] * 3
    copier = pb.structured(d.payload, (0, 0, 0, 0))
    assert pb.einsum("ijkl,lm->mkji", copier, d).shape == (HUGE,) * 4
    assert copier.T.mT.axis_classes == (0, 0, 0, 0)
    assert str(pb.realize(d)).startswith("structured(Tensor([2., 2., 2., ...")


def test_a_long_lazy_chain_never_makes_a_dense_value():
    d = pb.structured(pb.ones(2), [0] * 50)
    for _ in range(3000):
        d += pb.einsum("...->...", d.T) * 0
    assert d.payload.tolist() == [1, 1]


def test_jit_tells_structures_apart():
    f = pb.jit(lambda x: 2 * x)
    for classes in [*CUBES, *CUBES]:
        x, want = pair(classes)
        check(f(pb.realize(x)), 2 * want, classes)
    make = pb.jit(diagonal)
    for _ in range(3):
        check(make(pb.realize(pb.asarray(V))), np.diag(V), (0, 0))


def test_assignment():
    d, want = diagonal(), np.diag(V)
    for x, other in ((d, diagonal(W)), (want, np.diag(W))):
        x[...] = other
        x[...] += other
        x *= 3
        x @= other
        x[-1, 2] = 7
    check(d, want, (0, 0))
    for change in (lambda x: x.__setitem__((0, 1), 5), lambda x: x.__iadd__(M)):
        d, want = diagonal(), np.diag(V)
        product = pb.jit(lambda d=d: d @ W)
        close(product(), want @ W)
        change(d), change(want)
        check(d, want)
        close(product(), want @ W)
    with pytest.raises(TypeError, match="cannot replace"):
        diagonal().__imul__(1j)
    with pytest.raises(IndexError):
        diagonal()[3, 3] = 1


def test_assignment_inside_traces():
    state, passed = diagonal(), diagonal(W)

    @pb.jit
    def step(x):
        x *= 2
        state[...] += x
        own = x.copy()
        own[0, 1] = 1
        return own

    step(passed)
    check(step(passed), np.diag(4 * W) + np.outer([1, 0, 0], [0, 1, 0]))
    check(state, np.diag(V + 6 * W), (0, 0))
    for f in (lambda x: x.__iadd__(M), lambda x: state.__setitem__(0, 1)):
        with pytest.raises(TypeError, match=r"dense, which cannot happen inside jit, at .*test_"):
            pb.jit(f)(passed)
    check(passed, np.diag(4 * W), (0, 0))


@pytest.mark.parametrize("primal", CUBES)
@pytest.mark.parametrize("seed", CUBES)
def test_tangents_and_cotangents_of_another_structure(primal, seed):
    (x, a), (t, b) = pair(primal), pair(seed, 1)
    value, tangent = pb.jvp(lambda x: x @ x, (x,), (t,))
    close(value, a @ a)
    close(tangent, a @ b + b @ a)
    (cotangent,) = pb.vjp(lambda x: x @ x, x)[1](t)
    check(cotangent, (b @ a.mT + a.mT @ b) * mask(primal), primal)
    linear = pb.linearize(lambda x: x @ x, x)[1]
    if (mask(seed) <= mask(primal)).all():
        close(linear(t), a @ b + b @ a)
    else:
        with pytest.raises(TypeError, match="linearize: a tangent: needs a tensor with axis cl"):
            linear(t)


def test_seeds_of_the_wrong_shape():
    for wrong in (V, np.ones((3, 2)), diagonal(V[:2])):
        with pytest.raises(ValueError, match=r"vjp: a cotangent"):
            pb.vjp(diagonal, V)[1](wrong)
        with pytest.raises(ValueError, match=r"jvp: a tangent"):
            pb.jvp(pb.sum, (diagonal(),), (wrong,))


def test_higher_derivatives(run):
    on = np.eye(3)
    for jacobian in (pb.jacfwd, pb.jacrev):
        check(run(jacobian(diagonal))(V), dense(np.eye(3), (0, 0, 1)), (0, 0, 1))
        got = run(jacobian(lambda d: (d @ d, d @ W)))(diagonal())
        check(got[0], dense(np.diag(2 * V), (0, 0, 1, 1)), (0, 0, 1, 1))
        check(got[1], dense(on * W, (0, 1, 1)), (0, 1, 1))
    hessian = run(pb.hessian(lambda d: pb.sum(d @ d @ d)))(diagonal())
    check(hessian, dense(np.diag(6 * V), (0, 0, 1, 1)), (0, 0, 1, 1))
    pb.testing.check_grads(lambda d, m: (d @ d.conj(), pb.sin(d) @ m), (diagonal(V + 1j), M), 2)


@pytest.mark.parametrize("classes", CUBES[:4])
def test_vmap_and_scan_over_any_axis(classes):
    x, array = pair(classes)
    for axis, place in [(0, 0), (1, -1), (-1, 1)]:
        want = np.stack([s @ s for s in np.moveaxis(array, axis, 0)], place)
        got = pb.vmap(lambda s: s @ s, axis, place)(x)
        # The mapped axis leaves its class, and the other two stay as they were.
        tied = len(set(np.delete(classes, axis))) == 1
        kept = {0: (0, 1, 1), -1: (0, 0, 1), 1: (0, 1, 0)}[place] if tied else None
        check(got, want, kept)
    total, each = pb.scan(lambda c, s: (c + s, 2 * s), diagonal(), x)
    tied = classes[1] == classes[2]
    check(total, np.diag(V) + array.sum(0), (0, 0) if tied else None)
    check(each, 2 * array, (0, 1, 1) if tied else None)


def test_vmap_with_writes_and_unmapped_tensors():
    x, want = pair((0, 0, 1))
    pb.vmap(lambda s: s.__imul__(2), 2)(x)
    check(x, 2 * want, (0, 0, 1))
    with pytest.raises(TypeError, match="had to make denser"):
        pb.vmap(lambda s: s.__imul__(2))(x)
    slopes = pb.vmap(pb.grad(lambda d, row: row @ d @ row), (None, 0))(diagonal(), M)
    check(slopes, dense(M * M, (0, 1, 1)), (0, 1, 1))
    check(pb.vmap(lambda row: diagonal(), out_axes=None)(M), np.diag(V), (0, 0))


def test_loops_and_branches_give_the_denser_structure(run):
    d = np.diag(V)

    def f(x):
        def swap(carry, _):
            return (carry[1], carry[0] @ M), None

        return [
            pb.scan(lambda c, _: (c @ x, None), x, length=2)[0],
            pb.scan(lambda c, _: (x, None), pb.asarray(M), length=1)[0],
            pb.scan(swap, (x, x), length=3)[0][0],
            pb.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + M), (0, x))[1],
            pb.cond(x[0, 0] > 0, lambda: x, lambda: -x),
            pb.cond(x[0, 0] > 0, lambda: x, lambda: x + M),
            pb.cond(x[0, 0] < 0, lambda: x + M, lambda: x),
        ]

    wanted = [d @ d @ d, d, d @ M, d + 2 * M, d, d, d]
    for at, (got, want) in enumerate(zip(run(f)(diagonal()), wanted, strict=True)):
        check(got, want, (0, 0) if at in (0, 4) else None)
    gradient = run(pb.grad(lambda x: sum(y.sum() for y in f(x))))(diagonal())
    check(gradient, np.diag(3 * V**2 + 5 + M.sum(1)), (0, 0))


def test_custom_rules_and_checkpoint():
    @pb.custom_vjp
    def doubled(x):
        return 2 * x

    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g + M,))
    check(pb.grad(lambda d: pb.sum(doubled(d)))(diagonal()), np.diag(1 + np.diag(M)), (0, 0))
    square = pb.custom_jvp(lambda x: x @ x)
    square.defjvp(lambda xs, ts: (xs[0] @ xs[0], 3 * ts[0]))
    check(pb.grad(lambda d: pb.sum(pb.checkpoint(square)(d)))(diagonal()), 3 * np.eye(3), (0, 0))
    square.defjvp(lambda xs, ts: (xs[0] @ xs[0], ts[0] @ M))
    with pytest.raises(TypeError, match=r"derivative: needs a tensor with axis classes \(0, 0\)"):
        pb.jvp(square, (diagonal(),), (diagonal(),))


def test_the_tape():
    d, v = diagonal().requires_grad_(), pb.asarray(W).requires_grad_()
    (d @ diagonal(v)).backward(M)
    check(d.grad, np.diag(np.diag(M) * W), (0, 0))
    check(v.grad, np.diag(M) * V)
    assert d.requires_grad and not d.detach().requires_grad
    optimizer = optim.SGD([d], lr=1.0)
    optimizer.step()
    optimizer.zero_grad()
    check(d, np.diag(V - np.diag(M) * W), (0, 0))
    assert d.grad is None
    with pytest.raises(TypeError, match="while it collects a gradient"):
        d[0, 1] = 1


def test_optimisers(run):
    d = diagonal()
    optimizer = optim.SGD({"d": d}, lr=0.25)
    step = run(lambda: optimizer.step(pb.grad(lambda p: pb.sum(p["d"] * p["d"]))({"d": d})))
    step(), step()
    optimizer.step({"d": M})
    check(d, np.diag(V - np.diag(M)) / 4, (0, 0))


def test_in_a_module(run):
    class Layer(nn.Module):
        def __init__(self):
            self.gain, self.seen = nn.Parameter(V), diagonal(W)

        def forward(self, x):
            self.seen = self.seen @ diagonal(self.gain).detach()
            return pb.sum(self.seen @ diagonal(self.gain) @ x)

    layer = Layer()
    gradient = run(pb.grad(lambda m: m(M)))(layer)
    check(gradient.gain, W * V * M.sum(1))
    assert gradient.seen is None
    check(layer.seen, np.diag(W * V), (0, 0))


def test_it_is_one_leaf_of_a_tree():
    d = diagonal()
    assert pb.tree.leaves({"d": d})[0] is d
    check(pb.tree.map(pb.exp, [d])[0], np.exp(np.diag(V)))
    check(pb.tree.map(pb.add, [d], [M])[0], np.diag(V) + M)
    check(pb.tree.map(lambda x, g: x - g / 2, [d], [d])[0], np.diag(V) / 2, (0, 0))
    check(pb.stop_gradient([d])[0], np.diag(V), (0, 0))
    pb.testing.assert_close(d, np.diag(V))


def test_pickling_and_printing():
    d = diagonal([1, 2])
    check(pickle.loads(pickle.dumps(d)), np.diag([1, 2]), (0, 0))
    assert repr(d) == "structured(Tensor([1, 2], dtype=int64), (0, 0))"
    assert str(d) == str(np.diag([1, 2]))

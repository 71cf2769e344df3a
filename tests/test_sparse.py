"""Sparse arrays, against dense NumPy and finite differences."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import nn, sparse
from pullback._primitives.sparse import PRODUCTS
from pullback._tensor.scope import read
from pullback._tensor.tensor import wrap

FORMATS = ["csr", "csc", "coo"]


def normal(*shape, dtype=np.float64, seed=0):
    real, imag = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return (4 * (real + 1j * imag if np.dtype(dtype).kind == "c" else real)).astype(dtype)


def thin(rows, columns, dtype=np.float64, seed=0):
    """With an empty row, and a full one."""
    kept = normal(rows, columns, seed=seed + 100) > 2
    kept[1], kept[-1] = False, True
    return normal(rows, columns, dtype=dtype, seed=seed) * kept


def same(a, expected):
    assert_allclose(a.toarray() if sparse.issparse(a) else a, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int32])
def test_operations_agree_with_dense_ones(format, dtype):
    m, n, x = thin(5, 7, dtype), thin(5, 7, dtype, seed=1), normal(2, 7, 3, dtype=dtype)
    a, b = sparse.asarray(m, format=format), sparse.asarray(scipy.sparse.lil_array(n))
    assert (a.format, a.shape, a.nnz, a.dtype) == (format, m.shape, np.count_nonzero(m), dtype)
    for f in (
        lambda a, b: a @ x[0, :, 0],
        lambda a, b: a @ x,
        lambda a, b: pb.matmul(pb.asarray(x).mT, pb.transpose(a)),
        lambda a, b: x[0, :5, 0] @ a,
        lambda a, b: a @ b.T,
        lambda a, b: a + b,
        lambda a, b: sum([a, b]) - 3 * a,
        lambda a, b: -a.conj() / pb.asarray(2.0, dtype=pb.float64),
        lambda a, b: a * b,
        lambda a, b: pb.asarray(x[0, :, 0]) * a * x[0, :5, :1],
        lambda a, b: abs(a) ** 2,
        *(lambda a, b, axis=axis: a.sum(axis, keepdims=True) for axis in (None, 0, -1)),
        *(lambda a, b, k=k: a.diagonal(k) for k in (0, 3, -2, 9)),
    ):
        same(f(a, b), f(m, n))
    for converted in (a, a.tocsr(), a.tocsc(), a.tocoo()):
        assert_array_equal(converted.to_scipy().toarray(), m)
        same(sparse.asarray(converted.to_scipy()), m)


def test_a_diagonal_has_a_whole_offset():
    with pytest.raises(TypeError, match="integer"):
        sparse.asarray(np.ones((2, 3))).diagonal(0.5)


def test_makers_agree_with_scipy():
    for name, args, options in [
        ("eye_array", (3, 5), {"k": -1}),
        ("diags_array", ([1.0, 2.0],), {"offsets": 1}),
        ("diags_array", ([[1.0, 2.0], 3.0],), {"offsets": [0, 1], "shape": (2, 4)}),
        ("csr_array", ((2, 3),), {}),
        ("csr_array", (([1.0, 2.0, 4.0], ([1, 0, 1], [2, 0, 2])),), {}),
    ]:
        ours, theirs = (getattr(x, name)(*args, **options) for x in (sparse, scipy.sparse))
        same(ours @ np.ones(ours.shape[1]), theirs.toarray().sum(1))
        for part in ("data", "indices", "indptr"):
            assert_array_equal(getattr(ours, part), getattr(theirs.tocsr(), part))


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, np.float64), (1, np.float32), (3, np.float64), (139, np.float32)]
)
def test_native_products(width, dtype):
    """Large enough for several blocks, with rows of every length."""
    m = np.tril(thin(301, 97, dtype)).round()
    a, x, y = sparse.asarray(scipy.sparse.csr_array(m)), normal(97, width), normal(301, width)
    x, y = (v.round().astype(dtype) for v in (x, y))

    def products(a, x, y):
        value, pullback = pb.vjp(pb.matmul, a, x)
        return value, *pullback(y)

    value, da, dx = pb.jit(products)(a, x, y)
    assert_array_equal(value, m @ x)
    assert_array_equal(dx, m.T @ y)
    assert_array_equal(da.to_scipy().toarray(), (y @ x.T) * (m != 0))


def test_one_compile_serves_all_patterns_also_in_a_loop():
    def iterate(a, x):
        return pb.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, a @ s[1]), (0, x))[1]

    run, x = pb.jit(iterate), pb.asarray(normal(9))
    matrices = [thin(9, 9, seed=seed) for seed in range(8)]
    arrays = list(map(sparse.asarray, matrices))
    assert len({a.nnz for a in arrays[:3]}) > 1 and {a.nnz for a in arrays[3:]} - {arrays[0].nnz}
    for a in arrays[:3]:
        pb.realize(run(a, x))
    with pb.profile() as p:
        for a, m in zip(arrays * 2, matrices * 2, strict=True):
            same(run(a, x), m @ m @ m @ np.asarray(x))
    assert (p.traces, p.compilations) == (0, 0)


def test_repeated_calls_see_the_format_and_later_writes():
    m, x = thin(4, 4), pb.asarray(normal(4))
    a = pb.realize(sparse.asarray(m))
    passed, closed = pb.jit(pb.matmul), pb.jit(lambda x: a @ x)
    for scale in (1, 2):
        for _ in range(3):
            same(closed(x), scale * m @ np.asarray(x))
            same(passed(a, x), scale * m @ np.asarray(x))
        same(passed(a.T, x), scale * m.T @ np.asarray(x))
        a *= 2
        pb.realize(a)


@pytest.mark.parametrize(
    ("format", "dtype"), [("csr", np.complex128), ("csc", np.float64), ("coo", np.float64)]
)
def test_derivatives(format, dtype):
    a = sparse.asarray(thin(3, 4, dtype) / 8, format=format)

    def f(data, x):
        return pb.sin(a.with_data(data) @ x)

    pb.testing.check_grads(f, (a.data, normal(4, 2, dtype=dtype) / 8), order=2)


def test_a_gradient_has_the_pattern():
    m, x = thin(5, 7), normal(7)
    a, expected = sparse.asarray(m), 2 * np.outer(m @ x, x) * (m != 0)

    def loss(a):
        return pb.sum((a @ x) ** 2)

    def descend(a, g):
        return a - 0.1 * g, pb.tree.map(lambda p, g: p - 0.1 * g, a, g)

    g = pb.grad(loss)(a)
    assert pb.tree.structure(g) == pb.tree.structure(a) and pb.tree.leaves(g) == [g.data]
    in_loop = pb.fori_loop(0, 1, lambda _, a: a - 0.1 * pb.grad(loss)(a), a)
    for new in (*descend(a, g), *pb.jit(descend)(a, pickle.loads(pickle.dumps(g))), in_loop):
        assert_array_equal(new.indices, a.indices)
        same(new, m - 0.1 * expected)
    same(pb.jvp(pb.grad(loss), (a,), (a,))[1], expected)  # the gradient is linear
    same(pb.vjp(pb.grad(loss), a)[1](a)[0], expected)
    loss(a.requires_grad_()).backward()
    same(a.grad, expected)


def test_rules_get_derivatives_with_the_pattern():
    m, x = thin(3, 4), normal(4)
    product, doubled = pb.custom_jvp(lambda a: a @ x), pb.custom_vjp(lambda a: 2 * a)
    product.defjvp(lambda primals, tangents: (primals[0] @ x, tangents[0] @ x))
    doubled.defvjp(lambda a: (2 * a, a), lambda a, g: (2 * a.with_data(1 + 0 * a.data) * g,))
    same(pb.grad(lambda a: product(doubled(a)).sum())(sparse.asarray(m)), 2 * x * (m != 0))


def test_different_patterns_do_not_pass_for_each_other():
    a, b = sparse.asarray(np.eye(2)), sparse.asarray(np.eye(2)[::-1])
    for f in (
        lambda a, b: pb.tree.map(pb.add, a, b).data,
        pb.jit(lambda a, b: pb.tree.map(pb.add, a, b).data),
        lambda a, b: pb.jvp(pb.sum, (a,), (b,)),
        lambda a, b: pb.vjp(pb.negative, a)[1](b),
    ):
        with pytest.raises(ValueError, match="different patterns"):
            pb.realize(f(a, b))


@pytest.mark.parametrize("traced", [False, True])
def test_assembly_adds_duplicates(traced):
    row, col, x = np.array([2, 0, 2, 1, 0]), np.array([1, 0, 1, 2, 0]), normal(3)

    def energy(values, row, col):
        return pb.sum((sparse.coo_array((values, (row, col)), shape=(3, 3)).tocsr() @ x) ** 2)

    values, slopes = normal(2, 5), pb.vmap(pb.grad(energy), (0, None, None))
    found = (pb.jit(slopes) if traced else slopes)(values, row, col)
    for each, slope in zip(values, found, strict=True):
        same(slope, 2 * np.bincount(row, each * x[col])[row] * x[col])


@pytest.mark.parametrize("format", FORMATS)
def test_vmap(format):
    m, xs = thin(3, 4), normal(2, 4)
    a = sparse.asarray(m, format=format)
    same(pb.vmap(pb.matmul, (None, 0))(a, xs), xs @ m.T)
    stack = pb.vmap(lambda s: s * a)(np.array([1.0, 3.0]))
    same(pb.vmap(pb.matmul)(stack, xs), xs @ m.T * [[1], [3]])
    slopes = pb.vmap(pb.grad(lambda a, x: pb.sum(a @ x)), (None, 0))(a, xs)
    same(pb.vmap(lambda g: g.toarray())(slopes), xs[:, None] * (m != 0))
    with pytest.raises(ValueError, match="stack of sparse arrays"):
        stack @ xs[0]


@pytest.mark.parametrize(
    ("indices", "indptr", "error", "message"),
    [
        ([0, 3], [0, 1, 2], IndexError, "column index 3 is out of range for 3"),
        ([-1, 0], [0, 1, 2], IndexError, "column index -1"),
        ([0, 1], [0, 1 << 40, 2], ValueError, "must not decrease"),
        ([0, 1], [1, 1, 2], ValueError, "must start with 0"),
        ([0, 1], [0, 1, 9], ValueError, "must end with"),
        ([0, 1], [0, 2], ValueError, "must have 3 elements"),
        ([0], [0, 1, 2], ValueError, "each of 2 entries"),
        ([0.0, 1.0], [0, 1, 2], TypeError, "must be integers"),
    ],
)
def test_malformed_indices(indices, indptr, error, message):
    for make in (from_parts, traced_product):
        with pytest.raises(error, match=message):
            pb.realize(make(np.array(indices), np.array(indptr)))


def from_parts(indices, indptr):
    return sparse.csr_array(([1.0, 2.0], indices, indptr), shape=(2, 3))


traced_product = pb.jit(lambda *parts: from_parts(*parts) @ pb.ones(3))


def test_kernels_stay_in_bounds_without_the_checks():
    """The first row is sound. Following the others would leave the process's memory."""
    indices, indptr = np.array([1, 1 << 40, -(1 << 40)]), np.array([0, 1, 3, 1 << 40, -5, 3])
    factors = [np.ones(3), np.ones((2, 1)), np.ones((5, 1))]

    @pb.jit
    def run(pattern, factors):
        operands = ([*pattern, *(factors[role] for role in op.takes)] for op in PRODUCTS)
        return [wrap(op(*map(read, x), 2)) for op, x in zip(PRODUCTS, operands, strict=True)]

    sampled, transposed, product = run((indices, indptr), factors)
    assert (sampled[0].item(), product[0].item()) == (1, 1) and transposed[1].item() >= 1


@pytest.mark.parametrize(
    "f",
    [
        *(pb.exp, pb.asarray, np.asarray, pb.linalg.inv),
        *(lambda a: a + 1, lambda a: pb.ones((2, 2)) - a, lambda a: 1 / a, lambda a: a == 0),
        *(lambda a: pb.maximum(a, 1), lambda a: pb.einsum("ij->", a), lambda a: a[0]),
    ],
)
def test_nothing_becomes_dense_silently(f):
    with pytest.raises(TypeError, match=r"a\.toarray\(\)"):
        f(sparse.eye_array(2))


def test_a_pattern_cannot_be_written():
    with pytest.raises(TypeError, match="pattern of a sparse array cannot be changed"):
        sparse.eye_array(2).indices[0] = 99


@pytest.mark.parametrize("format", FORMATS)
def test_files_and_copies(format, tmp_path):
    a, other = (sparse.asarray(thin(3, 4, seed=seed), format=format) for seed in (0, 1))
    pb.save(alone := tmp_path / "a.safetensors", a)
    pb.save(nested := tmp_path / "b.npz", {"k": [a]})
    loaded = pb.load(alone), pb.load(nested)["k"][0], pb.load(nested, like={"k": [other]})["k"][0]
    for b in (*loaded, pickle.loads(pickle.dumps(a)), copy.deepcopy(a)):
        assert b.format == format
        same(b, thin(3, 4))
    with pytest.raises(ValueError, match="`like` has"):
        pb.load(alone, like=a.T)


class Masked(nn.Module):
    def __init__(self, m):
        super().__init__()
        a = sparse.asarray(m)
        self.weight = a.with_data(nn.Parameter(a.data))

    def forward(self, x):
        return pb.sum(self.weight @ x)


def test_a_module_trains_and_saves_its_sparse_array(tmp_path):
    m, x = thin(3, 4), normal(4)
    model = Masked(m).requires_grad_()
    optimizer = pb.optim.SGD(model, lr=1.0)
    model(x).backward()
    optimizer.step()
    optimizer.step(pb.grad(lambda model: model(x))(model))
    pb.save(path := tmp_path / "model.safetensors", model)
    (fresh := Masked(m)).load_state_dict(pb.load(path))
    for each in (model, fresh, pb.load(path, like=Masked(m[::-1]))):
        same(each.weight, m - 2 * x * (m != 0))
    with pytest.raises(ValueError, match="differs from the pattern"):
        Masked(m[::-1]).load_state_dict(pb.load(path))


def test_a_script_multiplies():
    @pb.script
    def iterate(a, x):
        for _ in range(2):
            x = a @ x - x @ a
        return x

    m, x = thin(4, 4), normal(4)
    same(iterate(sparse.asarray(m), x), (m - m.T) @ (m - m.T) @ x)

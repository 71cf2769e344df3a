"""Each schedule, at sizes that reach its edges, against NumPy."""

import functools
import itertools

import numpy as np
import pytest

import pullback as pb


def whole_numbers(*shape, dtype="float32", seed=0):
    """Sums of these are exact, so results must be equal in any order."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.integers(-3, 4, shape)
    return (values + 1j * rng.integers(-3, 4, shape) if "complex" in dtype else values).astype(
        dtype
    )


def agrees(f, *arrays):
    got, want = pb.jit(lambda *xs: f(pb, *xs))(*arrays), f(np, *arrays)
    for ours, theirs in zip(
        *(x if isinstance(x, tuple) else [x] for x in (got, want)), strict=True
    ):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def kernels_of(f, *arrays):
    with pb.profile() as p:
        pb.realize(pb.jit(lambda *xs: f(pb, *xs))(*arrays))
    return [k.kernel for k in p.kernels]


PRODUCTS = [
    (1, 300, 70),
    (70, 300, 1),
    (5, 40, 17),
    (8, 200, 330),
    (64, 64, 64),
    (67, 33, 10),
    (131, 97, 203),
    (530, 1700, 70),  # deeper than one block, and taller than one pass
    (13, 3100, 300),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("m", "k", "n"), PRODUCTS)
def test_matmul_in_every_layout(m, k, n, dtype):
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype, seed=1)
    agrees(lambda xp, a, b, at, bt: (a @ b, at.T @ b, a @ bt.T, (at.T @ bt.T).T), a, b, a.T, b.T)


@pytest.mark.parametrize("dtype", ["int32", "int64", "int8", "float16", "complex64", "complex128"])
def test_matmul_of_other_types(dtype):
    agrees(
        lambda xp, a, b: a @ b,
        whole_numbers(3, 37, 21, dtype=dtype),
        whole_numbers(3, 21, 45, dtype=dtype),
    )


@pytest.mark.parametrize("narrow", [pb.bfloat16, pb.float16, pb.int8])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 75, 300), (5, 131, 523), (67, 203, 150)])
def test_narrow_operands_widen_inside_a_product(m, k, n, narrow):
    a, b = whole_numbers(m, k).astype(narrow), whole_numbers(k, n).astype(narrow)

    def products(xp, a, b, a_turned, b_turned):
        a, b, a_turned, b_turned = (x.astype("float32") for x in (a, b, a_turned, b_turned))
        return a @ b, a @ b_turned.T + 1, a_turned.T @ b, a[:, ::2] @ b_turned.T[::2]

    agrees(products, a, b, a.T.copy(), b.T.copy())
    with pb.profile() as p:
        pb.jit(lambda x, w: x @ w.astype(pb.float32).T)(a.astype("float32"), b.T.copy())
    assert p.launches == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("m", [1, 2, 3, 6])
def test_few_rows_times_a_stack_of_transposes(m, dtype):
    a, b = whole_numbers(3, m, 77, dtype=dtype), whole_numbers(3, 269, 77, dtype=dtype)
    agrees(lambda xp, a, b: (xp.maximum(a @ b.mT, 0), b[0] @ a[0, 0]), a, b)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("features", [16, 17, 24, 34, 48])
def test_a_product_whose_columns_are_heads(features, dtype):
    a, heads = whole_numbers(40, 90, dtype=dtype), whole_numbers(7, 90, features, dtype=dtype)
    agrees(lambda xp, a, b: a @ xp.reshape(xp.permute_dims(b, (1, 0, 2)), (90, -1)), a, heads)


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16])
def test_few_rows_times_a_large_matrix(dtype):
    b = whole_numbers(173, 811).astype(dtype)

    def products(xp, a, b, b_turned):
        return xp.maximum(a @ b.astype("float32"), 0), a @ b_turned.astype("float32").T

    given = b, b.T.copy()
    for rows in 1, 7, 16:
        agrees(products, whole_numbers(rows, 173), *given)
    compiled = pb.compile(functools.partial(products, pb), pb.Spec(("rows", 173)), *given)
    for rows in 1, 3, 16, 17, 40:
        with pb.profile() as p:
            got = compiled(a := whole_numbers(rows, 173), *given)
        np.testing.assert_array_equal(got, products(np, a, *given))
        assert (p.launches, p.compilations) == (2, 0)


@pytest.mark.parametrize("turned", [False, True])
def test_few_rows_times_a_matrix_whose_shape_varies(turned):
    f = pb.jit(lambda a, b: a @ (b.T if turned else b))
    for m, k, n in (
        (7, 300, 600),
        (8, 301, 611),
        (9, 400, 500),
        (3, 20, 30),
        (17, 310, 620),
        (7, 5000, 97),
    ):
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        np.testing.assert_array_equal(f(a, b.T.copy() if turned else b), a @ b)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 6), (11, 11, 11), (13, 3, 16), (16, 16, 9)])
def test_a_stack_of_products_that_each_fit_one_tile(m, k, n, dtype):
    a, b = whole_numbers(300, m, k, dtype=dtype), whole_numbers(300, k, n, dtype=dtype, seed=1)
    agrees(lambda xp, a, b, at, bt: (a @ b + 1, at.mT @ bt.mT), a, b, a.mT.copy(), b.mT.copy())


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(("m", "k", "n"), [(9, 30, 4), (21, 21, 21), (14, 40, 70)])
def test_a_stack_of_products_that_outgrows_the_cache(m, k, n, dtype):
    a, b, c = (whole_numbers(2, 500, *x, dtype=dtype) for x in ((m, k), (k, n), (m, n)))
    agrees(lambda xp, a, b, c, bt: (a @ b - c, a @ bt.mT, a[0] @ b), a, b, c, b.mT.copy())


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("m", [1, 5, 16])
def test_few_rows_times_very_long_ones(m, threads):
    with pb.config(threads=threads):
        agrees(lambda xp, a, b: a @ b + b[0], whole_numbers(m, 37), whole_numbers(37, 5003))


def test_matmul_of_views():
    def f(xp, a, b):
        heads = xp.permute_dims(xp.reshape(a, (4, 30, 3, 20)), (0, 2, 1, 3))
        return a[::-1, ::2] @ b[::2, ::3], heads @ heads.mT, xp.reshape(heads, (-1, 60)) @ b

    agrees(f, whole_numbers(120, 60), whole_numbers(60, 150))


@pytest.mark.parametrize(("m", "k", "n"), [(50, 30, 75), (130, 1600, 70)])
def test_matmul_epilogue(m, k, n):
    def f(xp, a, b, row, column, full):
        y = xp.maximum(a @ b + row, 0) * column
        return y, y - full, y > 2

    agrees(f, *(whole_numbers(*shape) for shape in [(m, k), (k, n), (n,), (m, 1), (m, n)]))


@pytest.mark.parametrize("shape", [(3, 5, 7), (70, 33, 130), (2, 9000, 3), (4100, 2, 17)])
def test_reductions_along_all_axes(shape):
    subsets = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]

    def f(xp, x):
        return tuple(reduce(x, axis=axes) for axes in subsets for reduce in (xp.sum, xp.max))

    agrees(f, whole_numbers(*shape))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "complex64"])
def test_permutations(dtype):
    def f(xp, x):
        return tuple(xp.permute_dims(x, axes) + 1 for axes in itertools.permutations(range(3)))

    agrees(f, whole_numbers(35, 3, 50, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_transpose_inside_merged_loops(dtype):
    def f(xp, x):
        return xp.permute_dims(x, (4, 1, 5, 0, 3, 2))

    agrees(f, whole_numbers(6, 5, 29, 7, 6, 31, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "int16", "complex128"])
@pytest.mark.parametrize("length", [5, 203])
def test_strided_reads_and_writes(dtype, length):
    steps = (-5, -3, -2, -1, 2, 3, 4, 9)
    x = whole_numbers(length, dtype=dtype)
    agrees(lambda xp, x: tuple(x[::step] * 2 for step in steps), x)
    written = pb.jit(lambda x: [x.at[::step].multiply(2) for step in steps])(x)
    for step, got in zip(steps, written, strict=True):
        want = x.copy()
        want[::step] *= 2
        np.testing.assert_array_equal(np.asarray(got), want)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64", "bool"])
def test_sorts_and_running_sums(dtype):
    def f(xp, x):
        return (
            *(xp.argsort(x, axis=axis, stable=True) for axis in (0, 1)),
            *(xp.cumsum(x, axis=axis) for axis in (0, 1)),
        )

    agrees(f, whole_numbers(77, 301, dtype=dtype))


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16])
def test_every_half_value_converts(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        between = (exact[:-1] / 2 + exact[1:] / 2)[:, None] * np.float32([1 - 1e-6, 1, 1 + 1e-6])
        rounded = between.astype(dtype).astype(np.float32)
    widen = pb.jit(lambda x: pb.astype(x, pb.float32))
    np.testing.assert_array_equal(np.asarray(widen(halves)), exact)
    np.testing.assert_array_equal(
        np.asarray(widen(pb.jit(lambda x: pb.astype(x, dtype))(between))), rounded
    )


def test_rows_that_share_a_launch():
    def f(xp, x, w):
        shifted = x - xp.max(x, axis=1, keepdims=True)
        scaled = shifted * xp.sum(shifted * w, axis=1, keepdims=True)
        return scaled, xp.max(scaled, axis=0), xp.sum(shifted, axis=0)

    agrees(f, whole_numbers(1003, 131), whole_numbers(131))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "complex128"])
@pytest.mark.parametrize(("m", "k", "n"), [(67, 45, 130), (9, 30_011, 13)])
def test_complex_products_and_long_sums(m, k, n, dtype):
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype, seed=1)
    agrees(lambda xp, a, b, bt: (a @ b + 1, xp.conj(a) @ bt.T), a, b, b.T)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(17, 34, 17), (67, 45, 130), (3, 900, 2), (40, 2000, 70)]
)
def test_a_product_conjugates_its_operands_as_it_reads_them(m, k, n, dtype):
    a, b = whole_numbers(k, m, dtype=dtype), whole_numbers(k, n, dtype=dtype, seed=1)

    def f(xp, a, b):
        return xp.conj(a).T @ b, a.T @ xp.conj(b), xp.conj(a.T) @ xp.conj(b)

    agrees(f, a, b)
    for zero in pb.jit(functools.partial(f, pb))(np.zeros_like(a), b):
        assert not np.signbit(np.asarray(zero).view(a.real.dtype)).any()
    assert not any(kernel.startswith("conj[") for kernel in kernels_of(f, a, b))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("n", [9, 17, 33, 47, 50, 71, 83, 129])
def test_a_small_operand_is_read_in_place_up_to_its_edge(n, dtype):
    a, b = whole_numbers(2, 29, 13, dtype=dtype), whole_numbers(2, 13, n, dtype=dtype)
    agrees(lambda xp, a, b, c: a @ b + c, a, b, whole_numbers(29, n, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_gate_on_each_axis_and_its_gradients(width, dtype):
    count, gate = {2: 10, 3: 7, 4: 5}[width], whole_numbers(width, width, dtype=dtype)
    state, weights = (whole_numbers(width**count, dtype=dtype, seed=seed) for seed in (1, 2))
    for before in (width**axis for axis in (0, 2, count - 3, count - 2, count - 1)):
        x, w = (y.reshape(before, width, -1) for y in (state, weights))

        def applied(gate, x, w):
            y, back = pb.vjp(functools.partial(pb.einsum, "ij,ajb->aib"), gate, x)
            return y, *back(w)

        wanted = gate @ x, np.einsum("aib,ajb->ij", w, x.conj()), gate.conj().T @ w
        for got, want in zip(pb.jit(applied)(gate, x, w), wanted, strict=True):
            np.testing.assert_array_equal(np.asarray(got), want, strict=True)


@pytest.mark.parametrize("n", [5, 16, 45, 83, 96])
def test_a_sum_whose_last_loop_is_a_few_vectors(n):
    def f(xp, x, y):
        outer = x[:, :, None] * y[:, None, :]
        return xp.sum(outer * outer, axis=(1, 2)), xp.min(outer + 20, axis=(1, 2))

    agrees(f, whole_numbers(21, 300), whole_numbers(21, n))
    some = pb.compile(functools.partial(f, pb), pb.Spec((21, 300)), pb.Spec((21, "n")))
    x, y = whole_numbers(21, 300), whole_numbers(21, 3 * n)
    np.testing.assert_array_equal(some(x, y), f(np, x, y))


def test_sums_along_both_axes_of_one_intermediate():
    def f(xp, p):
        pairs = (p[:, None] - p) * xp.sum((p[:, None] + p) ** 2, axis=-1, keepdims=True)
        return xp.sum(pairs, axis=1) - xp.sum(pairs, axis=0) * 2

    agrees(f, whole_numbers(301, 3, dtype="float64"))


def test_products_of_tensors_with_many_short_axes():
    def f(xp, x, y):
        rows = xp.reshape(xp.permute_dims(x, (5, 0, 7, 2, 4, 1, 6, 3)), (-1, 36))
        return xp.permute_dims(xp.reshape(rows @ y, (2, 3, 2, 2, 2, 5, 8)), (3, 0, 5, 4, 2, 1, 6))

    agrees(f, whole_numbers(3, 3, 2, 4, 2, 2, 3, 2), whole_numbers(36, 40))


def test_products_that_share_a_launch():
    def f(xp, x, w, v):
        hidden = xp.maximum(x @ w, 0)
        return (hidden - xp.max(hidden, axis=1, keepdims=True)) @ v

    agrees(f, whole_numbers(1003, 24), whole_numbers(24, 40), whole_numbers(40, 9))


def test_bits_do_not_depend_on_threads():
    x = np.random.default_rng(0).standard_normal((1500, 700), np.float32)

    def bits(threads):
        with pb.config(threads=threads):
            results = pb.jit(
                lambda x: (
                    pb.sum(x),
                    pb.var(x, axis=0),
                    x.T @ x,
                    x.T[:9] @ x[:, :30],
                    pb.logsumexp(x[:, :20] @ x[:20, :50], axis=1),
                )
            )(x)
            return [np.asarray(result).tobytes() for result in results]

    assert bits(1) == bits(2) == bits(7)


def test_a_chain_of_nests_over_hundreds_of_arrays():
    rows = np.random.default_rng(0).random((600, 1 << 14), np.float32)
    decayed = pb.jit(lambda rows: functools.reduce(lambda x, row: 0.5 * x + row, rows))
    np.testing.assert_allclose(decayed(list(rows)), 0.5 ** np.arange(600)[::-1] @ rows, 1e-5)


@pytest.mark.parametrize("width", [4, 8])
def test_a_short_column_is_stored_lane_by_lane(width):
    column = np.arange(1.0, width)
    got = pb.jit(lambda x, v, i: x.at[:, i].set(v + 1))(
        np.zeros((width - 1, width)), column, np.array(1)
    )
    np.testing.assert_array_equal(np.asarray(got)[:, 1], column + 1)


def test_a_sum_of_products_rounds_each_product():
    x = np.repeat(np.float32([[1 + 2**-12], [-1 - 2**-12]] * 50), 40, axis=1)
    agrees(lambda xp, x, y: xp.sum(x * y, axis=0), x, abs(x))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "bool", "float32"])
def test_running_extremes_of_a_line_that_threads_share(dtype):
    def running(xp, x, y):
        return xp.maximum.accumulate(x), xp.minimum.accumulate(y)

    ramp = np.linspace(-50, 50, 2_000_003) + whole_numbers(2_000_003)
    ramp = ramp > 0 if dtype == "bool" else ramp + 100 * (dtype == "uint8")
    with pb.config(threads=4):
        agrees(running, ramp.astype(dtype), ramp[::-1].astype(dtype))


@pytest.mark.parametrize("start", [2**63 - 31, 2**63 - 1, -(2**63), -(2**63) + 30, -5, 0])
def test_an_index_may_overflow_before_its_remainder(start):
    def look_up(xp, x, start):
        return x[(start + xp.arange(100)) % 77], x[(start - xp.arange(0, 200, 2)) % 77]

    agrees(look_up, np.arange(77.0), np.array(start))

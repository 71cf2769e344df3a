"""Operations that take another algorithm at some sizes give NumPy's results at all of them."""

import numpy as np
import pytest
import scipy.stats

import pullback as pb
from pullback.testing import assert_close

rng = np.random.default_rng(0)


@pytest.mark.parametrize("rate", [0.5, np.inf, np.nan])
def test_an_update_of_a_few_rows(rate):
    @pb.jit
    def step(table, index, rate):
        table -= rate * pb.grad(lambda t: pb.sum(t[index] ** 2) + pb.sum(t[index[0]]))(table)

    start, index = rng.normal(size=(40_000, 4)), np.array([[7, 0, 7], [-1, 39_999, 3]])
    np.add.at(gradient := np.zeros_like(start), index, 2 * start[index])
    np.add.at(gradient, index[0], 1)
    step(table := pb.asarray(start), index, pb.asarray(rate, pb.float64))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(table, start - rate * gradient, rtol=1e-14)


@pytest.mark.parametrize("count", [1000, 1_000_003])
def test_many_writes_to_few_bins(count):
    index, values = rng.integers(10, size=count), rng.integers(-(2**40), 2**40, count)
    np.add.at(sums := np.ones(11, int), index, values)
    np.maximum.at(most := np.ones(11, int), index, values)
    both = pb.jit(lambda x, i, v: (x.at[i].add(v), x.at[i].max(v)))
    with pb.config(threads=3):
        assert_close(both(pb.ones(11, pb.int64), index, values), (sums, most))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
@pytest.mark.parametrize("count", [0, 3, 500])
def test_isin(dtype, count):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.append(rng.integers(-300, 300, 70_000).astype(dtype), np.array([low, high], dtype))
    for known in (x[:count], x[len(x) - count :]):
        assert_close(pb.isin(x, known), np.isin(x, known))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype):
    x, y = (rng.normal(size=(2, 5000)) * 10.0 ** rng.integers(-30, 30, (2, 5000))).astype(dtype)
    x[:6], y[:6] = [0, -0.0, np.inf, 3, -3, 6], [2, 2, 2, 0, np.inf, -3]
    found = np.asarray(pb.jit(pb.remainder)(x, y))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, wanted := np.remainder(x, y))
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("shape", [(50, 70), (1501, 1099)])
def test_two_products_of_one_matrix_with_vectors(shape):
    def f(a, x, y):
        return a @ x, y @ a, (a @ x) @ a

    given = rng.normal(size=shape), rng.normal(size=shape[1]), rng.normal(size=shape[0])
    assert_close(pb.jit(f)(*given), f(*given), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("shape", [(300, 300), (500, 70), (70, 500), (600, 250)])
def test_large_and_tall_factorisations(shape):
    q, r = map(np.asarray, pb.linalg.qr(a := rng.normal(size=shape)))
    assert_close((q, r), tuple(np.linalg.qr(a)), rtol=0, atol=1e-9)
    u, s, vh = map(np.asarray, pb.linalg.svd(a, full_matrices=False))
    wanted = a, np.linalg.svdvals(a), np.eye(min(shape))
    assert_close((u * s @ vh, s, u.T @ u), wanted, rtol=0, atol=1e-11)


def test_many_categorical_samples_follow_their_probabilities():
    pb.random.seed(0)
    shares = np.array([0, 0.1, 0, 0.2, 0.7, 0])
    with np.errstate(divide="ignore"):
        counts = np.bincount(pb.random.categorical(np.log(shares), shape=50_000), minlength=6)
    assert not counts[shares == 0].any()
    assert scipy.stats.chisquare(counts[shares > 0], 50_000 * shares[shares > 0]).pvalue > 1e-3


def test_a_few_of_many_are_distinct_and_uniform_in_every_place():
    pb.random.seed(0)
    few = pb.vmap(lambda _: pb.random.choice(32, 4, replace=False))
    drawn = np.asarray(few(pb.zeros(4000)))
    assert (np.diff(np.sort(drawn), axis=1) > 0).all()
    for place in drawn.T:
        assert scipy.stats.chisquare(np.bincount(place, minlength=32)).pvalue > 1e-3


@pytest.mark.parametrize(
    "divisor",
    [3.0, -0.1, 2 - 2.0**-52, 1 + 2.0**-52, 7e59, 1e-61, 1e300, 5e-324, 0.0, np.inf, np.nan],
)
def test_division_by_a_scalar_is_rounded_once(divisor):
    x = rng.normal(size=60_000) * 2.0 ** rng.integers(-60, 60, 60_000)
    with np.errstate(all="ignore"):
        near_ties = (1 + (rng.integers(2**51, size=20_000) + 0.5) * 2.0**-52) * divisor
        x[20_000:40_000] = near_ties
        x[40_000:] = rng.normal(size=20_000) * 2.0 ** np.sort(rng.integers(-1074, 1023, 20_000))
        x[[3, 100, 200, 300, 400]] = 0, -0.0, np.inf, -np.inf, np.nan
        wanted = x / divisor
    found = np.asarray(pb.jit(pb.divide)(x, np.array(divisor)))
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(wanted[wanted == 0]))


def test_the_gradient_of_a_sum_of_products_skips_what_is_masked():
    a, b, kept = rng.normal(size=(30, 20)), rng.normal(size=(20, 40)), np.arange(40) % 3 > 0
    b[4, 0], b[7, 3] = np.inf, np.nan

    def loss(a, b):
        return pb.sum(pb.where(kept, pb.sum(a[:, :, None] * b, 1), 0))

    wanted = np.broadcast_to(b[:, kept].sum(1), a.shape)
    np.testing.assert_allclose(pb.jit(pb.grad(loss))(a, b), wanted, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_vectors_of_integers_divide_exactly(dtype):
    info = np.iinfo(dtype)
    x, y = rng.integers(info.min, info.max, (2, 4000), dtype, endpoint=True)
    x, y = x >> np.sort(rng.integers(info.bits, size=4000)).astype(dtype), y >> info.bits // 3
    y[::2] >>= dtype(info.bits // 2)
    x[:3], y[:3] = [info.min, info.max, 5], np.array([-1, 1, 0]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_close(pb.jit(lambda x, y: (x // y, x % y))(x, y), (x // y, x % y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (9, 50), (3, 101, 97), (130, 260), (260, 49)])
def test_elimination_in_strips(shape, dtype):
    *stack, m, _ = shape
    b, tolerance = rng.normal(size=shape).astype(dtype), 3000 * np.finfo(dtype).eps
    found = pb.jit(pb.linalg.lu)(b)
    np.testing.assert_allclose(found[0] @ found[1] @ found[2], b, atol=tolerance)
    assert np.abs(found[1]).max() == 1
    a = (rng.normal(size=(*stack, m, m)) / m + 2 * np.eye(m)).astype(dtype)
    for lower, trans, unit in np.ndindex(2, 2, 2):
        used = (np.tril if lower else np.triu)(np.where(np.eye(m) * unit, 1, a))
        options = {"lower": bool(lower), "trans": trans, "unit_diagonal": bool(unit)}
        given = np.where(used == 0, np.nan, a)
        x = pb.jit(lambda a, b, x=options: pb.linalg.solve_triangular(a, b, **x))(given, b)
        np.testing.assert_allclose((used.mT if trans else used) @ np.asarray(x), b, atol=tolerance)


def test_a_repeated_row_makes_a_large_matrix_singular():
    a = rng.normal(size=(90, 90))
    a[71] = a[5]
    assert pb.jit(pb.linalg.det)(a).item() == 0


def test_values_and_their_gradient_share_a_decomposition():
    a = rng.normal(size=(20, 20))
    f = pb.value_and_grad(
        lambda a: pb.sum(pb.linalg.svdvals(a) ** 2) + pb.linalg.eigvalsh(a.T @ a)[-1]
    )
    u, s, vh = np.linalg.svd(a)
    wanted = np.sum(a * a) + s[0] ** 2, 2 * a + 2 * s[0] * np.outer(u[:, 0], vh[0])
    assert_close(pb.jit(f)(a), wanted)
    assert str(pb.explain(f, a).graph).count("lapack_") == 2


@pytest.mark.parametrize(
    "f", [lambda xp, x: xp.repeat(x, 2, 1), lambda xp, x: x.reshape(150, 2, 300).mT.reshape(-1)]
)
def test_a_large_reshape_of_scattered_elements_is_compiled_without_jit(f):
    x = np.arange(90_000, dtype="f").reshape(300, 300)
    with pb.profile() as profile:
        np.testing.assert_array_equal(f(pb, pb.asarray(x)), f(np, x))
    assert "copy" in str(profile)

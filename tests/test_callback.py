import collections

import numpy as np
import pytest
import scipy.special
from kernel_cases import close, like, normal

import pullback as pb


def ordered(x):
    return pb.callback(np.sort, like(x), x)


@pytest.fixture(params=[lambda f: f, pb.jit], ids=["eager", "jit"])
def wrap(request, tier):
    return request.param


def test_trees_numbers_and_sizes(wrap):
    def outside(given, label, count):
        assert (type(given["x"]), label) == (np.ndarray, "label")
        pair = collections.namedtuple("Pair", "mean count")(given["x"].mean(0), int(count))
        return {"pair": pair, "none": None, "half": 0.5}

    @wrap
    def f(x):
        pair = [pb.Spec(x.shape[1:]), pb.Spec((), pb.int64)]
        out = {"half": pb.Spec((), pb.float16), "pair": pair, "none": None}
        return pb.callback(outside, out, {"x": x}, "label", x.shape[0])

    for n in (2, 3, 4, 5):
        got = f(pb.asarray(x := normal(n, n + 1)))
        close(got["pair"][0], x.mean(0))
        assert (got["pair"][1].item(), got["half"].item(), got["none"]) == (n, 0.5, None)


def test_named_sizes(tier):
    def f(x):
        return pb.callback(lambda x: np.tile(x, 2), pb.Spec(2 * x.shape[0]), x)

    g = pb.compile(f, pb.Spec("n"))
    for n in (3, 0, 1, 50):
        close(g(normal(n)), np.tile(normal(n), 2), 0)


def test_no_arguments(wrap):
    assert wrap(lambda: pb.callback(lambda: np.arange(2), pb.Spec(2, int)))().tolist() == [0, 1]


def test_loops_and_branches(wrap):
    def never(x):
        return pb.callback(lambda x: 1 // 0, like(x), x)

    @wrap
    def f(xs):
        x, _ = pb.scan(lambda total, x: (ordered(total + x), None), xs[0], xs[1:])
        x = pb.while_loop(lambda x: x[-1] < 50, lambda x: ordered(-2 * x), x)
        return pb.cond(x[-1] > 0, lambda: ordered(-x), lambda: never(x))

    xs = normal(3, 4)
    want = np.sort(np.sort(xs[0] + xs[1]) + xs[2])
    while want[-1] < 50:
        want = np.sort(-2 * want)
    close(f(pb.asarray(xs)), np.sort(-want))


def test_vmap_calls_it_for_each_element(wrap):
    def convolved(a, b):
        return pb.callback(np.convolve, pb.Spec(6), a, b)

    a, b = normal(2, 4), normal(3, 5)
    got = wrap(pb.vmap(pb.vmap(convolved, (None, 1)), (0, None)))(a, b)
    close(got, [[np.convolve(row, column) for column in b.T] for row in a])


def test_derivatives(wrap):
    @pb.custom_jvp
    def bessel(n, x):
        return pb.callback(scipy.special.jv, like(x), n, x)

    bessel.defjvp(
        lambda xs, ts: (
            bessel(*xs),
            (bessel(xs[0] - 1, xs[1]) - bessel(xs[0] + 1, xs[1])) * ts[1] / 2,
        )
    )
    pb.testing.check_grads(wrap(lambda x: bessel(pb.asarray(1), x)), (normal(3, dtype=float),), 2)
    erf = pb.custom_vjp(lambda x: pb.callback(scipy.special.erf, like(x), x))
    erf.defvjp(lambda x: (erf(x), x), lambda x, g: (2 * g * pb.exp(-x * x) / np.pi**0.5,))
    pb.testing.check_grads(wrap(erf), (normal(3, dtype=float),), modes=["rev"])
    with pytest.raises(TypeError, match=r"(?s)callback sort has no derivative.*custom_jvp"):
        pb.grad(lambda x: pb.sum(wrap(ordered)(x)))(pb.ones(2))


def test_the_tape_is_not_dropped_silently():
    with pytest.raises(TypeError, match="no derivative"):
        pb.sum(ordered(pb.ones(2).requires_grad_())).backward()


def test_no_memory_is_shared(wrap):
    kept = []

    def careless(x):
        x += 1
        kept.append(x)
        return x

    f, x = wrap(lambda x: (pb.callback(careless, like(x), x), x * 1)), pb.realize(pb.ones(3))
    first, second = pb.realize(f(x)), pb.realize(f(x + 5))
    assert [array[0] for array in kept] == [2, 7]
    kept[0][:] = kept[1][:] = -1
    assert [y[0].item() for y in (x, *first, *second)] == [1, 2, 1, 7, 6]


def test_it_runs_at_once_outside_transformations():
    shift = 1
    y = pb.callback(lambda x: x + shift, pb.Spec(()), pb.zeros(()))
    shift = 2
    assert y.item() == 1


def test_it_may_use_the_library(wrap):
    inner = pb.jit(lambda x: x * 2)
    f = wrap(lambda x: pb.callback(inner, like(x), x + 1))
    assert f(pb.ones(2)).tolist() == [4, 4]
    close(pb.grad(lambda y: pb.sum(y * f(pb.ones(2))))(pb.ones(2)), [4, 4])


@pytest.mark.parametrize(
    ("f", "kind", "message"),
    [
        (lambda x: x[:1], ValueError, r"returned float32\[1\], but out says float32\[2\]"),
        (lambda x: 0.0, ValueError, r"returned float32\[\]"),
        (lambda x: x.astype(float), TypeError, "returned float64"),
        (lambda x: (x, x), TypeError, r"returned tuple\(\*, \*\)"),
        (lambda x: None, TypeError, "returned None"),
        (lambda x: {}["mine"], KeyError, "mine"),
    ],
)
def test_errors(wrap, f, kind, message):
    with pytest.raises(kind, match=message):
        wrap(lambda x: pb.callback(f, like(x), x))(pb.ones(2)).tolist()
    assert ordered(pb.asarray([2, 1])).tolist() == [1, 2]

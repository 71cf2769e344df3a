"""Compiling once for every shape: plain `jit`, named sizes, and sizes that depend on data."""

import gc
import math
import weakref

import numpy as np
import pytest
from numerics import close, normal, numeric_grad

import pullback as pb
from pullback import nn, optim

F64 = pb.float64


def spec(*shape):
    return pb.Spec(shape, F64)


# Each is written for either namespace, on a matrix whose rows vary.
ON_ANY_SIZE = {
    "mean": lambda xp, x: x - xp.sum(x, axis=0) / (x.shape[0] + 1),
    "reshape": lambda xp, x: xp.reshape(xp.reshape(x, (-1,)), (3, x.shape[0])).T * x,
    "concat": lambda xp, x: xp.concat([x, xp.ones((2, 3)), x[::-1]])[1::2],
    "shift": lambda xp, x: xp.concat([xp.zeros((1, 3)), x])[:-1] + x,
    "differences": lambda xp, x: x[1:] - x[:-1],
    "head": lambda xp, x: x[:3] * 2,
    "tail": lambda xp, x: x[-4:-1:2],
    "halves": lambda xp, x: x[: x.shape[0] // 2] * x[1::2],
    "range": lambda xp, x: x * xp.arange(x.shape[0])[:, None] + xp.sum(xp.arange(2, x.size, 3)),
    "table": lambda xp, x: x + xp.asarray(normal(0, 200, 3))[: x.shape[0]],
    "gram": lambda xp, x: xp.tril(x @ x.T) @ x + xp.sum(x.T @ x),
    "root": lambda xp, x: x * (x.shape[0] + 1) ** -0.5 + 1 / (x.size + 2),
    "sort": lambda xp, x: xp.cumulative_sum(xp.sort(x, axis=0), axis=0),
    "search": lambda xp, x: xp.searchsorted(xp.sort(x[:, 0]), x, side="right"),
}
SIZES = (9, 14, 5, 0, 1, 2, 3, 131, 64)


@pytest.mark.parametrize("f", ON_ANY_SIZE.values(), ids=ON_ANY_SIZE)
def test_every_size_is_right_and_larger_ones_are_free(f):
    def ours(x):
        return f(pb, x)

    for compiled in (pb.jit(ours), pb.compile(ours, spec("n", 3))):
        for n in SIZES:
            close(compiled(normal(n, n, 3)), f(np, normal(n, n, 3)))
        with pb.profile() as p:
            for n in (6, 7, 17, 100, 199):
                close(compiled(normal(n, n, 3)), f(np, normal(n, n, 3)))
        assert p.compilations == 0


# These use a size's value in Python.
AS_INTS = {
    "branch": lambda xp, x: x * 2 if x.shape[0] > 10 else -x,
    "parity": lambda xp, x: x + 1 if x.shape[0] % 2 else x,
    "equal": lambda xp, x: x * (7 if x.shape == (17, 3) else 1),
    "len": lambda xp, x: xp.reshape(x, (len(x), -1) if len(x) else (0, 3)) / (len(x) + 1),
    "sqrt": lambda xp, x: x * math.sqrt(x.shape[0]),
    "numpy": lambda xp, x: x + np.arange(x.shape[0])[:, None],
    "lookup": lambda xp, x: x * {5: 2.0, 17: 3.0}.get(x.shape[0], 1.0),
    "text": lambda xp, x: x * len(f"{x.shape[0]}"),
    "isinstance": lambda xp, x: x * isinstance(x.shape[0], int),
    "min": lambda xp, x: x[: min(x.shape[0], 8)],
    "squeeze": lambda xp, x: xp.squeeze(x),
    "loop": lambda xp, x: sum((x[i] for i in range(x.shape[0] % 4)), xp.zeros(3)),
}


@pytest.mark.parametrize("f", AS_INTS.values(), ids=AS_INTS)
def test_under_plain_jit_sizes_act_as_ints(f):
    jitted = pb.jit(lambda x: f(pb, x))
    for n in (*SIZES, 17, 18):
        close(jitted(normal(n, n, 3)), f(np, normal(n, n, 3)))


@pytest.mark.parametrize("name", ["len", "sqrt", "numpy"])
def test_tracing_again_makes_no_machine_code(name):
    jitted = pb.jit(lambda x: AS_INTS[name](pb, x))
    for n in (20, 30, 25):
        jitted(normal(n, n, 3))
    with pb.profile() as p:
        for n in (2, 7, 64, 1000, 5001):
            close(jitted(normal(n, n, 3)), AS_INTS[name](np, normal(n, n, 3)))
    assert (p.compilations, p.traces) == (0, 5)


def test_sizes_that_leave_a_trace_are_ints():
    seen = []
    f = pb.jit(lambda x: seen.append(x.shape) or x + 1)
    g = pb.jit(lambda x: (x.shape[0], x))
    for n in (4, 5, 6):
        f(pb.ones(n))
        assert type(size := g(pb.ones(n))[0]) is int and size == n
    assert seen == [(4,), (5,)]
    assert pb.ones(seen[1]).tolist() == [1] * 5


def test_sizes_that_were_equal_may_part():
    f = pb.jit(lambda x, y: x + y)
    for n, m in [(3, 3), (4, 4), (5, 1), (1, 6), (7, 7)]:
        close(f(normal(0, n), normal(1, m)), normal(0, n) + normal(1, m))
    with pytest.raises(ValueError, match=r"\(4,\) and \(5,\)"):
        f(pb.ones(4), pb.ones(5))


def language_model():
    pb.random.seed(0)
    params = [pb.random.normal(s, dtype=F64) / 3 for s in [(11, 16), (40, 16), (16, 48), (16, 11)]]
    optimizer = optim.Adam(params, lr=0.01)

    def loss(params, tokens):
        words, places, qkv, out = params
        batch, length = tokens[:, 1:].shape
        x = words[tokens[:, :-1]] + places[:length]
        heads = pb.reshape(nn.layer_norm(x, 16) @ qkv, (batch, length, 3, 2, 8))
        mixed = nn.scaled_dot_product_attention(
            *pb.permute_dims(heads, (2, 0, 3, 1, 4)), is_causal=True
        )
        x = x + pb.reshape(pb.swapaxes(mixed, 1, 2), x.shape)
        return nn.cross_entropy(pb.reshape(x @ out, (-1, 11)), pb.reshape(tokens[:, 1:], (-1,)))

    def step(tokens):
        value, grads = pb.value_and_grad(loss)(params, tokens)
        optimizer.step(grads)
        return value

    return step


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.slow
def test_a_transformer_trains_on_new_lengths_for_free(named):
    step, plain = language_model(), language_model()
    step = pb.compile(step, pb.Spec((3, "length"), pb.int64)) if named else pb.jit(step)
    batches = [np.random.default_rng(n).integers(0, 11, (3, n)) for n in (9, 12, 20, 2, 3, 17, 41)]
    with pb.config(compile="never"):
        expected = [plain(pb.asarray(tokens)).item() for tokens in batches]
    losses = [step(tokens).item() for tokens in batches[: 0 if named else 3]]
    with pb.profile() as p:
        losses += [step(tokens).item() for tokens in batches[len(losses) :]]
    close(np.array(losses), np.array(expected))
    assert (p.traces, p.compilations) == (0, 0)
    with pytest.raises(ValueError, match="length = 42" if named else "broadcast"):
        step(np.zeros((3, 42), int))


def energy(x):
    _, partial = pb.scan(lambda c, row: (pb.sin(c + row), c), pb.mean(x, axis=0), x)
    return pb.sum(partial[::2] ** 2) + pb.sum(pb.cumprod(x, axis=0)) / x.shape[0]


TRANSFORMED = {
    "grad": pb.grad,
    "jvp": lambda f: lambda x: pb.jvp(f, (x,), (x,))[1],
    "vjp": lambda f: lambda x: pb.vjp(f, x)[1](2.0)[0],
    "vmap": lambda f: lambda x: pb.vmap(f)(x[:, None] * x[None]),
    "hessian": pb.hessian,
    "checkpoint": lambda f: pb.grad(pb.checkpoint(f)),
    "jit": lambda f: pb.grad(pb.jit(f)),
    "cond": lambda f: pb.grad(lambda x: pb.cond(x[0, 0] > 0, f, pb.sum, x)),
    "while": lambda f: pb.grad(
        lambda x: pb.while_loop(
            lambda c: c[0] < x.shape[0], lambda c: (c[0] + 2, c[1] + f(x * c[1])), (0, 0.5)
        )[1]
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMED.values(), ids=TRANSFORMED)
def test_named_sizes_go_through_transformations(transform):
    inner = pb.compile(energy, spec("rows", 2))
    with pb.config(compile="never"):
        forms = [transform(inner), pb.compile(transform(inner), spec("n", 2))]
        for n in (1, 4):
            x = pb.asarray(normal(n, n, 2) / 3)
            for form in forms:
                close(form(x), transform(energy)(x))
    x = pb.asarray(normal(0, 5, 2) / 3)
    close(pb.compile(transform(energy), spec("n", 2))(x), transform(energy)(x))


def test_a_call_that_breaks_the_specs_names_the_size():
    f = pb.compile(lambda x, y: pb.reshape(y, (-1, 2)).T @ x, spec("batch", 3), spec("2*batch"))
    assert f(np.ones((4, 3)), np.ones(8)).tolist() == [[4] * 3] * 2
    with pytest.raises(ValueError, match=r"axis 0 of `y` has size 7, .* 2\*batch, where batch = 4"):
        f(np.ones((4, 3)), np.ones(7))
    with pytest.raises(ValueError, match="axis 1 of `x` has size 2"):
        f(np.ones((4, 2)), np.ones(8))
    with pytest.raises(TypeError, match=r"`x` is float32\[4, 3\], not float64\[batch, 3\]"):
        f(pb.ones((4, 3)), np.ones(8))
    with pytest.raises(ValueError, match="no argument's shape gives the size"):
        pb.compile(pb.sum, spec("n*m"))
    with pytest.raises(ValueError, match="is no name"):
        pb.compile(pb.sum, spec("print(1)"))


@pytest.mark.parametrize(
    "use",
    [
        lambda n: n == 3,
        lambda n: n > 3,
        bool,
        range,
        math.sqrt,
        lambda n: {3: 1}.get(n),
        lambda n: n / 2 > 1,
    ],
)
def test_what_cannot_be_decided_raises(use):
    for f in (lambda x: use(x.shape[0]), lambda x: use(x[x > 0].shape[0])):
        with pytest.raises((TypeError, ValueError), match=r"test_shapes\.py"):
            pb.eval_shape(f, spec("n"))


def test_eval_shape_checks_a_model_without_computing():
    model = nn.Sequential(nn.Linear(784, 1 << 20), nn.ReLU(), nn.Linear(1 << 20, 10))
    assert pb.eval_shape(model, pb.Spec(("batch", 784))) == pb.Spec(("batch", 10))
    gradient = pb.eval_shape(pb.grad(lambda m, x: pb.sum(m(x))), model, pb.Spec(("batch", 784)))
    assert gradient[0].weight == pb.Spec((1 << 20, 784))
    with pytest.raises(ValueError, match="batch"):
        pb.eval_shape(model, pb.Spec((784, "batch")))
    with pytest.raises(ValueError, match=r"\(n,\) and \(m,\)"):
        pb.eval_shape(pb.add, spec("n"), spec("m"))
    halved = pb.eval_shape(lambda x: {"y": x[1::2], "z": pb.ravel(x)}, spec("n", "m"))
    assert halved == {"y": spec("n // 2", "m"), "z": spec("m*n")}


FROM_DATA = {
    "mask": lambda xp, x: x[x > 0] * 2,
    "same mask": lambda xp, x: x[x > 0] * xp.sin(x)[x > 0],
    "twice": lambda xp, x: (y := x[x > -1])[y < 1][1:] ** 2,
    "count": lambda xp, x: x * x[x > 0].shape[0] + xp.sum(xp.ones(x[x < 0].shape)),
    "nonzero": lambda xp, x: x[xp.nonzero(x > 0)] + xp.nonzero(x > 0)[1],
    "unique": lambda xp, x: xp.unique_counts(xp.round(x[x > 0])).counts * x[0, 0],
    "bound": lambda xp, x: x[xp.sum(x[0] > 0) - 1 : xp.sum(x[:, 0] > 0)] ** 2,
    "backwards": lambda xp, x: x[xp.sum(x[0] > 0) :: -2],
    "range": lambda xp, x: xp.arange(xp.sum(x > 0)) * x[0, 0],
    "outer": lambda xp, x: (y := x[x[:, 0] > 0]) @ y.T,
    "assigned": lambda xp, x: assigned(x + 0, x > 0, x[x > 0] ** 2),
    "search": lambda xp, x: xp.searchsorted(xp.sort(x[x > 0]), x + 0.01) * x,
}


def assigned(x, index, values):
    x[index] = values
    return x


@pytest.mark.parametrize("f", FROM_DATA.values(), ids=FROM_DATA)
def test_sizes_from_data_take_one_trace(tier, f):
    def loss(x, xp=pb):
        return xp.sum(xp.sin(f(xp, x)))

    both = pb.jit(lambda x: (f(pb, x), pb.grad(loss)(x)))
    with pb.profile() as p:
        for x in (normal(0, 5, 3), normal(1, 5, 3), -abs(normal(2, 5, 3)), abs(normal(3, 5, 3))):
            value, gradient = both(x)
            close(value, f(np, x))
            close(gradient, numeric_grad(lambda x: loss(x, np), x, 1e-5), atol=1e-6)
    assert p.traces == 1


def masked(x):
    return pb.sum(pb.cumsum(x[x > 0]) ** 3)


@pytest.mark.parametrize("name", [name for name in TRANSFORMED if name != "vmap"])
def test_sizes_from_data_go_through_transformations(name):
    def plain(x):
        return pb.sum(pb.where(pb.ravel(x) > 0, pb.cumsum(pb.where(x > 0, x, 0)) ** 3, 0))

    transform, jitted = TRANSFORMED[name], pb.jit(masked)
    with pb.config(compile="never"):
        forms = [pb.jit(transform(masked)), transform(jitted), pb.jit(transform(jitted))]
        for x in (pb.asarray(normal(seed, 3, 2)) for seed in range(3)):
            for form in forms:
                close(form(x), transform(plain)(x))


# These once compared a vector's size, or counted it down, as if it were an int.
ON_VECTORS = {
    "searchsorted": lambda xp, x: xp.searchsorted(xp.sort(x), xp.arange(8.0) / 2),
    "isin": lambda xp, x: xp.isin(xp.arange(-1.0, 5), xp.floor(x), invert=True),
    "interp": lambda xp, x: xp.interp(xp.arange(9.0) / 2, xp.sort(x), x),
    "repeat": lambda xp, x: xp.repeat(x, x.astype(xp.int64)),
    "diff": lambda xp, x: xp.diff(x, 2),
    "trapezoid": lambda xp, x: xp.trapezoid(x),
    "median": lambda xp, x: xp.median(x),
    "nanmax": lambda xp, x: xp.nanmax(x),
    "linspace": lambda xp, x: xp.linspace(0, xp.sum(x), x.shape[0]),
    "array_equal": lambda xp, x: xp.asarray(xp.array_equal(x > 0, xp.arange(3) >= 0)),
    "two masks": lambda xp, x: xp.asarray(xp.array_equal(x[x > 2] > 0, x[x < 1] > 0)),
}


@pytest.mark.parametrize("name", ON_VECTORS)
def test_functions_of_a_vector_take_every_kind_of_size(name):
    def ours(x):
        return ON_VECTORS[name](pb, x)

    with pb.config(compile="never"):
        forms = pb.jit(ours), pb.compile(ours, spec("n")), pb.jit(lambda x: ours(x[x > 0]))
        for n in (5, 8, 3, 1, 2, 33, 0):
            x = np.random.default_rng(n).uniform(0.1, 4, n)
            for form, given in zip(forms, (x, x, np.append(x, -1)), strict=True):
                if n or name not in ("interp", "median", "nanmax"):
                    close(form(given), ON_VECTORS[name](np, x))
                else:
                    with pytest.raises(ValueError, match=name):
                        pb.realize(form(given))


def test_a_symbolic_size_can_be_drawn_from():
    def draws(x):
        return pb.random.permutation(x.shape[0]), pb.random.choice(x.shape[0], 9, p=x)

    with pb.config(compile="never"):
        for form in (pb.jit(draws), pb.compile(draws, spec("n"))):
            for n in (4, 7, 12):
                order, chosen = form(np.eye(n)[n - 2])
                assert sorted(order.tolist()) == list(range(n))
                assert chosen.tolist() == [n - 2] * 9
    with pytest.raises(TypeError, match="permutation: needs an int, or items along an axis"):
        pb.random.permutation(pb.asarray(3))


def test_each_call_of_a_function_finds_its_own_size():
    positive, x = pb.jit(lambda x: x[x > 0]), pb.asarray([1.0, -2.0, 3.0])
    both = lambda x: pb.concat([positive(x), positive(-x)])  # noqa: E731
    assert pb.jit(both)(x).tolist() == [1, 3, 2]
    assert pb.grad(lambda x: pb.sum(both(x) ** 2))(x).tolist() == [2, -4, 6]
    with pytest.raises(ValueError, match="do not broadcast"):
        pb.jit(lambda x: positive(x) + positive(-x))(x)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: pb.max(x[x > 0]), ValueError),
        (lambda x: x[x > 0][0], IndexError),
        (lambda x: assigned(x + 0, x < 0, pb.ones(2)), ValueError),
        (lambda x: pb.vmap(lambda row: pb.sum(row[row > 0]))(x[None]), TypeError),
        (lambda x: pb.scan(lambda c, y: (c, x[x > y]), 0, x)[1], TypeError),
    ],
)
def test_sizes_from_data_raise_where_they_must(tier, f, error):
    with pytest.raises(error):
        pb.realize(pb.jit(f)(-pb.ones(3)))


def test_truncation_by_tolerance_takes_one_trace():
    def loss(m):
        u, s, vh = pb.linalg.truncated_svd(m, rtol=0.05)
        a, b = pb.linalg.low_rank(m, rtol=0.05, max_rank=3)
        return pb.sum(pb.sin((u * s) @ vh)) + pb.sum(pb.cos(a @ b))

    def plain(m):
        u, s, vh = np.linalg.svd(m, full_matrices=False)
        cut = [(u[:, :k] * s[:k]) @ vh[:k] for k in np.minimum(np.sum(s > 0.05 * s[0]), [9, 3])]
        return np.sum(np.sin(cut[0])) + np.sum(np.cos(cut[1]))

    gradient, (u, _, vh) = (
        pb.jit(pb.grad(loss)),
        np.linalg.svd(normal(0, 6, 5), full_matrices=False),
    )
    with pb.profile() as p:
        for decay in (0.02, 0.3, 0.6):
            m = (u * decay ** np.arange(5)) @ vh
            close(gradient(m), numeric_grad(plain, m, 1e-6), atol=1e-6)
    assert p.traces == 1


def growing(carry, x):
    a, b = carry
    wider = pb.concat([a, pb.sin(a[:, :1]) * x], axis=1)
    kept = pb.sum(wider, axis=0) > -1
    return (wider[:, kept], pb.concat([b, pb.cos(b[:1])])[kept]), pb.sum(a @ b)


def by_scan(a, xs):
    (a, b), ys = pb.scan(growing, (a, pb.ones(2, F64)), xs, reverse=True)
    return pb.concat([a @ b, b, ys])


def by_while(a, xs):
    def step(c):
        carry, y = growing(c[1], xs[-1 - c[0]])
        return c[0] + 1, carry, pb.concat([y[None], c[2]])

    start = 0, (a, pb.ones(2, F64)), pb.zeros(0, F64)
    _, (a, b), ys = pb.while_loop(lambda c: c[0] < xs.shape[0], step, start)
    return pb.concat([a @ b, b, ys])


def by_python(a, xs):
    carry, ys = (a, pb.ones(2, F64)), []
    for x in xs[::-1]:
        carry, y = growing(carry, x)
        ys.insert(0, y)
    return pb.concat([carry[0] @ carry[1], carry[1], pb.stack(ys)])


@pytest.mark.parametrize("loop", [by_scan, by_while])
def test_a_carry_may_change_size(loop):
    def derivatives(f, a, xs):
        loss = lambda xs: pb.sum(f(a * xs[0], xs) ** 2)  # noqa: E731
        return [f(a, xs), *pb.jvp(pb.grad(loss), (xs,), (xs,))]

    a, jitted = pb.asarray(abs(normal(0, 3, 2))), pb.jit(lambda a, xs: derivatives(loop, a, xs))
    for xs in (pb.asarray([1.0, -3.0, 2.0, 0.5], F64), pb.asarray([0.7, 1.0, 2.0, 3.0], F64)):
        close(pb.jit(loop)(a, xs), by_python(a, xs))
        with pb.config(compile="never"):
            wanted = derivatives(by_python, a, xs)
            for got in (jitted(a, xs), derivatives(loop, a, xs)):
                for pair in zip(got, wanted, strict=True):
                    close(*pair)


def test_a_growing_carry_under_vmap():
    def doubled(x):
        return pb.scan(lambda c, _: (pb.concat([c, c + 1]), None), x, length=2)[0]

    assert pb.vmap(doubled)(pb.asarray([[0], [5]])).tolist() == [[0, 1, 1, 2], [5, 6, 6, 7]]


def test_old_shapes_are_forgotten():
    f = pb.jit(lambda x: x + 1)
    with pb.config(compile="never"):
        for n in (2, 3, 4):
            f(pb.realize(pb.ones(n)))
        entry = weakref.ref(f._by_types.get(next(reversed(f._by_types._entries))))
        for n in range(5, 400):
            f(pb.realize(pb.ones(n)))
    gc.collect()
    assert entry() is None


def test_a_negated_size_counts_from_the_end():
    def second_half(x):
        return pb.concat([x, 2 * x])[-x.shape[0] :]

    assert pb.eval_shape(second_half, pb.Spec(("n",))).shape == ("n",)
    compiled = pb.compile(second_half, pb.Spec(("n",)))
    with pb.profile() as p:
        assert compiled(pb.arange(3.0)).tolist() == [0, 2, 4]
    assert p.traces == 0
    assert compiled(pb.ones(0)).shape == (0,)


def test_a_compiled_function_takes_the_same_number_again():
    x, shift = pb.realize((pb.ones(3), 5 * pb.ones(())))
    f = pb.compile(lambda x, scale: x * scale + shift, pb.Spec(3), pb.Spec(()))
    for scale in (2.0, 2.0, 2.0, 3, 3, 2.0):
        assert f(x, scale).tolist() == [scale + 5] * 3

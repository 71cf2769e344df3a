"""What a program may hold, in each format and at several sizes, beside the NumPy tier."""

import sys
from pathlib import Path

import numpy as np
import pytest
from formats import OPTIONS, assert_agree, call, run_in_python
from hosts import CallError, export
from shipped import draw

import pullback as pb
from pullback import linalg, nn, optim

each_format = pytest.mark.parametrize("suffix", OPTIONS)
ints = lambda *shape: (np.arange(np.prod(shape)) * 7 % 5).reshape(shape)  # noqa: E731


def positive(a):
    return a @ a.mT + pb.eye(a.shape[-2], dtype=a.dtype)


def collatz(x):
    step = lambda s: (pb.where(s[0] % 2 == 0, s[0] // 2, 3 * s[0] + 1), s[1] + 1)  # noqa: E731
    return pb.vmap(lambda n: pb.while_loop(lambda s: s[0] > 1, step, (n, 0))[1])(
        pb.astype(abs(x) * 20, pb.int64)
    )


def recur(x):
    return pb.sum(pb.scan(lambda h, row: (pb.tanh(h + row), h * 2), x[0], x, reverse=True)[1] ** 2)


def decay(x):
    return (
        pb.integrate.solve_ivp(lambda t, y: -(x[0] ** 2) * y, (0, 1), x, rtol=1e-8).y[:, -1].sum()
    )


def rebuild_svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, (u * s[..., None, :]) @ vh, u.mT @ u


def overwrite(x):
    x[::2] = x[::2] * 2
    return x, x, pb.sum(x), 3


def attend(x):
    heads = pb.reshape(x, (1, 2, -1, 4))
    return pb.sum(nn.scaled_dot_product_attention(heads, heads, heads, is_causal=True) ** 2)


def convolve(x):
    weight = pb.reshape(pb.sin(pb.arange(36.0)), (4, 1, 3, 3))
    y = nn.conv2d(x, weight, stride=2, padding=1, groups=2)
    return pb.sum(nn.max_pool2d(y, 3, 2, 1) ** 2) + pb.sum(nn.adaptive_avg_pool2d(y, 1))


# A function, the shape of its argument, and that argument's type.
CASES = {
    "selection": (lambda x: (x[x > 0] * 2, pb.sum(x[x < 0]), pb.nonzero(x > 9)[0]), ("n",), "f4"),
    "rows": (lambda x: pb.sort(x[x[:, 0] > 0], axis=0, descending=True).T, ("n", 3), "f8"),
    "selected gradient": (pb.grad(lambda x: pb.sum(x[x > 0] ** 3)), ("n",), "f8"),
    "unique": (lambda x: pb.unique_counts(pb.round(x)), ("n",), "f4"),
    "while": (collatz, ("n",), "f4"),
    "scan": (pb.grad(recur), ("n", 5), "f8"),
    "branch": (lambda x: pb.cond(x[0] > 0, lambda: pb.cumsum(x), lambda: -x[::-1]), ("n",), "f4"),
    "ode": (pb.grad(decay), (3,), "f8"),
    "cg": (
        lambda x: linalg.cg(lambda v: 3 * v - pb.roll(v, 1) - pb.roll(v, -1), x, rtol=1e-14),
        ("n",),
        "f8",
    ),
    "fft": (lambda x: (pb.fft.rfft(x), pb.fft.irfft(pb.fft.rfft(x) ** 2)), ("n", 60), "f8"),
    "fft of any length": (
        lambda x: (pb.fft.fft2(x, norm="ortho"), pb.fft.ifft(x, axis=0)),
        ("n", 6),
        "f8",
    ),
    "a spectral gradient": (
        pb.grad(lambda x: pb.sum(pb.fft.irfft(pb.fft.rfft(x) ** 2, x.shape[0]) ** 3)),
        ("n",),
        "f4",
    ),
    "fft of columns": (lambda x: abs(pb.fft.fft(x, axis=0)), (67, "n"), "f4"),
    "stack": (
        lambda a: (
            linalg.inv(positive(a)),
            linalg.cholesky(positive(a)),
            linalg.det(a),
            *linalg.qr(a),
        ),
        ("n", 3, 3),
        "f8",
    ),
    "eigh": (
        pb.grad(lambda a: pb.sum(linalg.eigh(positive(a))[1][..., 0] ** 3)),
        ("n", 4, 4),
        "f8",
    ),
    "svd": (lambda a: (*rebuild_svd(a), *rebuild_svd(a.mT * [1, 1, 0, 0, 0])), ("n", 5, 3), "f8"),
    "least squares": (lambda a: linalg.lstsq(a[:, :3], a[:, 3])[0], (200, 4), "f8"),
    "named side": (lambda a: linalg.solve(positive(a), a), ("n", "n"), "f8"),
    "large": (
        lambda a: (linalg.svdvals(a), linalg.eigvalsh(positive(a)), linalg.qr(a)[1]),
        (70, 66),
        "f8",
    ),
    "aliases": (overwrite, ("n",), "f4"),
    "attention": (pb.grad(attend), ("n", 8), "f4"),
    "convolution": (pb.value_and_grad(convolve), (1, 2, "n", "m"), "f4"),
    "top": (lambda x: (*pb.topk(x, 2), pb.argmax(x, axis=0), pb.median(x)), ("n", 40), "f4"),
    "thin products": (lambda x: (x.T @ x, x @ x[0], x[:, 0] @ x), ("n", 700), "f4"),
    "nothing inside": (lambda x: (pb.diff(x), pb.sum(x[1:-1])), ("n",), "f4"),
    "a choice of method": (lambda x: pb.convolve(x, x[::2]), ("n",), "f8"),
    "adaptive": (lambda x: nn.adaptive_max_pool2d(x, 3), (1, 2, "n", "m"), "f4"),
    "structured": (lambda x: pb.diag(x), ("n",), "f4"),
}


@each_format
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_at_several_sizes(tmp_path, name, suffix):
    f, shape, dtype = CASES[name]
    run = export(tmp_path / f"case.{suffix}", f, pb.Spec(shape, dtype), **OPTIONS[suffix])
    for n in (1, 2, 19, 90) if "n" in shape else (0,):
        x = draw(*({"n": n, "m": n + 3}.get(size, size) for size in shape), dtype=dtype)
        with pb.config(compile="never"):
            want = run_in_python(f, [x])
        assert_agree(call(run, [x]), want, 1e5 if dtype == "f8" else 256, f"n = {n}")


@each_format
def test_a_bad_index_is_an_error_with_its_line(tmp_path, suffix):
    def look_up(table, index):
        return table[index]

    run = export(tmp_path / f"f.{suffix}", look_up, pb.Spec(("n",)), pb.Spec((2,), pb.int64))
    line = look_up.__code__.co_firstlineno + 1
    for index in (-12, 11, -(2**63)):
        numbers = (
            r"\? is out of bounds for size n"
            if suffix == "onnx"
            else f"{index} is out of bounds for size 11"
        )
        with pytest.raises(CallError, match=f"index {numbers}, at test_programs.py:{line}"):
            run(draw(11), np.array([0, index]))
    np.testing.assert_array_equal(run(draw(11), np.array([-11, 10]))[0], draw(11)[[0, 10]])


@each_format
def test_an_error_that_no_result_needs_is_still_raised(tmp_path, suffix):
    @pb.script
    def root(x):
        if x < 0:
            raise ValueError("it is {negative}")
        return x * 2

    run = export(tmp_path / f"f.{suffix}", root, pb.Spec(()))
    assert run(np.array(2, "f4"))[0] == 4
    with pytest.raises(CallError, match=r"it is \{negative\}"):
        run(np.array(-1, "f4"))


@each_format
def test_a_size_that_the_trace_excludes_is_an_error(tmp_path, suffix):
    table = pb.arange(100.0)
    run = export(tmp_path / f"f.{suffix}", lambda x: x + table[: x.shape[0]], pb.Spec(("n",)))
    assert run(np.ones(100, "f4"))[0][-1] == 100
    with pytest.raises(CallError, match="the program needs n <= 100"):
        run(np.ones(101, "f4"))


@pytest.mark.parametrize("suffix", ["wasm", "onnx"])
def test_shapes_that_share_a_name_are_compared(tmp_path, suffix):
    specs = pb.Spec(("2*n + 1",)), pb.Spec(("n",))
    run = export(tmp_path / f"f.{suffix}", lambda x, y: x[1::2] * y, *specs)
    np.testing.assert_array_equal(run(draw(7), draw(3))[0], draw(7)[1::2] * draw(3))
    with pytest.raises(CallError, match="x"):
        run(draw(7), draw(1))


@each_format
def test_a_degenerate_derivative_is_an_error(tmp_path, suffix):
    f = pb.grad(lambda a: pb.sum(linalg.eigh(a)[1] ** 4))
    with pytest.raises(CallError, match="degenerate"):
        export(tmp_path / f"f.{suffix}", f, pb.Spec((3, 3)))(np.eye(3, dtype="f4"))


@pytest.mark.parametrize("suffix", ["a", "wasm"])
def test_a_failed_call_leaves_the_state(tmp_path, suffix):
    counts = pb.zeros(5, pb.int64)

    def count(x):
        counts[...] += x
        return counts[counts[0]], pb.copy(counts)

    run = export(tmp_path / f"f.{suffix}", count, pb.Spec((), pb.int64))
    assert run(np.array(3))[1].tolist() == [3] * 5
    with pytest.raises(CallError, match="index 6 is out of bounds for size 5"):
        run(np.array(3))
    assert run(np.array(1))[1].tolist() == [4] * 5
    assert counts.tolist() == [0] * 5


@pytest.mark.parametrize("suffix", ["a", "wasm"])
@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad])
def test_a_functional_step_with_samples(tmp_path, suffix, kind):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 1))
    optimizer = kind(model, lr=0.1, **{"momentum": 0.9} if kind is optim.SGD else {})

    def step(tokens):
        noise = pb.random.normal((tokens.shape[0], 1))
        value, grads = pb.value_and_grad(lambda m: pb.mean((m(tokens) - noise) ** 2))(model)
        optimizer.step(grads)
        return value

    run = export(tmp_path / f"f.{suffix}", step, pb.Spec(("n",), pb.int64), **OPTIONS[suffix])
    for n in (4, 9, 4):
        assert_agree(call(run, [ints(n)]), run_in_python(step, [ints(n)]), 1024)


@pytest.mark.parametrize("suffix", ["a", "wasm"])
def test_an_attribute_that_each_call_replaces_is_state(tmp_path, suffix):
    class Average(nn.Module):
        def __init__(self):
            self.mean = pb.ones(3)

        def forward(self, x):
            self.mean = (self.mean + x) / 2
            return self.mean

    run = export(tmp_path / f"f.{suffix}", Average(), pb.Spec((3,)))
    assert [run(np.full(3, 5, "f4"))[0][0] for _ in range(2)] == [3, 4]


@each_format
def test_external_weights(tmp_path, suffix):
    layer, x = nn.Linear(300, 200), draw(3, 300)
    run = export(
        path := tmp_path / f"f.{suffix}", layer, pb.Spec(("n", 300)), external_weights=True
    )
    assert path.stat().st_size < 60_000 < max(x.stat().st_size for x in tmp_path.iterdir())
    assert_agree(call(run, [x]), run_in_python(layer.requires_grad_(False), [x]))


@each_format
def test_random_programs(suffix):
    """`make fuzz-export ARGS="--export FORMAT"` runs many more."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "fuzz"))
    from exported import ExportedScript, ExportedTrial

    once_failed = 1296, 1307, 1308, 1388, 1877, 2039, 2814
    trials = [
        *(ExportedTrial(x, suffix) for x in (*range(33), *once_failed)),
        *(ExportedScript(x, suffix) for x in range(1, 9)),
    ]
    assert sum(trial.run() in ("equal", "close") for trial in trials) >= 40

"""Loops beside JAX's, and scripts beside C. It needs JAX and a C compiler.

    python benchmarks/loops.py [NAME ...]

Everything is in float64. A time is the best of the calls in half a second, and answers must agree.
Aims: level with JAX, 1.5x JAX for loops of FFTs, and 0.67x C.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

import pullback as pb

jax.config.update("jax_enable_x64", True)
OURS = SimpleNamespace(xp=pb, lax=pb, jit=pb.jit, grad=pb.grad, vmap=pb.vmap)
JAX = SimpleNamespace(xp=jax.numpy, lax=jax.lax, jit=jax.jit, grad=jax.grad, vmap=jax.vmap)
BESIDE_JAX: dict[str, Callable[[Any], Any]] = {}
BESIDE_C: dict[str, tuple[Any, str, tuple[Any, ...]]] = {}


def uniform(*shape: int) -> Any:
    return np.random.default_rng(len(shape)).uniform(0.1, 0.9, shape)


def beside_jax(f: Callable[[Any], Any]) -> None:
    """`f(lib)` gives a function, and then its arguments."""
    BESIDE_JAX[f.__name__] = f


@beside_jax
def scalar_while(lib: Any) -> Any:
    def run(x: Any) -> Any:
        def step(state: Any) -> Any:
            return state[0] + 1, 0.999 * state[1] + 0.1 / (1 + state[1] * state[1])

        return lib.lax.while_loop(lambda state: state[0] < 200_000, step, (0, x))[1]

    return run, uniform()


@beside_jax
def matrix_carry(lib: Any) -> Any:
    def run(start: Any, steps: Any) -> Any:
        return lib.lax.scan(lambda c, m: (0.3 * c @ m + m, None), start, steps)[0]

    return run, uniform(3, 3), uniform(20_000, 3, 3)


@beside_jax
def split_step(lib: Any) -> Any:
    """The nonlinear Schrödinger equation."""

    def run(start: Any, phases: Any) -> Any:
        xp, turn = lib.xp, lib.xp.exp(1j * phases)

        def step(_: Any, wave: Any) -> Any:
            return xp.fft.ifft(turn * xp.fft.fft(wave * (1 + 1e-4j * (wave * xp.conj(wave)).real)))

        return xp.abs(lib.lax.fori_loop(0, 1000, step, start + 0j)) + 1

    return run, uniform(1024), 0.01 * uniform(1024)


@beside_jax
def vorticity(lib: Any) -> Any:
    """Navier-Stokes on a torus, by the pseudospectral method."""

    def run(start: Any) -> Any:
        fft, rows, columns = lib.xp.fft, np.fft.fftfreq(128)[:, None], np.fft.rfftfreq(128)
        inverse = 1 / (1e-3 + rows**2 + columns**2)

        def step(_: Any, w: Any) -> Any:
            u, v, wx, wy = (
                fft.irfft2(1j * k * x) for x in (w * inverse, w) for k in (rows, columns)
            )
            return w - 1e-3 * fft.rfft2(v * wx - u * wy)

        return fft.irfft2(lib.lax.fori_loop(0, 100, step, fft.rfft2(start)))

    return run, uniform(128, 128)


@beside_jax
def thomas(lib: Any) -> Any:
    def eliminate(last: Any, row: Any) -> Any:
        pivot = row[1] + 2 - row[0] * last[0]
        new = row[2] / pivot, (row[3] - row[0] * last[1]) / pivot
        return new, new

    def substitute(x: Any, row: Any) -> Any:
        return (row[1] - row[0] * x,) * 2

    def run(rows: Any) -> Any:
        zero = 0 * rows[0, 0]
        upper = lib.lax.scan(eliminate, (zero, zero), tuple(rows[at] for at in range(4)))[1]
        return lib.lax.scan(substitute, zero, upper, reverse=True)[1]

    return run, uniform(4, 100_000)


def _update_rows(lib: Any, term: Any) -> Any:
    """Nested loops that update a row under a mask, as JAX's users write triangles."""

    def run(c: Any, a: Any, b: Any) -> Any:
        def do_row(i: Any, c: Any) -> Any:
            def add(k: Any, c: Any) -> Any:
                kept = lib.xp.arange(len(c)) <= i
                return c.at[i, :].set(lib.xp.where(kept, c[i, :] + term(a, b, i, k), c[i, :]))

            return lib.lax.fori_loop(0, a.shape[1], add, c)

        return lib.lax.fori_loop(0, len(c), do_row, c)

    return run, uniform(200, 200), uniform(200, 150), 1 - uniform(200, 150)


@beside_jax
def rank_k_update(lib: Any) -> Any:
    return _update_rows(lib, lambda a, _, i, k: a[i, k] * a[:, k])


@beside_jax
def rank_2k_update(lib: Any) -> Any:
    return _update_rows(lib, lambda a, b, i, k: a[:, k] * b[i, k] + b[:, k] * a[i, k])


@beside_jax
def symmetric_product(lib: Any) -> Any:
    def run(c: Any, a: Any, b: Any) -> Any:
        def do_row(i: Any, c: Any) -> Any:
            row = lib.xp.where(lib.xp.arange(len(a)) < i, a[i], 0)

            def add(j: Any, c: Any) -> Any:
                return c.at[:, j].add(b[i, j] * row).at[i, j].add(b[:, j] @ row)

            return lib.lax.fori_loop(0, c.shape[1], add, c)

        return lib.lax.fori_loop(0, len(c), do_row, c)

    return run, uniform(120, 150), uniform(120, 120), 1 - uniform(120, 150)


@beside_jax
def sweep_grad(lib: Any) -> Any:
    def loss(u: Any) -> Any:
        def step(i: Any, u: Any) -> Any:
            return u.at[i].set(0.5 * (u[i - 1] * u[i] + u[i + 1]))

        return lib.xp.sum(lib.lax.fori_loop(1, len(u) - 1, step, u) ** 2)

    return lib.grad(loss), uniform(8000)


def _fill(lib: Any, write: Any = lambda table, i, row: table.at[i].set(row)) -> Any:
    def run(x: Any) -> Any:
        def step(i: Any, table: Any) -> Any:
            return write(table, i, 0.5 * table[i - 1] * x + x)

        return lib.lax.fori_loop(1, 2000, step, lib.xp.zeros((2000, 100), x.dtype))

    return run


@beside_jax
def table(lib: Any) -> Any:
    return _fill(lib), uniform(100)


@beside_jax
def table_cond(lib: Any) -> Any:
    def write(table: Any, i: Any, row: Any) -> Any:
        return lib.lax.cond(row[0] > 0, lambda: table.at[i].set(row), lambda: table)

    return _fill(lib, write), uniform(100)


@beside_jax
def table_where(lib: Any) -> Any:
    return _fill(lib, lambda t, i, row: lib.xp.where(row[0] > 0, t.at[i].set(row), t)), uniform(100)


@beside_jax
def table_vmap(lib: Any) -> Any:
    return lib.vmap(_fill(lib)), uniform(4, 100)


@beside_jax
def table_grad(lib: Any) -> Any:
    return lib.grad(lambda x: lib.xp.sum(_fill(lib)(x) ** 2)), uniform(100)


def _climb(lib: Any, x: Any, is_masked: bool = False) -> Any:
    def step(y: Any) -> Any:
        return y + 0.1 * x / (1 + 0.1 * y)

    if is_masked:  # with enough steps for the slowest element
        return lib.lax.fori_loop(0, 3900, lambda _, y: lib.xp.where(y < 20, step(y), y), x)
    return lib.lax.while_loop(lambda y: y < 20, step, x)


@beside_jax
def batched_while_grad(lib: Any) -> Any:
    """JAX cannot reverse a `while`, so it masks a loop of fixed length."""
    return lib.vmap(lib.grad(lambda x: _climb(lib, x, lib is JAX))), np.linspace(0.105, 0.9, 64)


@beside_jax
def batched_while_forward(lib: Any) -> Any:
    """The same derivatives, for which one scalar makes forward mode enough."""
    derivative = jax.jacfwd if lib is JAX else pb.jacfwd
    return lib.vmap(derivative(lambda x: _climb(lib, x))), np.linspace(0.105, 0.9, 64)


@beside_jax
def moving_window(lib: Any) -> Any:
    def run(x: Any, w: Any) -> Any:
        def step(i: Any, total: Any) -> Any:
            pair = jax.lax.dynamic_slice(x, (i,), (2,)) if lib is JAX else x[i : i + 2]
            return 0.5 * total + w @ pair

        return lib.lax.fori_loop(0, len(x) - 1, step, 0 * w[0])

    return run, uniform(100_000), uniform(2, 2)


def beside_c(code: str, *arguments: Any) -> Callable[[Any], Any]:
    """`code` is the same function in C. It sees `a`, `b`, and their lengths `n` and `m`."""
    return lambda f: BESIDE_C.setdefault(f.__name__, (f, code, arguments))


@beside_c(
    """double x = a[0];
    for (long i = 0; i < 200000; i++) x = b[0] * x + 0.1 / (1 + x * x);
    return x;""",
    uniform(1),
    uniform(1),
)
def recurrence(a: Any, b: Any) -> Any:
    x = a[0]
    for _ in range(200_000):
        x = b[0] * x + 0.1 / (1 + x * x)
    return x


@beside_c(
    "for (long i = 1; i < n; i++) a[i] = b[i] * a[i - 1] + a[i]; return a[n - 1];",
    uniform(200_000),
    uniform(200_000),
)
def filtering(a: Any, b: Any) -> Any:
    for i in range(1, len(a)):
        a[i] = b[i] * a[i - 1] + a[i]
    return a[-1]


@beside_c(
    """long total = 0;
    for (long start = 1; start < 20000; start++)
        for (long k = start; k != 1; total++) k = k % 2 == 0 ? k / 2 : 3 * k + 1;
    return total;""",
    uniform(1),
    uniform(1),
)
def collatz(a: Any, b: Any) -> Any:
    total = 0
    for start in range(1, 20_000):
        k = start
        while k != 1:
            k = k // 2 if k % 2 == 0 else 3 * k + 1
            total += 1
    return total


@beside_c(
    """static double t[1001][1001];
    for (long i = 0; i <= n; i++) for (long j = 0; j <= m; j++) t[i][j] = 1e300;
    t[0][0] = 0;
    for (long i = 1; i <= n; i++) for (long j = 1; j <= m; j++) {
        double best = t[i - 1][j - 1] < t[i - 1][j] ? t[i - 1][j - 1] : t[i - 1][j];
        t[i][j] = __builtin_fabs(a[i - 1] - b[j - 1]) + (t[i][j - 1] < best ? t[i][j - 1] : best);
    }
    return t[n][m];""",
    uniform(1000),
    1 - uniform(1000),
)
def time_warping(a: Any, b: Any) -> Any:
    t = np.full((len(a) + 1, len(b) + 1), 1e300)
    t[0, 0] = 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            t[i, j] = abs(a[i - 1] - b[j - 1]) + min(t[i - 1, j], t[i - 1, j - 1], t[i, j - 1])
    return t[-1, -1]


@beside_c(
    """static long t[1001][1001];
    for (long i = 0; i <= n; i++) for (long j = 0; j <= m; j++) t[i][j] = 0;
    for (long i = 1; i <= n; i++) for (long j = 1; j <= m; j++)
        if (a[i - 1] == b[j - 1]) t[i][j] = t[i - 1][j - 1] + 1;
        else t[i][j] = t[i - 1][j] > t[i][j - 1] ? t[i - 1][j] : t[i][j - 1];
    return t[n][m];""",
    np.floor(5 * uniform(1000)),
    np.floor(5 * uniform(1000))[::-1].copy(),
)
def common_subsequence(a: Any, b: Any) -> Any:
    t = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                t[i, j] = t[i - 1, j - 1] + 1
            else:
                t[i, j] = max(t[i - 1, j], t[i, j - 1])
    return t[-1, -1]


@beside_c(
    """for (int s = 0; s < 10; s++)
    for (long i = 1; i < n - 1; i++) for (long j = 1; j < n - 1; j++) {
        double *u = a + i * n + j;
        *u = 0.25 * (u[-n] + u[n] + u[-1] + u[1] - b[i * n + j]);
    }
    return a[n * n / 2 + n / 2];""",
    uniform(300, 300),
    1 - uniform(300, 300),
)
def gauss_seidel(a: Any, b: Any) -> Any:
    n = len(a)
    for _ in range(10):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                a[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1] - b[i, j])
    return a[n // 2, n // 2]


def find_best(f: Any, arguments: Any, copy: Any, finish: Any) -> tuple[float, Any]:
    times: list[float] = []
    while sum(times[1:]) < 0.5 and len(times) < 200:
        given, start = [copy(x) for x in arguments], time.perf_counter()
        result = f(*given)
        finish(result)
        times.append(time.perf_counter() - start)
    return min(times), result


def compile_c(code: str) -> Callable[[Any, Any], float]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "f.c"), Path(folder, "f.so")
        source.write_text(f"double f(double *a, double *b, long n, long m) {{ {code} }}")
        flags = ["-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        f = ctypes.CDLL(str(library)).f
    f.restype, f.argtypes = ctypes.c_double, [ctypes.c_void_p] * 2 + [ctypes.c_long] * 2
    return lambda a, b: f(a.ctypes.data, b.ctypes.data, len(a), len(b))


def compare(name: str) -> None:
    if name in BESIDE_C:
        plain, code, arguments = BESIDE_C[name]
        peer, ours, theirs = (
            "C",
            pb.script(plain),
            find_best(compile_c(code), arguments, np.copy, id),
        )
    else:
        (f, *arguments), (g, *_) = BESIDE_JAX[name](OURS), BESIDE_JAX[name](JAX)
        peer, ours = "JAX", pb.jit(f)
        theirs = find_best(
            jax.jit(g),
            arguments,
            lambda x: jax.device_put(x).block_until_ready(),
            jax.block_until_ready,
        )
    seconds, result = find_best(ours, arguments, lambda x: pb.realize(pb.array(x)), pb.realize)
    np.testing.assert_allclose(result, theirs[1], 1e-8)
    print(
        f"{name:22}{seconds * 1e3:10.3f}{theirs[0] * 1e3:10.3f}{theirs[0] / seconds:9.2f}  {peer}"
    )


if __name__ == "__main__":
    print(f"{'':22}  ours, ms  peer, ms    ratio")
    for workload in sys.argv[1:] or [*BESIDE_JAX, *BESIDE_C]:
        compare(workload)

"""Gradients through solvers: `cg` beside JAX's, and ensembles of ODEs beside diffrax.

Both sides have float64, the same tolerances, and methods of the same order.
Aims: 2x JAX, and 3x diffrax.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

WORKLOADS: dict[str, Callable[[Any, float], Any]] = {}


def workload(f: Callable[[Any, float], Any]) -> None:
    """`f(lib, scale)` gives a scalar function, and its argument."""
    WORKLOADS[f.__name__] = f


def load_pullback() -> Any:
    import pullback as pb

    def integrate(f: Any, times: Any, y0: Any, is_stiff: bool, **tolerances: float) -> Any:
        method = "Radau" if is_stiff else "RK45"
        return pb.integrate.solve_ivp(f, (0, times[-1]), y0, method, times, **tolerances).y.T

    def cg(a: Any, b: Any) -> Any:
        return pb.linalg.cg(a, b, rtol=1e-8)

    return SimpleNamespace(xp=pb, transforms=pb, cg=cg, integrate=integrate)


def load_jax() -> Any:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)

    def integrate(f: Any, times: Any, y0: Any, is_stiff: bool, **tolerances: float) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: f(t, y)),
            diffrax.Kvaerno5() if is_stiff else diffrax.Dopri5(),
            0.0,
            times[-1],
            None,
            jax.numpy.asarray(y0),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(**tolerances),
        ).ys

    def cg(a: Any, b: Any) -> Any:
        return jax.scipy.sparse.linalg.cg(a, b, tol=1e-8)[0]

    return SimpleNamespace(xp=jax.numpy, transforms=jax, cg=cg, integrate=integrate)


def _diffuse(lib: Any, side: int) -> Any:
    """Heat flows through a plate whose conductivity varies, with its edges held at zero."""
    xp = lib.xp

    def warmth(k: Any) -> Any:
        def apply(u: Any) -> Any:
            u = xp.pad(u, 1)
            down, across = (
                k[0, :, 1:] * (u[1:] - u[:-1])[:, 1:-1],
                k[1, 1:] * (u[:, 1:] - u[:, :-1])[1:-1],
            )
            return down[:-1] - down[1:] + across[:, :-1] - across[:, 1:]

        return xp.mean(lib.cg(apply, xp.ones((side, side), dtype=k.dtype)) ** 2)

    return warmth, np.random.default_rng(0).uniform(0.5, 2, (2, side + 1, side + 1))


@workload
def cg_small_grid(lib: Any, scale: float) -> Any:
    return _diffuse(lib, round(48 * scale))


@workload
def cg_large_grid(lib: Any, scale: float) -> Any:
    return _diffuse(lib, round(256 * scale))


@workload
def cg_kernel_matrix(lib: Any, scale: float) -> Any:
    points = np.linspace(0, 10, round(1000 * scale))

    def fit(p: Any) -> Any:
        x = lib.xp.asarray(points)
        kernel = lib.xp.exp(-p[0] * (x[:, None] - x) ** 2)
        return lib.xp.sum(lib.cg(lambda v: kernel @ v + p[1] * v, lib.xp.sin(x)) ** 3)

    return fit, np.array([4.0, 0.5])


def _ensemble(lib: Any, solve: Any, rates: Any, count: int) -> Any:
    spread = np.random.default_rng(0).uniform(0.7, 1.3, (count, len(rates)))
    return lambda k: lib.xp.sum(lib.transforms.vmap(solve)(k) ** 2), spread * rates


@workload
def predators(lib: Any, scale: float) -> Any:
    def solve(k: Any) -> Any:
        def slope(t: Any, y: Any) -> Any:
            return lib.xp.stack([y[0] * (k[0] - k[1] * y[1]), y[1] * (k[2] * y[0] - k[3])])

        times = np.linspace(0.5, 10, 20)
        return lib.integrate(slope, times, np.array([1.0, 1.0]), False, rtol=1e-6, atol=1e-8)

    return _ensemble(lib, solve, [1.5, 1, 1, 3], round(256 * scale))


@workload
def lorenz96(lib: Any, scale: float) -> Any:
    def solve(k: Any) -> Any:
        def slope(t: Any, y: Any) -> Any:
            return (lib.xp.roll(y, -1) - lib.xp.roll(y, 2)) * lib.xp.roll(y, 1) - k[0] * y + k[1]

        times, y0 = np.linspace(0.2, 2, 10), np.sin(np.arange(40.0))
        return lib.integrate(slope, times, y0, False, rtol=1e-6, atol=1e-8)

    return _ensemble(lib, solve, [1, 5], round(64 * scale))


@workload
def robertson(lib: Any, scale: float) -> Any:
    def solve(k: Any) -> Any:
        def slope(t: Any, y: Any) -> Any:
            a, b, c = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
            return lib.xp.stack([c - a, a - b - c, b])

        times = np.logspace(-3, 3, 10)
        return lib.integrate(slope, times, np.array([1.0, 0, 0]), True, rtol=1e-6, atol=1e-9)

    return _ensemble(lib, solve, [0.04, 3e7, 1e4], round(64 * scale))


@workload
def van_der_pol(lib: Any, scale: float) -> Any:
    def solve(k: Any) -> Any:
        def slope(t: Any, y: Any) -> Any:
            return lib.xp.stack([y[1], k[0] * (1 - y[0] * y[0]) * y[1] - y[0]])

        times = np.array([10.0, 20, 30, 40, 120])
        return lib.integrate(slope, times, np.array([2.0, 0]), True, rtol=1e-6, atol=1e-8)

    return _ensemble(lib, solve, [100.0], round(64 * scale))


def measure(lib: Any, name: str, scale: float) -> tuple[float, float, list[float]]:
    """The seconds of the first call and of the best later one, and the gradient."""
    f, argument = WORKLOADS[name](lib, scale)
    gradient, times = lib.transforms.jit(lib.transforms.grad(f)), list[float]()
    while len(times) < 4 or sum(times[1:]) < 0.5:
        given, start = lib.xp.asarray(argument), time.perf_counter()
        result = np.asarray(gradient(given))
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:]), (result * argument).ravel().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        lib = load_jax() if options.child == "jax" else load_pullback()
        print(json.dumps([measure(lib, name, options.scale) for name in options.names]))
        return
    commands = ([sys.executable, *sys.argv, "--child", name] for name in ("jax", "pullback"))
    found = (json.loads(subprocess.check_output(command)) for command in commands)
    for name, theirs, ours in zip(options.names, *found, strict=True):
        error = np.linalg.norm(np.subtract(ours[2], theirs[2])) / np.linalg.norm(theirs[2])
        print(
            f"{name:17} peer {theirs[1] * 1e3:8.2f} ms, ours {ours[1] * 1e3:8.2f}: "
            f"{theirs[1] / ours[1]:5.2f}x; first calls {theirs[0]:.1f} and {ours[0]:.1f} s; "
            f"the gradients differ by {error:.0e}"
        )


if __name__ == "__main__":
    main()

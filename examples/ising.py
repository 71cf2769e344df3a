"""The thermodynamics of the square-lattice Ising model, by differentiating a tensor network.

The tensor renormalisation group gives ln Z, through 40 truncated decompositions whose spectra
are degenerate. Its derivatives give the energy, the specific heat and the magnetisation, which
are printed and plotted beside the exact solution of Onsager and Yang. The method is that of
Liao, Liu, Wang and Xiang, "Differentiable programming tensor networks" (2019).
"""

import argparse
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.special import ellipe, ellipkm1

import pullback as pb

NAMES = "energy", "specific heat", "squared magnetisation"


def site_tensor(beta: pb.Tensor, field: pb.Tensor) -> pb.Tensor:
    """One spin, summed out, with half of each of its four bonds: up, left, down and right."""
    spin = pb.asarray([1.0, -1.0], dtype=pb.float64)
    half = pb.stack([pb.sqrt(pb.cosh(beta)) * spin**2, pb.sqrt(pb.sinh(beta)) * spin], axis=1)
    return pb.einsum("s,su,sl,sd,sr->uldr", pb.exp(field * spin), half, half, half, half)


def coarser(t: pb.Tensor, bond: int, split: Callable) -> pb.Tensor:
    """Cut the sites along alternate diagonals, and join the four halves round a plaquette."""
    n = t.shape[0]
    a, c = split(pb.permute_dims(t, (2, 1, 0, 3)).reshape(n * n, n * n), max_rank=bond)
    b, d = split(pb.permute_dims(t, (3, 2, 1, 0)).reshape(n * n, n * n), max_rank=bond)
    halves = (x.reshape(n, n, -1) for x in (a, b, c.mT, d.mT))
    return pb.einsum("war,abu,bgl,gwd->ruld", *halves)


def log_partition(
    beta: pb.Tensor, field: pb.Tensor, bond: int, steps: int, split: Callable = pb.linalg.low_rank
) -> pb.Tensor:
    """ln Z per site, on 2**steps sites. The field multiplies the spins in the exponent."""

    def step(state: tuple, weight: pb.Tensor) -> tuple:
        t, total = state
        size = pb.stop_gradient(pb.max(pb.abs(t)))  # any number would do, since it cancels
        return (coarser(t / size, bond, split), total + weight * pb.log(size)), None

    state = site_tensor(beta, field), pb.zeros_like(beta)
    weights = pb.asarray(0.5 ** np.arange(steps))  # tensors per site
    while weights.size and state[0].shape[0] < bond:  # a scan needs the bonds to stop growing
        state, weights = step(state, weights[0])[0], weights[1:]
    (t, total), _ = pb.scan(step, state, weights)
    return total + pb.log(pb.einsum("abab", t)) / 2**steps


def slopes(f: Callable, x: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """The first and second derivative of a function of one number."""
    one = pb.ones_like(x)
    return pb.jvp(lambda x: pb.jvp(f, (x,), (one,))[1], (x,), (one,))


def observables(
    beta: pb.Tensor, bond: int = 16, steps: int = 20, split: Callable = pb.linalg.low_rank
) -> tuple[pb.Tensor, ...]:
    """The energy, specific heat and squared magnetisation per site, in no field."""
    zero = pb.zeros_like(beta)
    first, second = slopes(lambda b: log_partition(b, zero, bond, steps, split), beta)
    _, susceptibility = slopes(lambda h: log_partition(beta, h, bond, steps, split), zero)
    return -first, beta**2 * second, susceptibility / 2**steps


def exact(beta: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same on the infinite lattice."""
    tanh = np.tanh(2 * beta)
    q = 2 * tanh**2 - 1  # the complementary modulus, which is 0 at the critical point
    k, e = ellipkm1(q**2), ellipe(1 - q**2)
    energy = -(1 + 2 / np.pi * q * k) / tanh
    heat = 2 / np.pi * (beta / tanh) ** 2 * (2 * (k - e) - (1 - q) * (np.pi / 2 + q * k))
    return energy, heat, np.maximum(1 - np.sinh(2 * beta) ** -4.0, 0) ** 0.25


def plot(path: Path, betas: list[float], rows: list[list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    fine = np.linspace(0.9 * min(betas), 1.1 * max(betas), 500)
    panels = zip(figure.subplots(1, 3), NAMES, exact(fine), np.transpose(rows), strict=True)
    for axes, name, curve, points in panels:
        axes.plot(fine, curve, label="exact")
        axes.plot(betas, points, "o", label="differentiated")
        axes.set(xlabel="inverse temperature", title=name)
    figure.axes[0].legend()
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    betas = [0.3, 0.35, 0.4, 0.425, 0.45, 0.475, 0.5, 0.55]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beta", type=float, nargs="+", default=betas, help="inverse temperatures")
    parser.add_argument("--bond", type=int, default=16, help="singular values to keep")
    parser.add_argument("--steps", type=int, default=20, help="the lattice has 2**steps sites")
    parser.add_argument("--plot", type=Path, default=Path("ising.png"), help="the file to draw in")
    options = parser.parse_args(arguments)
    if not all(0 < beta <= 10 for beta in options.beta):
        parser.error("--beta must be above 0 and at most 10")
    if not (2 <= options.bond <= 64 and 1 <= options.steps <= 60):
        parser.error("--bond must be from 2 to 64, and --steps from 1 to 60")
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--plot must be a .png, .pdf or .svg file in a folder that exists")
    if not find_spec("matplotlib"):
        sys.exit("error: the plot needs matplotlib: run `pip install matplotlib`")

    measure, rows = pb.jit(observables), []
    print(f"{'beta':>6}", *(f"{name:>21} {'exact':>9}" for name in NAMES))
    for beta in options.beta:
        found = measure(pb.asarray(beta, dtype=pb.float64), options.bond, options.steps)
        rows.append([x.item() for x in found])
        pairs = zip(rows[-1], exact(np.float64(beta)), strict=True)
        print(f"{beta:6g}", *(f"{ours:21.12f} {true:9.6f}" for ours, true in pairs), flush=True)
    plot(options.plot, options.beta, rows)
    print(f"drew {options.plot}")


if __name__ == "__main__":
    main()

"""Time evolution of a spin chain as a matrix product state, beside exact evolution.

An XXZ chain starts with alternating spins. Each step applies a gate to every bond and cuts the bond
back to the singular values that matter, so the bonds grow as entanglement spreads. The update is
compiled once, for all bond sizes.
"""

import argparse
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import expm_multiply

import pullback as pb

MAX_EXACT = 20  # spins; the exact state doubles with each
SPIN_Z = np.array([0.5, -0.5])


def bond_energy(anisotropy: float) -> np.ndarray:
    """Sx Sx + Sy Sy + anisotropy * Sz Sz, on two spins."""
    energy = np.diag(anisotropy * np.kron(SPIN_Z, SPIN_Z))
    energy[1, 2] = energy[2, 1] = 0.5
    return energy


def update(
    gate: pb.Tensor, weights: pb.Tensor, left: pb.Tensor, right: pb.Tensor, rtol: float, most: int
) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
    """Two sites after a gate, and the singular values between them. `weights` are those before.

    Sites stay right-canonical, in Hastings's way, which never divides by a singular value.
    """
    pair = pb.einsum("klij,aib,bjc->aklc", gate, left, right)
    a, c = left.shape[0], right.shape[2]
    weighted = pb.reshape(weights[:, None, None, None] * pair, (2 * a, 2 * c))
    _, s, vh = pb.linalg.truncated_svd(weighted, max_rank=most, rtol=rtol)
    right, norm = pb.reshape(vh, (s.shape[0], 2, c)), pb.linalg.vector_norm(s)
    return pb.einsum("aklc,blc->akb", pair, pb.conj(right)) / norm, s / norm, right


def spin(weights: pb.Tensor, site: pb.Tensor) -> pb.Tensor:
    return pb.sum(pb.abs(weights[:, None, None] * site) ** 2 * SPIN_Z[:, None])


def evolve(
    count: int, anisotropy: float, dt: float, steps: int, rtol: float, most: int
) -> tuple[np.ndarray, list[int]]:
    """Each spin's Sz, and the largest bond, at the start and after each step."""
    values = pb.Spec(("a",), pb.float64)
    left, right = (pb.Spec(shape, pb.complex128) for shape in (("a", 2, "b"), ("b", 2, "c")))
    energy = pb.asarray(bond_energy(anisotropy))
    half, whole = (pb.linalg.expm(-1j * t * energy).reshape(2, 2, 2, 2) for t in (dt / 2, dt))
    apply = pb.compile(update, half, values, left, right, rtol, most)
    measure = pb.compile(spin, values, left)

    sites = [pb.eye(2, dtype=pb.complex128)[i % 2].reshape(1, 2, 1) for i in range(count)]
    weights = [pb.ones(1, dtype=pb.float64) for _ in sites]  # of the bond before each site
    spins, bonds = [], []
    for step in range(steps + 1):
        for gate, first in ((half, 0), (whole, 1), (half, 0)) if step else ():
            for i in range(first, count - 1, 2):
                sites[i], weights[i + 1], sites[i + 1] = apply(
                    gate, weights[i], sites[i], sites[i + 1], rtol, most
                )
        spins.append([measure(*pair).item() for pair in zip(weights, sites, strict=True)])
        bonds.append(max(map(len, weights)))
    return np.array(spins), bonds


def exact(count: int, anisotropy: float, dt: float, steps: int) -> np.ndarray:
    """The same spins from the whole state vector, by SciPy alone."""
    bond, eye = bond_energy(anisotropy), sparse.eye_array
    energy = sum(
        sparse.kron(sparse.kron(eye(2**i), bond, "csr"), eye(2 ** (count - 2 - i)), "csr")
        for i in range(count - 1)
    )
    state = np.zeros(2**count, complex)
    state[int(("01" * count)[:count], 2)] = 1
    spins = []
    for _ in range(steps + 1):
        chances = abs(state) ** 2
        spins.append([chances.reshape(2**i, 2, -1).sum((0, 2)) @ SPIN_Z for i in range(count)])
        state = expm_multiply(-1j * dt * energy, state)
    return np.array(spins)


def plot(
    path: Path, dt: float, spins: np.ndarray, truth: np.ndarray | None, bonds: list[int]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    middle, sizes = figure.subplots(1, 2)
    times, site = dt * np.arange(len(spins)), spins.shape[1] // 2
    middle.plot(times, spins[:, site], label="matrix product state")
    if truth is not None:
        middle.plot(times, truth[:, site], color="black", linestyle="--", label="exact")
    middle.set(xlabel="time", title="Sz of the middle spin")
    middle.legend()
    sizes.step(times, bonds, where="post")
    sizes.set(xlabel="time", title="largest bond")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", type=int, default=14, help=f"checked up to {MAX_EXACT}")
    parser.add_argument("--anisotropy", type=float, default=1.0, help="1 is Heisenberg's chain")
    parser.add_argument("--dt", type=float, default=0.05, help="the length of a step")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--rtol", type=float, default=1e-6, help="the least singular value kept")
    parser.add_argument("--max-bond", type=int, default=64)
    parser.add_argument("--plot", type=Path, default=Path("spin_chain.png"), help="file to draw in")
    options = parser.parse_args(arguments)
    if options.spins < 2 or options.steps < 1 or options.max_bond < 1:
        parser.error("--spins must be at least 2, and --steps and --max-bond at least 1")
    if not (0 < options.dt <= 10 and 0 <= options.rtol < 1 and abs(options.anisotropy) <= 1000):
        parser.error("--dt must be in (0, 10], --rtol in [0, 1) and --anisotropy within ±1000")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: {options.plot.parent} is not a folder")
    if not find_spec("matplotlib"):
        sys.exit("error: the plot needs matplotlib: run `pip install matplotlib`")

    problem = options.spins, options.anisotropy, options.dt, options.steps
    start = time.perf_counter()
    spins, bonds = evolve(*problem, options.rtol, options.max_bond)
    print(f"bonds grew from 1 to {max(bonds)} in {time.perf_counter() - start:.1f} s")
    truth = exact(*problem) if options.spins <= MAX_EXACT else None
    if truth is not None:
        print(f"largest error of any spin {abs(spins - truth).max():.1e}")
    plot(options.plot, options.dt, spins, truth, bonds)
    print(f"drew {options.plot}")


if __name__ == "__main__":
    main()

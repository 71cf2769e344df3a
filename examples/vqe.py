"""A variational quantum eigensolver, beside exact diagonalisation.

A simulated circuit prepares a state of a ring of qubits, and Adam turns the circuit's angles to
lower its energy in the transverse-field Ising model, H = -sum(Z Z) - field * sum(X). The state
is a tensor with one axis for each qubit, and each gate is an einsum.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh

import pullback as pb
from pullback import optim

X, Z = np.array([[0.0, 1.0], [1.0, 0.0]]), np.diag([1.0, -1.0])
ALIGNMENT = np.array([[1.0, -1.0], [-1.0, 1.0]])  # the diagonal of Z Z, by the two qubits


def apply(gate: pb.Tensor, state: pb.Tensor, *qubits: int) -> pb.Tensor:
    """The axes of `gate` are its outputs, and then its inputs."""
    old, new = range(state.ndim), [f"new {qubit}" for qubit in qubits]
    output = [f"new {qubit}" if qubit in qubits else qubit for qubit in old]
    return pb.einsum(gate, [*new, *qubits], state, old, output)


def diagonal_gate(values: pb.Tensor) -> pb.Tensor:
    """On two qubits. It stores 4 numbers and not 16, and `apply` multiplies by them alone."""
    return pb.structured(values, (0, 1, 0, 1))


def prepare(angles: pb.Tensor, count: int) -> pb.Tensor:
    """From the ground state of the field, evolve under the bonds and the field in turn."""

    def layer(state: pb.Tensor, pair: pb.Tensor) -> tuple[pb.Tensor, None]:
        coupling = diagonal_gate(pb.exp(1j * pair[0] * ALIGNMENT))
        rotation = pb.cos(pair[1]) * np.eye(2) + 1j * pb.sin(pair[1]) * X
        for qubit in range(count):
            state = apply(coupling, state, qubit, (qubit + 1) % count)
        for qubit in range(count):
            state = apply(rotation, state, qubit)
        return state, None

    return pb.scan(layer, pb.full((2,) * count, 0.5 ** (count / 2), dtype=pb.complex128), angles)[0]


def energy(angles: pb.Tensor, count: int, field: float) -> pb.Tensor:
    """The circuit treats all sites alike, so one bond and one qubit stand for the ring."""
    state = prepare(angles, count)
    local = apply(diagonal_gate(ALIGNMENT), state, 0, 1) + field * apply(X, state, 0)
    return -count * pb.vdot(state, local).real


def minimise(count: int, field: float, layers: int, steps: int) -> list[float]:
    """The energy before each step."""
    angles = pb.full((layers, 2), 0.1, dtype=pb.float64)
    optimizer = optim.Adam(angles, lr=0.03, betas=(0.9, 0.99))

    @pb.jit
    def step() -> pb.Tensor:
        value, gradient = pb.value_and_grad(energy)(angles, count, field)
        optimizer.step(gradient)
        return value

    return [step().item() for _ in range(steps)]


def exact_energy(count: int, field: float) -> float:
    """The lowest eigenvalue of the whole Hamiltonian, by SciPy alone."""

    def on(qubit: int, matrix: np.ndarray) -> sparse.sparray:
        before, after = sparse.eye_array(2**qubit), sparse.eye_array(2 ** (count - 1 - qubit))
        return sparse.kron(sparse.kron(before, matrix, "csr"), after, "csr")

    terms = (on(i, Z) @ on((i + 1) % count, Z) + field * on(i, X) for i in range(count))
    return float(eigsh(-sum(terms), k=1, which="SA", return_eigenvectors=False)[0])


def plot(path: Path, energies: list[float], exact: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    values, errors = figure.subplots(1, 2)
    values.plot(energies, label="circuit")
    values.axhline(exact, color="black", linestyle="--", label="exact diagonalisation")
    values.set(xlabel="step", title="energy")
    values.legend()
    errors.semilogy(np.maximum(np.subtract(energies, exact), 1e-15))
    errors.set(xlabel="step", title="energy above the ground state")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, default=8, help="the length of the ring")
    parser.add_argument("--field", type=float, default=1.0, help="1 is the critical point")
    parser.add_argument("--layers", type=int, help="by default half the qubits, rounded up")
    parser.add_argument("--steps", type=int, default=400, help="of the optimiser")
    parser.add_argument("--plot", type=Path, default=Path("vqe.png"), help="the file to draw in")
    options = parser.parse_args(arguments)
    layers = (options.qubits + 1) // 2 if options.layers is None else options.layers
    if not 2 <= options.qubits <= 18:
        parser.error("--qubits must be from 2 to 18")
    if not 0 <= options.field <= 1000:
        parser.error("--field must be from 0 to 1000")
    if layers < 1 or options.steps < 1:
        parser.error("--layers and --steps must be at least 1")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: {options.plot.parent} is not a folder")
    if not find_spec("matplotlib"):
        sys.exit("error: the plot needs matplotlib: run `pip install matplotlib`")

    energies = minimise(options.qubits, options.field, layers, options.steps)
    exact = exact_energy(options.qubits, options.field)
    print(f"lowest energy of the circuit {min(energies):.10f}")
    print(f"exact diagonalisation        {exact:.10f}")
    plot(options.plot, energies, exact)
    print(f"drew {options.plot}")


if __name__ == "__main__":
    main()

"""The eigensolver example against the ring's closed form, and against whole matrices."""

import functools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numerics import close, normal, numeric_grad
from scipy.linalg import expm

import pullback as pb

VQE = runpy.run_path(str(Path(__file__).parent.parent / "examples/vqe.py"))


def test_it_reaches_the_ground_state(tmp_path, capsys):
    VQE["main"](["--qubits", "4", "--field", "0.7", "--plot", str(tmp_path / "vqe.png")])
    found, exact = map(float, re.findall(r"-\d+\.\d{10}", capsys.readouterr().out))
    momenta = np.pi * np.arange(1, 8, 2) / 4  # of the free fermions that the ring maps to
    close(exact, -np.sqrt(1 + 0.7**2 - 2 * 0.7 * np.cos(momenta)).sum())
    assert -1e-9 < found - exact < 1e-6
    assert (tmp_path / "vqe.png").read_bytes().startswith(b"\x89PNG")


def test_the_energy_and_its_gradient():
    one, x, z = np.eye(2), VQE["X"], VQE["Z"]
    bonds, field = (
        sum(functools.reduce(np.kron, np.roll(factors, i, 0)) for i in range(3))
        for factors in ([z, z, one], [x, one, one])
    )

    def energy(angles):
        state = np.full(8, 8**-0.5)
        for a, b in angles:
            state = expm(1j * b * field) @ expm(1j * a * bonds) @ state
        return -np.vdot(state, (bonds + 1.5 * field) @ state).real

    angles = normal(0, 2, 2)
    with pb.config(compile="never"):
        value, gradient = pb.value_and_grad(VQE["energy"])(angles, 3, 1.5)
        close(value, energy(angles))
        close(gradient, numeric_grad(energy, angles), 1e-7, 1e-7)


@pytest.mark.parametrize(
    "arguments", ["--qubits 1", "--qubits 40", "--field nan", "--layers 0", "--plot nowhere/a.png"]
)
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit):
        VQE["main"](arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]

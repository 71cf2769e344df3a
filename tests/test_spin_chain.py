"""The spin chain example against exact evolution, and that against free fermions."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numerics import close
from scipy.linalg import expm

import pullback as pb

CHAIN = runpy.run_path(str(Path(__file__).parent.parent / "examples/spin_chain.py"))


def test_it_follows_exact_evolution_as_the_bonds_grow(tmp_path, capsys):
    with pb.profile() as p:
        CHAIN["main"](["--spins", "9", "--steps", "40", "--plot", str(tmp_path / "chain.png")])
    bonds, error, _ = capsys.readouterr().out.splitlines()
    assert bonds.startswith("bonds grew from 1 to 16 ") and float(error.split()[-1]) < 1e-4
    assert p.traces == 2
    assert (tmp_path / "chain.png").read_bytes().startswith(b"\x89PNG")


def test_the_exact_evolution_is_that_of_free_fermions():
    hops = expm(-0.5j * 1.5 * (np.eye(7, k=1) + np.eye(7, k=-1)))
    close(CHAIN["exact"](7, 0.0, 0.5, 3)[-1], abs(hops) ** 2 @ ([0.5, -0.5] * 4)[:7])


@pytest.mark.parametrize("arguments", ["--spins 1", "--dt nan", "--plot nowhere/a.png"])
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit):
        CHAIN["main"](arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]

import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numerics import close, slope
from scipy.integrate import quad
from threadpoolctl import threadpool_limits

import pullback as pb

ising = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "examples/ising.py")))
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

# The energy and specific heat at bond 16 after 20 steps, and their distances from Onsager's.
REFERENCE = {
    0.3: (-0.704498679530, 0.286288378, 5e-7, 3e-6),
    0.4: (-1.106045407611, 0.861447337, 4e-5, 3e-4),
    0.5: (-1.745583468150, 0.724737277, 2e-5, 2e-4),
}


@pytest.fixture(autouse=True)
def _plainly():
    """Compiling would take longer than running, and BLAS threads spin on a busy machine."""
    with pb.config(compile="never"), threadpool_limits(1):
        yield


def number(x):
    return pb.asarray(x, dtype=pb.float64)


def by_svd(m, max_rank):
    u, s, vh = pb.linalg.truncated_svd(m, max_rank=max_rank)
    root = pb.sqrt(pb.where(s > 1e-12 * s[0], s, 0))
    return u * root, root[:, None] * vh


def in_field(h, split):
    return ising.log_partition(number(0.5), h, 16, 20, split)


@pytest.mark.parametrize("beta", REFERENCE)
def test_energy_and_specific_heat(beta):
    f = partial(ising.log_partition, field=number(0), bond=16, steps=20)
    first, second = pb.realize(ising.slopes(f, number(beta)))
    energy, heat, *distances = REFERENCE[beta]
    close(-first, energy, 0, 2e-12)
    close(beta**2 * second, heat, 0, 5e-9)
    assert (abs(np.subtract(ising.exact(beta)[:2], (energy, heat))) < distances).all()


def test_magnetisation():
    second = ising.slopes(partial(in_field, split=pb.linalg.low_rank), number(0))[1]
    close(second / 2**20, 0.83054, 0, 5e-6)
    close(ising.exact(0.5)[2], 0.83050, 0, 5e-6)


def test_energy_by_the_rule_of_svd_in_reverse_mode():
    f = partial(ising.log_partition, field=number(0), bond=16, steps=20, split=by_svd)
    close(-pb.grad(f)(number(0.5)), REFERENCE[0.5][0], 0, 2e-12)


def test_the_rule_of_svd_in_a_field_that_splits_its_multiplets():
    def f(h, split):
        return ising.log_partition(number(0.5), h, 4, 6, split)

    want = ising.slopes(partial(f, split=pb.linalg.low_rank), number(0))[1].item()
    close(ising.slopes(partial(f, split=by_svd), number(0))[1], want, 1e-6)


def test_exact_agrees_with_onsagers_integral():
    def log_partition(beta):
        k = 2 * np.sinh(2 * beta) / np.cosh(2 * beta) ** 2
        integral = quad(lambda t: np.log(1 + np.sqrt(1 - (k * np.sin(t)) ** 2)), 0, np.pi / 2)[0]
        return np.log(np.sqrt(2) * np.cosh(2 * beta)) + integral / np.pi

    for beta in 0.2, 0.6:
        energy, heat, _ = ising.exact(beta)
        close(energy, -slope(lambda t, beta=beta: log_partition(beta + t)), 1e-8)
        close(heat, -(beta**2) * slope(lambda t, beta=beta: ising.exact(beta + t)[0]), 1e-7)


def test_command(tmp_path, capsys):
    plot = tmp_path / "ising.png"
    ising.main(["--beta", "0.2", "0.6", "--bond", "8", "--steps", "12", "--plot", str(plot)])
    table = np.loadtxt(capsys.readouterr().out.splitlines()[1:3])
    close(table[:, 1::2], table[:, 2::2], 0, 0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [["--beta", "0"], ["--bond", "1"], ["--plot", "nowhere/ising.png"], ["--plot", "ising.txt"]],
)
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        ising.main(arguments)
    assert f"error: {arguments[0]}" in capsys.readouterr().err


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="pip install matplotlib"):
        ising.main([])

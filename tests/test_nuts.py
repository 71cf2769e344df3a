"""The NUTS example against the exact posterior, and its model against SciPy."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numerics import close, normal
from scipy import stats

import pullback as pb

NUTS = runpy.run_path(str(Path(__file__).parent.parent / "examples/nuts.py"))


def test_it_finds_the_posterior_means(capsys):
    NUTS["main"](["--chains", "16", "--warmup", "100", "--draws", "300"])
    rows = re.findall(r"(\S+) \+- (\S+) +(\S+)", capsys.readouterr().out)
    found, errors, exact = np.array(rows, float).T
    assert len(found) == 10
    assert errors.max() < 0.2
    assert np.all(np.abs(found - exact) < 5 * errors)


def test_the_model():
    z = normal(0, 10)
    spread, effects = np.exp(z[1]), 5 * z[0] + np.exp(z[1]) * z[2:]
    prior = stats.norm.logpdf(np.delete(z, 1)).sum() + stats.halfcauchy.logpdf(spread, scale=5)
    likelihood = stats.norm.logpdf(NUTS["EFFECTS"], effects, NUTS["ERRORS"]).sum()
    close(NUTS["log_posterior"](pb.asarray(z)), prior + z[1] + likelihood)


@pytest.mark.parametrize("arguments", ["--chains 1", "--draws 0", "--seed -1"])
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit):
        NUTS["main"](arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]

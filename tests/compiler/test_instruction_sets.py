"""The kernel tests again, with code for narrower vectors than the host may have."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86"),
]
HERE = Path(__file__).parent


def run_with(level, *arguments):
    command = [sys.executable, *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    done = subprocess.run(
        command, env=environment | {"PULLBACK_TEST_CPU": level}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_level_limits_the_code():
    script = "import pullback as pb; print(pb.explain(lambda x: x + x, pb.ones(999)))"
    code = run_with("x86-64-v3", "-c", script)
    assert "<8 x float>" in code
    assert "<16 x float>" not in code


def test_long_chains_take_two_vectors_at_a_time():
    script = """
import numpy as np, pullback as pb
x = np.random.default_rng(0).normal(size=(523, 1013)).astype("float32")
f = lambda x: pb.sum(pb.exp(x), axis=1)[:, None] * pb.tanh(x)
np.testing.assert_allclose(pb.jit(f)(pb.asarray(x)), np.exp(x).sum(1)[:, None] * np.tanh(x), 1e-5)
print(pb.explain(f, pb.asarray(x)))
"""
    assert "<16 x float>" in run_with("x86-64-v3", "-c", script)


def test_avx2_alone():
    for name in ("test_kernels.py", "test_narrow_products.py", "test_short_rows.py"):
        run_with("x86-64-v3", "-m", "pytest", "-q", str(HERE / name))
    run_with("x86-64-v3", "-m", "pytest", "-q", str(HERE.parent / "fuzz" / "test_found.py"))


def test_sixteen_byte_vectors():
    run_with(
        "x86-64-v2",
        "-m",
        "pytest",
        "-q",
        str(HERE / "test_kernels.py"),
        str(HERE / "test_narrow_products.py"),
        "-k",
        "epilogue or views or share or 203 or greatest or wrap",
    )

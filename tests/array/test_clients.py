"""Libraries that are written against the Array API standard work on tensors."""

import os
import subprocess
import sys
from importlib.metadata import version

import array_api_extra as xpx
import numpy as np
import pytest
from einops import array_api as einops
from jaxtyping import Float, Int, jaxtyped

import pullback as pb

X = np.random.default_rng(0).standard_normal((2, 3, 4))


def agree(call):
    got = call(pb.asarray(X))
    assert isinstance(got, pb.Tensor)
    np.testing.assert_allclose(np.asarray(got), call(X.copy()), rtol=1e-12, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: einops.rearrange(x, "a b (c d) -> (d a) c b", c=2),
        lambda x: einops.rearrange([x, x * 2], "n a b c -> a (n b) c"),
        lambda x: einops.reduce(x, "a b (c 2) -> c a", "max"),
        lambda x: einops.reduce(x, "a ... -> a", "mean"),
        lambda x: einops.repeat(x, "a b c -> a (b 2) n c", n=3),
        lambda x: einops.pack([x, x[:, 0]], "a * c")[0],
        lambda x: einops.unpack(x, [(), (2,)], "a * c")[1],
    ],
)
def test_einops(call):
    agree(call)


def test_einops_is_differentiable():
    gradient = pb.grad(lambda x: einops.reduce(x * x, "a b c ->", "sum"))(pb.asarray(X))
    np.testing.assert_allclose(np.asarray(gradient), 2 * X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: xpx.at(x)[0, 1:].add(2.0, copy=True),
        lambda x: xpx.at(x)[x > 0].set(0.0),
        lambda x: xpx.atleast_nd(x, ndim=5),
        lambda x: xpx.cov(x[0]),
        lambda x: xpx.create_diagonal(x, offset=1),
        lambda x: xpx.kron(x[0], x[1]),
        lambda x: xpx.pad(x, (1, 2), constant_values=3),
        lambda x: xpx.sinc(x),
        lambda x: xpx.isclose(x, x[0]),
        lambda x: xpx.setdiff1d(x[0].ravel(), x[:, 0].ravel()),
        lambda x: xpx.apply_where(x > 0, x, lambda x: x**0.5, fill_value=0.0),
    ],
)
def test_array_api_extra(call):
    agree(call)


def test_jaxtyping():
    with jaxtyped("context"):
        assert isinstance(pb.ones((2, 3)), Float[pb.Tensor, "rows columns"])
        assert isinstance(pb.ones(3, pb.bfloat16), Float[pb.Tensor, " columns"])
        assert isinstance(pb.arange(2), Int[pb.Tensor, " rows"])
        assert not isinstance(pb.ones(4), Float[pb.Tensor, " columns"])
        assert not isinstance(pb.ones(2), Int[pb.Tensor, " rows"])
        assert not isinstance(np.ones(2), Float[pb.Tensor, " rows"])


SCIPY = """
import numpy as np, pullback as pb
from scipy import special, stats

x = np.random.default_rng(0).standard_normal((3, 4))
for call in (
    special.logsumexp,
    lambda x: special.logsumexp(x, axis=1, b=x * x, keepdims=True),
    stats.zscore,
    lambda x: stats.zscore(x, axis=1, ddof=1),
):
    got = call(pb.asarray(x))
    assert isinstance(got, pb.Tensor), type(got)
    np.testing.assert_allclose(np.asarray(got), call(x), rtol=1e-12, strict=True)
gradient = pb.grad(special.logsumexp)(pb.asarray(x))
np.testing.assert_allclose(np.asarray(gradient), special.softmax(x), rtol=1e-12)
"""


@pytest.mark.skipif(
    np.lib.NumpyVersion(version("scipy")) < "1.15.0", reason="its logsumexp takes only NumPy arrays"
)
def test_scipy():
    # SciPy reads this variable once, when it is imported.
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", SCIPY], env=environment, check=True)

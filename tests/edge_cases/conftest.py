"""A tiny and plain case runs on NumPy. A large or jitted one is compiled."""

import numpy as np
import pytest
from edges import put

import pullback as pb


@pytest.fixture(params=["plain", "jit"])
def run(request):
    if request.param == "jit":
        return pb.jit
    return lambda f: lambda *args: f(*(put(x) if type(x) is np.ndarray else x for x in args))


@pytest.fixture(params=[13, 100_003], ids=["tiny", "large"])
def n(request):
    return request.param

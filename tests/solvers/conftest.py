import pytest

import pullback as pb


@pytest.fixture(autouse=True)
def _float64():
    with pb.config(default_float="float64"):
        yield


@pytest.fixture
def on_numpy():
    """For the many small cases, which would take far longer to compile than to interpret."""
    with pb.config(compile="never"):
        yield

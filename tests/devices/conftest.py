"""Tests on GPUs. A device that is missing is skipped, unless PULLBACK_TEST_DEVICES names it."""

import os
import pathlib
import sys
from contextlib import suppress
from importlib.util import find_spec

import pytest

TESTS = pathlib.Path(__file__).parents[1]
sys.path += [str(TESTS / folder) for folder in ("compiler", "operations", "models", "onnx_import")]


@pytest.fixture(scope="session", autouse=True)
def _cuda_without_a_gpu(request):
    import cuda_shim

    wanted = any("cuda" in x.nodeid or "cuda" in x.fixturenames for x in request.session.items)
    if wanted and cuda_shim.is_possible() and find_spec("cuda"):
        with suppress(RuntimeError):  # `opened` then tells that there is no CUDA
            cuda_shim.install()


def opened(name):
    from pullback._runtime.execute import gpu

    try:
        gpu(name)
    except (ImportError, RuntimeError) as error:
        if name in os.environ.get("PULLBACK_TEST_DEVICES", "").split(","):
            raise
        pytest.skip(str(error))
    return name


@pytest.fixture(params=["webgpu", "cuda"])
def device(request):
    """The name of each GPU in turn. The default device stays the processor."""
    return opened(request.param)


@pytest.fixture
def webgpu():
    return opened("webgpu")


@pytest.fixture(params=["explicit", "default"])
def place(request, device):
    """A GPU, which in one of two runs is also the default device."""
    import pullback as pb

    with pb.config(device=device if request.param == "default" else "cpu"):
        yield device


@pytest.fixture
def cuda():
    return opened("cuda")


@pytest.fixture
def shim(cuda):
    """For a test that looks behind the driver."""
    import cuda_shim

    if not (cuda_shim.is_possible() and cuda_shim.install()):
        pytest.skip("this is a real GPU")
    return cuda_shim

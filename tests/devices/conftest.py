"""Tests on GPUs. A device that is missing is skipped, unless PULLBACK_TEST_DEVICES names it."""

import os
import pathlib
import sys

import pytest

TESTS = pathlib.Path(__file__).parents[1]
sys.path += [str(TESTS / folder) for folder in ("compiler", "operations", "models", "onnx_import")]


def opened(name):
    from pullback._backends.execute import gpu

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

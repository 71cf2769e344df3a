import pathlib
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pullback._runtime.webgpu.device import WebGPU


@pytest.mark.parametrize("name", ["lesser_adapter.py", "default_limits.py"])
def test_in_a_process_of_its_own(webgpu, name):
    tests = pathlib.Path(__file__).with_name(name)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_adapter_without_int64_is_refused():
    adapter = SimpleNamespace(features=set(), info={"device": "Iris", "backend_type": "D3D12"})
    wgpu = SimpleNamespace(gpu=SimpleNamespace(request_adapter_sync=lambda **_: adapter))
    with pytest.raises(RuntimeError, match=r"Iris lacks int64 under D3D12.*Vulkan"):
        WebGPU(wgpu)

import pathlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["lesser_adapter.py", "default_limits.py"])
def test_in_a_process_of_its_own(webgpu, name):
    tests = pathlib.Path(__file__).with_name(name)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

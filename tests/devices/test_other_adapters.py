import pathlib
import subprocess
import sys


def test_an_adapter_without_float64_or_wide_atomics(webgpu):
    tests = pathlib.Path(__file__).with_name("lesser_adapter.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

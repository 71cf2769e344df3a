"""A short run of `attempts.py`, in a process of its own because of the cap on memory."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.slow
def test_bad_input_is_read_right_or_refused_clearly():
    command = [sys.executable, Path(__file__).with_name("attempts.py"), "150"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    both = re.findall(r"^\w+, \d+ read, \d+ refused$", run.stdout, re.MULTILINE)
    assert len(both) == 17, run.stdout  # no reader refuses all that it is given

"""What the tests of faults share: processes of their own, and work with a known answer.

Nothing here measures time. `PATIENCE` only ends a process that would hang for ever.
"""

import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pullback as pb

PATIENCE = 600  # seconds
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and limits")


def in_a_new_process(test):
    """The test starts with nothing loaded, and a crash or a stray message fails it."""

    @functools.wraps(test)
    def run(**arguments):
        script = f"import pickle, sys, {test.__module__} as tests\n"
        script += f"tests.{test.__name__}.__wrapped__(**pickle.load(sys.stdin.buffer))"
        done = subprocess.run(
            [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script],  # fork's warning
            input=pickle.dumps(arguments),
            cwd=os.path.dirname(__file__),
            env=os.environ | {"PULLBACK_COMPILE": "auto", "PULLBACK_THREADS": "2"},
            capture_output=True,
            timeout=PATIENCE,
        )
        if done.returncode or done.stderr:
            pytest.fail(f"it ended with {done.returncode}\n{done.stderr.decode()}")

    return on_linux(run)


def together(f, count):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda number: (start.wait(), f(number))[1], range(count)))


def forked(f, *args):
    """Start `f` in a child. Gives a function that waits for its result."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(PATIENCE // 2)
            os.write(writing, pickle.dumps(f(*args)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)

    def result():
        with open(reading, "rb") as pipe:
            content = pipe.read()
        assert os.waitpid(child, 0)[1] == 0
        return pickle.loads(content)

    return result


def squares(x):
    return pb.sum(x * x, axis=1), x + 1


def work(f=None, rows=600):
    """Run a few kernels that are large enough for the pool. Gives how many it compiled."""
    x = np.arange(rows * 700).reshape(rows, 700) % 11
    with pb.profile() as p:
        sums, more = map(np.asarray, (f or pb.jit(squares))(x))
    assert (sums == (x * x).sum(axis=1)).all() and (more == x + 1).all()
    return p.compilations


def load_the_compiler():
    """Without making machine code, so that each child starts with none."""
    pb.explain(squares, pb.ones((2, 2)))


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if not path.is_dir())


def compilations(folder, before=lambda: None):
    def child():
        pb.config(cache_dir=folder)
        before()
        return work()

    return forked(child)()

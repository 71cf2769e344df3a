"""The disk cache, the thread pool, signals and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback._graph import memory

COUNT_COMPILATIONS = """
import pullback as pb
with pb.profile() as p:
    assert pb.jit(lambda x: pb.sum(x * x))(pb.arange(1000)).item() == 332833500
print(p.compilations)
"""


def run(script, **variables):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_disk_cache_is_reused_and_survives_damage(tmp_path):
    def compilations():
        return int(
            run(COUNT_COMPILATIONS, PULLBACK_CACHE_DIR=str(tmp_path), PULLBACK_COMPILE="auto")
        )

    first = compilations()
    assert first > 0
    assert compilations() == 0
    for number, path in enumerate(tmp_path.iterdir()):
        content = path.read_bytes()
        path.write_bytes(
            content[:100] if number else content[:200] + bytes(64 * [0xCC]) + content[264:]
        )
    assert compilations() == first


def test_an_unusable_cache_directory_is_no_error(tmp_path):
    (blocked := tmp_path / "file").touch()
    run(COUNT_COMPILATIONS, PULLBACK_CACHE_DIR=str(blocked / "cache"))


def test_the_disk_cache_is_bounded(tmp_path, monkeypatch):
    from pullback._backends import disk

    for age in range(5):
        (path := tmp_path / f"{age}{disk.SUFFIX}").write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    (tmp_path / "notes.txt").write_bytes(bytes(1000))
    monkeypatch.setattr(disk, "MOST_CACHE_BYTES", 250)
    disk._sweep(tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["0", "1", "notes"]


def test_python_threads_share_the_pool():
    f = pb.jit(lambda x: pb.sum(x @ x))

    def work(value):
        return [f(pb.full((200, 200), float(value), dtype=pb.float64)).item() for _ in range(40)]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == [[200.0**3 * v * v] * 40 for v in range(8)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_ctrl_c_stops_an_endless_loop():
    script = """
import signal, pullback as pb
spin = pb.jit(lambda x: pb.while_loop(lambda c: c[0] > 0, lambda c: (c[0], c[1] + 1), (x, 0)))
spin(pb.asarray(0))
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    spin(pb.asarray(1))
except KeyboardInterrupt:
    print(spin(pb.asarray(-1))[0].item())
"""
    assert run(script) == "-1"


def test_an_impossible_allocation_raises():
    with pytest.raises(MemoryError):
        pb.realize(pb.arange(1 << 50) * 2)
    assert pb.jit(lambda x: x + 1)(pb.asarray(1)).item() == 2


def test_pooled_memory_is_reused_only_after_its_last_view():
    array = memory.allocate((123_457,), pb.float32)
    address, view = array.ctypes.data, array[5:][::2]
    assert address % memory.ALIGNMENT == 0
    del array
    other = memory.allocate((123_457,), pb.float32)
    assert not np.shares_memory(other, view)
    del view
    assert memory.allocate((123_457,), pb.float32).ctypes.data == address

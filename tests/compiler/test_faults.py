"""Each fault ends in the right answer or a clear exception, with the process still usable."""

import contextlib
import ctypes
import gc
import inspect
import itertools
import mmap
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from faults import (
    compilations,
    files_in,
    forked,
    in_a_new_process,
    load_the_compiler,
    on_linux,
    squares,
    together,
    work,
)

import pullback as pb
from pullback._ir.program import Program
from pullback._support import disk_cache

pytestmark = pytest.mark.slow
resource = pytest.importorskip("resource")

# The disk cache


@in_a_new_process
def test_damaged_files_are_made_again(tmp_path):
    load_the_compiler()
    cold = compilations(tmp_path)
    assert cold > 0
    assert compilations(tmp_path) == 0
    files = files_in(tmp_path)
    contents = [path.read_bytes() for path in files]

    def flipped(path, content, other):
        at = len(content) // 2
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])

    damages = [
        flipped,
        lambda path, content, other: path.write_bytes(other),
        lambda path, content, other: os.truncate(path, len(content) // 2 * (path != files[0])),
        lambda path, content, other: os.truncate(path, 1 << 40),
        lambda path, content, other: (path.unlink(), os.mkfifo(path)),
    ]
    for damage in damages:
        for case in zip(files, contents, np.roll(np.array(contents, object), 1), strict=True):
            damage(*case)
        assert compilations(tmp_path) == cold
    assert compilations(tmp_path) == 0
    for path in files:
        path.unlink()
        path.mkdir()
    assert compilations(tmp_path) == cold
    assert files_in(tmp_path) == []


@in_a_new_process
def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    load_the_compiler()
    (tmp_path / "file").write_text("mine")
    cold = compilations(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert compilations(tmp_path / "full", fill_the_disk) == cold
    assert files_in(tmp_path / "full") == []

    def lose_the_right_to_write():
        obey_permissions()
        with pytest.raises(PermissionError):
            (folder / "new").touch()

    compilations(folder := tmp_path / "cache")
    folder.chmod(0o555)
    assert compilations(folder, lose_the_right_to_write) == 0
    folder.chmod(0o000)
    assert compilations(folder, lose_the_right_to_write) == cold
    folder.chmod(0o700)


def obey_permissions():
    """Root gives up its capabilities. Another user might be unable to read Python or pullback."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()  # see capset(2)
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).capset(header, none) == 0


@in_a_new_process
def test_processes_share_a_cache_that_is_being_deleted(tmp_path):
    load_the_compiler()
    pb.config(cache_dir=tmp_path / "cache")

    def deleting():
        """The folder goes just before every third call that touches it."""
        turns, busy = itertools.count(), []

        def delete(event, arguments):
            touches = event.startswith(("open", "os.")) and str(tmp_path) in str(arguments[:1])
            if touches and not busy and next(turns) % 3 == 2:
                busy.append(True)
                shutil.rmtree(tmp_path / "cache", ignore_errors=True)
                busy.clear()

        sys.addaudithook(delete)
        return work()

    for result in [forked(f) for f in (work, deleting, work)]:
        result()
    for result in [forked(work) for _ in range(3)]:
        result()
    assert forked(work)() == 0


@on_linux
def test_code_for_another_processor_or_version_is_not_used(tmp_path):
    def compilations(**variables):
        variables |= {"PULLBACK_CACHE_DIR": str(tmp_path / "cache"), "PULLBACK_COMPILE": "auto"}
        command = [sys.executable, "-c", "import faults; print(faults.work())"]
        here = Path(__file__).parent
        return int(subprocess.check_output(command, cwd=here, env=os.environ | variables))

    copy = shutil.copytree(Path(pb.__file__).parent, tmp_path / "pullback")
    cold = compilations()
    assert cold > 0
    assert compilations(PULLBACK_TEST_CPU="generic") > 0
    assert compilations(PYTHONPATH=str(tmp_path)) == 0
    with open(copy / "_support" / "memory.py", "a") as source:
        source.write("# another version\n")
    assert compilations(PYTHONPATH=str(tmp_path)) == cold


def test_the_cache_is_bounded_and_clears_up_after_killed_writers(tmp_path, monkeypatch):
    for age in range(5):
        (path := tmp_path / f"{age}{disk_cache.SUFFIX}").write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    (tmp_path / f"gone{disk_cache.SUFFIX}").symlink_to(tmp_path / "nowhere")
    (tmp_path / "notes.txt").write_bytes(bytes(1000))
    for name, time in (("old", 1000), ("new", 1 << 32)):
        (path := tmp_path / f"{disk_cache.DRAFT}{name}{disk_cache.SUFFIX}").touch()
        os.utime(path, (time, time))
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 250)
    disk_cache._sweep(tmp_path)
    kept = [path.stem for path in files_in(tmp_path) if path.exists()]
    assert kept == ["0", "1", f"{disk_cache.DRAFT}new", "notes"]


# Memory

IMPOSSIBLE = {
    "an output": lambda x: pb.arange(1 << 50) * x[0],
    "an intermediate": lambda x: pb.sort(pb.arange(1 << 50) * x[0])[0],
    "intermediates past 64 bits": lambda x: pb.sort(pb.arange(1 << 58) * x[0])[0],
    "a size from data": lambda x: pb.repeat(x, x << 48),
    "in a routine": lambda x: pb.fft.fft(x * 1j, n=1 << 50),
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_impossible_allocation_raises_and_leaves_the_state(name, tier):
    calls = pb.zeros((), pb.int64)

    def counted(f):
        calls[...] += 1
        return f(pb.asarray([1, 2]))

    with pytest.raises(MemoryError, match="allocate"):
        pb.realize(IMPOSSIBLE[name](pb.asarray([1, 2])))
    if name in ("an output", "an intermediate", "intermediates past 64 bits"):
        with pytest.raises(MemoryError, match="allocate"):
            pb.jit(counted)(IMPOSSIBLE[name])
    assert pb.jit(counted)(pb.sum).item() == 3
    assert calls.item() == 1


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x.reshape(-1)[-1]])
def test_a_named_size_never_wraps_round(last, tier):
    def f(x):
        n = x.shape[0]
        return last(x.reshape(n, 1, 1, 1) + x.reshape(n, 1, 1) + x.reshape(n, 1) + x)

    g = pb.compile(f, pb.Spec(("n",), pb.int64))
    with pytest.raises((MemoryError, ValueError), match=r"allocate|too big"):
        pb.realize(g(pb.arange(1 << 16)))
    assert pb.max(g(pb.arange(3))).item() == 8


def test_a_count_never_wraps_round(tier):
    with pytest.raises(ValueError, match="too big"):
        pb.realize(pb.bincount(pb.asarray([2**63 - 1])))


@contextlib.contextmanager
def room_for(megabytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@in_a_new_process
def test_idle_memory_is_given_up_before_an_allocation_fails():
    def filled(megabytes):
        return pb.realize(pb.full(megabytes << 20, 7, pb.uint8))[-1].item()

    assert filled(40) == filled(50) == 7
    with room_for(200):
        assert [filled(n) for n in (110, 130, 150)] == [7] * 3
        with pytest.raises(MemoryError, match="allocate"):
            filled(400)
        assert filled(100) == 7


@in_a_new_process
def test_compiling_with_little_memory(tmp_path):
    load_the_compiler()

    def child(megabytes):
        pb.config(cache_dir=tmp_path / str(megabytes), threads=64)
        with room_for(megabytes):
            try:
                work(rows=100)
                outcome = "answer"
            except MemoryError:
                outcome = "error"
        work(rows=100)
        return outcome

    outcomes = [forked(child, megabytes)() for megabytes in (3, 12, 70, 150)]
    assert (outcomes[0], outcomes[-1]) == ("error", "answer")


# Ctrl-C


def endless(step):
    return lambda x: pb.while_loop(lambda c: c[0] > 0, lambda c: (c[0], step(c[1])), x)[0]


@in_a_new_process
def test_ctrl_c_stops_an_endless_loop():
    def inner_loop(m):
        return pb.scan(lambda m, _: (m + 1, None), m, None, length=1 << 50)[0]

    def callback(m):
        return pb.callback(np.negative, pb.Spec(m.shape, m.dtype), m)

    plain = contextlib.nullcontext
    cases = [
        (pb.negative, 2, plain),
        (pb.negative, 500, plain),  # on the pool
        (inner_loop, 2, plain),
        (pb.linalg.inv, 2, plain),
        (callback, 2, plain),
        (pb.negative, 2, pb.profile),
        (pb.negative, 2, lambda: pb.config(compile="never")),
    ]
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    for step, size, setting in cases:
        spin, matrix = pb.jit(endless(step)), pb.eye(size)
        with setting():
            pb.realize(spin((pb.asarray(0), matrix)))
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)  # of the processor's time
                pb.realize(spin((pb.asarray(1), matrix)))
            assert spin((pb.asarray(-1), matrix)).item() == -1


def interrupted(f, call):
    """Whether Ctrl-C reached `f`, at the start of this many calls into it."""
    calls = itertools.count()

    def press(frame, event, argument):
        code = frame.f_code  # `cb` is a finaliser in importlib
        if (
            not (code.co_flags & inspect.CO_GENERATOR or code.co_name == "cb")
            and next(calls) >= call
        ):
            raise KeyboardInterrupt

    sys.unraisablehook = lambda _: None  # Python drops what is raised in a finaliser
    sys.settrace(press)
    try:
        f()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@in_a_new_process
def test_ctrl_c_anywhere_in_the_first_compilation(tmp_path):
    pb.config(cache_dir=tmp_path)
    f, call = pb.jit(squares), 1
    stops = []
    while call < 300_000:
        stops.append(interrupted(lambda: work(f), call))
        call += call // 8 + 1
    assert sum(stops) > 50
    assert gc.isenabled()
    work(f)


@in_a_new_process
def test_ctrl_c_anywhere_in_a_trace_leaves_the_state_whole():
    first, second = pb.realize((pb.zeros(2), pb.zeros(2)))

    def step():
        first[...] += pb.grad(pb.sum)(second)
        second[...] += 1

    for _ in range(2):
        pb.jit(step)()
    for call in itertools.count():
        before = first.tolist()[0]
        stopped = interrupted(pb.jit(step), call)
        assert first.tolist() == second.tolist() in ([before] * 2, [before + 1] * 2), call
        assert pb.jit(pb.negative)(first).tolist()[0] <= -before
        assert pb.asarray(1.0).requires_grad_().requires_grad  # this raises inside a trace
        if not stopped:
            break
    assert call > 100


# Threads


@in_a_new_process
def test_threads_start_trace_compile_and_run_at_once(tmp_path):
    pb.config(cache_dir=tmp_path)
    shared = pb.jit(squares)
    weights = pb.arange(4.0) * 2  # still to be computed
    sys.setswitchinterval(1e-5)

    def calls(number):
        for turn in range(6):
            work(shared, 600 + (number + turn) % 4)
            slope = pb.grad(lambda x: pb.sum(x * x * weights) * number)
            assert pb.jit(slope)(pb.ones(4)).tolist() == [4 * number * n for n in range(4)]
            assert slope(pb.ones(4)).tolist() == [4 * number * n for n in range(4)]

    together(calls, 6)
    assert gc.isenabled()


def test_an_error_stays_in_its_thread():
    pick = pb.jit(lambda i: pb.arange(4)[i])

    def calls(index):
        for _ in range(50):
            with pytest.raises(IndexError, match=f"index {index + 4} "):
                pick(pb.asarray(index + 4))
            assert pick(pb.asarray(index)).item() == index

    together(calls, 4)


@in_a_new_process
def test_more_threads_than_cores_give_the_same_bits():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    x = pb.asarray(np.random.default_rng(0).normal(size=(700, 700)))

    def bits(threads):
        with pb.config(threads=threads):
            return np.asarray(pb.jit(lambda x: pb.sum(x * x, axis=0))(x)).tobytes()

    assert bits(1) == bits(3) == bits(256)
    assert np.allclose(np.frombuffer(bits(256)), np.square(x).sum(axis=0))


# fork


def pool_threads():
    before = len(os.listdir("/proc/self/task"))
    work()
    return len(os.listdir("/proc/self/task")) - before


@in_a_new_process
def test_a_child_has_its_own_pool_and_memory():
    load_the_compiler()
    forked(work)()
    state = pb.realize(pb.zeros(1 << 20))

    @pb.jit
    def bump():
        state[...] += 1

    def child():
        assert pool_threads() == 1
        bump()
        return forked(lambda: (bump(), pb.sum(state).item())[1])()

    work(), bump()
    assert forked(child)() == 3 << 20
    assert pb.sum(state).item() == 1 << 20


@pytest.mark.parametrize("method", ["fork", "spawn"])
@in_a_new_process
def test_multiprocessing(method):
    f, x = pb.jit(squares), np.arange(600 * 700).reshape(600, 700) % 11
    work(f)
    with multiprocessing.get_context(method).Pool(1) as pool:
        sums, _ = pool.apply(f, (pb.asarray(x),))
    assert sums.tolist() == (x * x).sum(axis=1).tolist()


@in_a_new_process
def test_fork_while_another_thread_runs_a_loop():
    spin, matrix = pb.jit(endless(pb.negative)), pb.eye(500)
    spin((pb.asarray(0), matrix)), work()
    threading.Thread(target=spin, args=[(pb.asarray(1), matrix)], daemon=True).start()
    for _ in range(4):
        assert forked(pool_threads)() == 1
        work()


def update_in_place():
    x = pb.realize(pb.arange(1 << 17))
    x[: 1 << 16] = pb.arange(1 << 16) * 3  # large enough to be compiled
    assert x[(1 << 16) - 1].item() == 3 * ((1 << 16) - 1)


@pytest.mark.parametrize(
    "job, place",
    [
        ("work", r"_loops/\w+.py:<module>"),
        ("work", r"cache.py:put .*:__hash__"),
        ("work", r"program.py:free"),
        ("work", r"_loops/plan.py:make_plan"),
        ("work", r"llvmlite/.*:parse_assembly"),
        ("update_in_place", r"_loops/plan.py:make_plan"),
    ],
)
@in_a_new_process
def test_fork_while_another_thread_compiles(job, place, tmp_path):
    """The thread stops at the first call whose caller and callee match `place`."""
    job, places = globals()[job], []
    stopped, forking = threading.Event(), threading.Event()

    def stop(frame, event, argument):
        codes = frame.f_back.f_code, frame.f_code
        if re.search(place, " ".join(f"{c.co_filename}:{c.co_name}" for c in codes)):
            sys.settrace(None)
            places.append(place)
            stopped.set()
            forking.wait()

    def run():
        sys.settrace(stop)
        try:
            job()
        finally:
            stopped.set()

    def child():
        job()
        assert gc.isenabled()
        with pb.profile() as p:
            work(f := pb.jit(squares)), work(f)
        assert p.traces == 1
        assert Program.build([], list) is Program.build([], list)  # its cache still fills

    pb.config(cache_dir=tmp_path)
    sys.setswitchinterval(1000)  # so the thread only goes on if the fork waits for it
    (thread := threading.Thread(target=run)).start()
    stopped.wait()
    assert places
    os.register_at_fork(before=forking.set)
    forked(child)()
    thread.join()


@on_linux
@in_a_new_process
def test_code_is_loaded_where_free_pages_are_gigabytes_apart():
    """Code reaches its constants by 32-bit offsets, so the two must be placed together."""
    apart, holes, libc = 1 << 32, 256, ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p

    def reserve(size):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON
        return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

    x = np.linspace(0, 1, 100)
    pb.jit(pb.negative)(x).tolist()
    start = reserve(apart * holes)
    while reserve(mmap.PAGESIZE) > start:  # Linux gives out the highest free page
        pass
    for hole in range(1, holes):
        libc.munmap(ctypes.c_void_p(start + hole * apart), ctypes.c_size_t(mmap.PAGESIZE))
    np.testing.assert_allclose(pb.jit(pb.exp)(x), np.exp(x))

"""Plans that one process keeps for the next, and autotuning, which picks the plan to keep."""

import gc
import importlib
import os
import pkgutil
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import pullback as pb
from pullback._ir import program
from pullback._ir.node import Primitive
from pullback._runtime.cpu import autotune

JOB = """
    import sys
    import numpy as np
    import pullback as pb

    rng = np.random.default_rng(0)
    step = pb.jit(lambda x, w, rows: pb.sum(pb.tanh(x[rows] @ w), axis=0))
    for n in (40, 50, 60, 70):
        x, w, rows = rng.normal(size=(n, 33)), rng.normal(size=(33, 20)), rng.integers(n, size=n)
        found = step(x, w, rows)
        assert found.dtype is pb.float64 and np.allclose(found, np.tanh(x[rows] @ w).sum(0))
    try:
        step(x, w, rows + 70)
    except IndexError as error:
        assert "for size 70" in str(error) and ":7" in str(error), error
        print("planned" if "pullback._loops.plan" in sys.modules else "loaded")
    with pb.profile() as p:
        step(x, w, rows)
    assert p.launches
"""


def outcome(folder, job=JOB, **settings):
    environment = {**os.environ, "PULLBACK_CACHE_DIR": str(folder), **settings}
    command = [sys.executable, "-c", textwrap.dedent(job)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_a_second_process_needs_no_compiler(tmp_path):
    assert [outcome(tmp_path), outcome(tmp_path)] == ["planned", "loaded"]
    for kernel in [x for x in tmp_path.iterdir() if b"ExecutionPlan" not in x.read_bytes()][::2]:
        kernel.unlink()
    outcome(tmp_path)
    assert outcome(tmp_path) == "loaded"
    tuned = [outcome(tmp_path, PULLBACK_AUTOTUNE="1") for _ in range(2)]
    assert tuned == ["planned", "loaded"]


def forget_programs(monkeypatch):
    monkeypatch.setattr(program, "_programs", program.Cache(1000))


@pytest.mark.parametrize(
    "pair",
    [
        ("x * 0.0", "x * -0.0"),
        ("x + 1", "x + 2"),
        ("xp.sin(x)", "xp.cos(x)"),
        ("x[1:]", "x[:-1]"),
        ("xp.sum(x, axis=0)", "xp.sum(x, axis=1)"),
        ("x - x.T", "x.T - x"),
        ("x.astype(xp.int32)", "x.astype(xp.uint32)"),
        ("xp.max(x)", "xp.min(x)"),
    ],
)
def test_programs_that_differ_a_little_do_not_share_a_plan(pair, tmp_path, monkeypatch):
    x = np.arange(1.0, 26).reshape(5, 5)
    with pb.config(cache_dir=tmp_path):
        for text in pair * 2:
            forget_programs(monkeypatch)
            found = np.asarray(pb.jit(lambda x, text=text: eval(text, {"x": x, "xp": pb}))(x))
            expected = eval(text, {"x": x, "xp": np})
            assert found.dtype == expected.dtype
            assert np.allclose(found, expected)
            assert (np.signbit(found) == np.signbit(expected)).all()


def test_a_plan_that_relies_on_a_size_s_bound_is_kept_under_that_bound(tmp_path):
    def last_half(x, mask):
        return pb.zeros(8).at[: pb.nonzero(mask)[0].shape[0]].set(1.0)[4:] + x

    with pb.config(cache_dir=tmp_path):
        for length in (4, 6):
            found = pb.jit(last_half)(pb.zeros(4), pb.ones(length, dtype=pb.bool))
            assert found.tolist() == [at < length for at in range(4, 8)]


def test_no_two_primitives_have_one_name():
    """Stored plans know them by it."""
    for module in pkgutil.walk_packages(pb.__path__, "pullback."):
        with suppress(ImportError):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    found = (x for x in gc.get_objects() if issubclass(type(x), Primitive))
    names = Counter(x.name for x in found if type(x).__module__.startswith("pullback"))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def attend_and_update(state, x, w):
    y = pb.nn.softmax(pb.nn.layer_norm(x @ w, (w.shape[1],)), axis=-1)
    state[...] += pb.sum(y * y, axis=0)
    return y


@pytest.mark.slow
def test_every_candidate_computes_the_same(tmp_path, monkeypatch):
    """Each wins in turn here, so the last plan has every change. The state is updated once."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(300, 500)), rng.normal(size=(500, 210))
    y = x @ w
    y = np.exp((y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5))
    y /= y.sum(1, keepdims=True)
    tried = []

    def find_gains(new, old, arrays):
        results = [trial.run([array.copy() for array in arrays]) for trial in (new, old)]
        tried.append(all(np.allclose(a, b) for a, b in zip(*results, strict=True)))
        return {group for group, _ in new.offers}

    monkeypatch.setattr(autotune, "MIN_SHARE", 0)
    monkeypatch.setattr(autotune, "_find_gains", find_gains)
    monkeypatch.setattr(autotune, "_beats", lambda *_: True)
    state = pb.zeros(210, dtype=pb.float64)
    with pb.config(autotune=True, cache_dir=tmp_path):
        found = pb.jit(attend_and_update)(state, x, w)
        assert np.allclose(found, y)
    assert np.allclose(state, (y * y).sum(0))
    assert len(tried) >= 5
    assert all(tried)


def test_the_faster_candidate_wins(monkeypatch):
    """By a clock that only the runs advance."""
    clock = [0.0]
    monkeypatch.setattr(autotune.time, "perf_counter", lambda: clock[0])

    def lasting(seconds):
        return lambda arrays: clock.__setitem__(0, clock[0] + seconds)

    assert autotune._beats(lasting(0.009), lasting(0.01), [])
    assert not autotune._beats(lasting(0.0099), lasting(0.01), [])


def test_tuning_repeats_no_effect_and_loses_no_state(tmp_path, monkeypatch):
    seen, state = [], pb.zeros(3)

    def told(x):
        return pb.callback(lambda x: seen.append(x) or x, pb.Spec((2,), x.dtype), x) * 2

    def bump(at):
        state[...] += 1
        return state[at]

    with pb.config(autotune=True, cache_dir=tmp_path):
        assert pb.jit(told)(pb.ones(2)).tolist() == [2, 2]
        with pytest.raises(IndexError):
            pb.realize(pb.jit(bump)(pb.asarray(7)))
    assert len(seen) == 1
    assert state.tolist() == [0, 0, 0]


EXTERN_JOB = """
    import sys
    import numpy as np
    import pullback as pb

    @pb.kernel
    def doubled(i, x, out):
        out[i] = 2 * x[i]

    def f(xp, a):
        values = xp.linalg.eigvalsh(a) + xp.linalg.solve(a, xp.linalg.cholesky(a))[0]
        return xp.fft.rfft(values + xp.linalg.svdvals(a) + xp.linalg.inv(a)[1]).real

    a = np.random.default_rng(0).normal(size=(12, 12))
    a = a @ a.T + np.eye(12)
    found = pb.jit(lambda a: doubled(f(pb, a), grid=7, out=pb.Spec(7, a.dtype)))(a)
    assert np.allclose(found, 2 * f(np, a))
    print("planned" if "pullback._loops.plan" in sys.modules else "loaded")
"""


def test_plans_with_library_calls_and_custom_kernels_are_kept(tmp_path):
    assert [outcome(tmp_path, EXTERN_JOB) for _ in range(2)] == ["planned", "loaded"]

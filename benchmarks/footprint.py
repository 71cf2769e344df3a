"""Measure what pullback costs besides arithmetic: import time, memory growth and copying.

Each measurement runs in a process of its own. The exit status is 1 if one misses its target.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
from libraries import LIBRARIES
from workloads import WORKLOADS

import pullback as pb

MAX_IMPORT_RATIO = 2.0  # against numpy
MAX_GROWTH = 8.0  # MB, from the first tenth of a run to any later point
MAX_SHARE_OF_COPY = 0.01  # for the update of one row
MAX_FOR_STRUCTURED = 500.0  # MB
MAX_FOR_SHAPES = MAX_FOR_ATTENTION = 400.0  # MB
POSITIONS = 16_384
STEPS = 10_000
SHAPES = 20_000
ROWS = COLUMNS = 1 << 14  # 1 GB of float32
UPDATES = 200
DIAGONAL = 1_000_000


def report(line: str, met: bool) -> bool:
    print(line if met else f"{line}  MISSED", flush=True)
    return met


def seconds_to_import(name: str, bytecode: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", code], env=env))


def import_time() -> bool:
    with tempfile.TemporaryDirectory() as bytecode:  # the first turn fills it, as installing would
        pairs = [[seconds_to_import(x, bytecode) for x in ("pullback", "numpy")] for _ in range(16)]
    ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
    line = f"import: pullback {ours * 1e3:.0f} ms, numpy {theirs * 1e3:.0f} ms"
    return report(f"{line}, {ours / theirs:.2f}x", ours <= MAX_IMPORT_RATIO * theirs)


def stays_flat(what: str, step: Callable[[], object]) -> bool:
    """Compare the peaks of resident memory, since a lazy loop's rises and falls."""
    process, resident = psutil.Process(), np.empty(STEPS)
    for turn in range(STEPS):
        step()
        resident[turn] = process.memory_info().rss / 1e6
    early, peak = resident[: STEPS // 10].max(), resident.max()
    line = f"{what}: at most {early:.1f} MB in {STEPS // 10} steps, {peak:.1f} MB in {STEPS}"
    return report(line, peak - early <= MAX_GROWTH)


def training(what: str, transform: Callable[[Callable], Callable]) -> bool:
    nn = pb.nn
    model = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    optimizer, rng = pb.optim.Adam(model), np.random.default_rng(0)

    @transform
    def step(x: pb.Tensor, y: pb.Tensor) -> pb.Tensor:
        value, grads = pb.value_and_grad(lambda m: nn.cross_entropy(m(x), y))(model)
        optimizer.step(grads)
        return value

    def on_a_new_batch() -> None:
        step(pb.asarray(rng.random((128, 784), np.float32)), pb.asarray(rng.integers(0, 10, 128)))

    return stays_flat(what, on_a_new_batch)


def lazy_loop() -> bool:
    x, rng = pb.zeros(1 << 16), np.random.default_rng(0)

    def step() -> None:
        nonlocal x
        x = 0.5 * x + pb.asarray(rng.random(1 << 16, np.float32))

    return stays_flat("lazy loop that reads no value", step)


def many_shapes(what: str, transform: Callable[[Callable], Callable], traces: bool) -> bool:
    @transform
    def f(x: pb.Tensor) -> pb.Tensor:
        y = pb.nn.softmax(x @ x.T)
        return pb.sum(y * math.sqrt(len(x)) if traces else y)

    process, resident = psutil.Process(), np.empty(SHAPES)
    for turn, at in enumerate(np.random.default_rng(0).permutation(SHAPES).tolist()):
        f(pb.asarray(np.ones((2 + at // 100, 2 + at % 100), np.float32))).item()
        resident[turn] = process.memory_info().rss / 1e6
    half, peak = resident[: SHAPES // 2].max(), resident.max()
    line = f"{what}: at most {half:.0f} MB in {SHAPES // 2} shapes, {peak:.0f} MB in {SHAPES}"
    return report(line, peak <= MAX_FOR_SHAPES and peak <= 1.1 * half)


def row_updates() -> bool:
    x, v = pb.realize((pb.ones((ROWS, COLUMNS)), pb.ones(COLUMNS)))
    source, target = np.asarray(x), np.ones((ROWS, COLUMNS), np.float32)
    copy = min(timed(partial(np.copyto, target, source)) for _ in range(3))
    del source, target  # a view would keep the old value alive
    print(f"one copy of a 1 GB tensor, into memory that is already mapped: {copy * 1e3:.1f} ms")
    rows = range(0, UPDATES * 64, 64)

    def assign() -> None:
        for i in rows:
            x[i] = v
            pb.realize(x)

    def add() -> None:
        for i in rows:
            x[i] += v
            pb.realize(x)

    def replace() -> None:
        nonlocal x
        for i in rows:
            x = x.at[i].set(v)
            pb.realize(x)

    @pb.jit
    def write(i: pb.Tensor) -> None:
        x[i] = v

    def as_state() -> None:
        for i in rows:
            write(pb.asarray(i))
            pb.realize(x)

    def in_scan() -> None:
        nonlocal x
        x, _ = pb.scan(lambda x, i: (x.at[i].set(v), None), x, pb.asarray(rows))
        pb.realize(x)

    loops = {
        "x[i] = v": assign,
        "x[i] += v": add,
        "x = x.at[i].set(v)": replace,
        "x[i] = v under jit": as_state,
        "x.at[i].set(v) in scan": in_scan,
    }
    met = []
    for what, loop in loops.items():
        each = min(timed(loop) for _ in range(2)) / UPDATES  # the first turn compiles
        line = f"  {what:24} {each * 1e6:9.1f} us a row, {each / copy:.3%} of a copy"
        met.append(report(line, each <= MAX_SHARE_OF_COPY * copy))
    return all(met)


def structured_product() -> bool:
    """The peak is the whole process's: Python, LLVM, the inputs, and both gradients."""

    def loss(d: pb.Tensor, x: pb.Tensor) -> pb.Tensor:
        return pb.sum((d @ x) ** 2)

    v = pb.random.normal(DIAGONAL, dtype=pb.float64)
    d, x = pb.realize((pb.structured(v, (0, 0)), pb.random.normal((DIAGONAL, 8), dtype=pb.float64)))
    for transform in (lambda f: f, pb.jit):
        pb.realize(transform(lambda d, x: (d @ x, pb.grad(loss, (0, 1))(d, x)))(d, x))
    peak = peak_megabytes()
    line = f"structured diagonal @ ({DIAGONAL}, 8) float64, with gradients: at most {peak:.0f} MB"
    return report(line, peak < MAX_FOR_STRUCTURED)


def long_attention() -> bool:
    def loss(*heads: pb.Tensor) -> pb.Tensor:
        return pb.sum(pb.nn.scaled_dot_product_attention(*heads, is_causal=True) ** 2)

    heads = [pb.random.normal((1, 1, POSITIONS, 64)) for _ in range(3)]
    for transform in (lambda f: f, pb.jit):
        pb.realize(transform(pb.value_and_grad(loss, (0, 1, 2)))(*heads))
    peak = peak_megabytes()
    line = f"causal attention over {POSITIONS} positions, with gradients: at most {peak:.0f} MB"
    return report(line, peak < MAX_FOR_ATTENTION)


def step_peaks(library: str) -> tuple[float, float]:
    """The peak once the model is made, and after its steps. Compiling counts as part of those."""
    lib = LIBRARIES[library]()
    step, batch = WORKLOADS["transformer_step"].build(lib, lambda size: size)
    inputs, before = lib.wait(batch()), peak_megabytes()
    for _ in range(10):
        lib.wait(step(*inputs))
    return before, peak_megabytes()


def transformer_step() -> bool:
    """PyTorch is far larger to import, so what the steps add is compared too."""
    peaks = {}
    for library in ("pullback", "torch"):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            before, after = fresh.apply(step_peaks, (library,))
        peaks[library] = np.array([after, after - before])
    cells = (f"{x} {peak:.0f} MB, {added:.0f} from the steps" for x, (peak, added) in peaks.items())
    return report(f"transformer step: {'; '.join(cells)}", all(peaks["pullback"] < peaks["torch"]))


def peak_megabytes() -> float:
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


MEASUREMENTS: dict[str, Callable[[], bool]] = {
    "import": import_time,
    "jitted": partial(training, "jitted training", pb.jit),
    "eager": partial(training, "eager training that reads no value", lambda step: step),
    "lazy": lazy_loop,
    "shapes": partial(many_shapes, "jit", pb.jit, False),
    "retraced": partial(many_shapes, "jit, traced for each shape", pb.jit, True),
    "unjitted": partial(many_shapes, "no jit", lambda f: f, False),
    "rows": row_updates,
    "structured": structured_product,
    "attention": long_attention,
    "transformer": transformer_step,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(MEASUREMENTS)}; all by default"
    )
    names = parser.parse_args().names or list(MEASUREMENTS)
    if unknown := sorted(set(names) - MEASUREMENTS.keys()):
        parser.error(f"no such measurement: {', '.join(unknown)}")
    if len(names) == 1:
        return int(not MEASUREMENTS[names[0]]())
    statuses = [subprocess.call([sys.executable, __file__, name]) for name in names]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())

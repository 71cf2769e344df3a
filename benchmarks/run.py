"""Time pullback beside its peers, and check that all of them compute the same thing.

Each library runs in a process of its own, with empty compile caches, and the libraries
take turns. A ratio is the best peer's time over pullback's, so above 1 is ahead.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from libraries import LIBRARIES, offered
from workloads import WORKLOADS

SECONDS_PER_TIMING = 0.6
TOLERANCE = {4: 2e-3, 8: 1e-6}  # relative error, by the bytes in one real number
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would slow the peers down


@dataclass(frozen=True)
class Timing:
    first: float
    steady: float
    answer: np.ndarray


def measure(name: str, library: str, scale: float) -> Timing:
    lib, workload = LIBRARIES[library](), WORKLOADS[name]
    f, arguments = workload.build(lib, lambda size: round(size * scale))
    inputs = [lib.wait(arguments()), lib.wait(arguments())]

    def timed(turn: int) -> tuple[float, object]:
        start = time.perf_counter()
        result = lib.wait(f(*inputs[turn % 2]))
        if workload.group != "overhead":
            np.asarray(result)  # whatever was put off is paid for here
        return time.perf_counter() - start, result

    first, result = timed(0)
    if workload.group == "dynamic":
        return Timing(first, first, np.asarray(result))
    answer = np.stack([np.array(timed(turn)[1]) for turn in (1, 2)])  # updates of state count
    times: list[float] = []
    deadline = time.perf_counter() + SECONDS_PER_TIMING
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(timed(len(times) + 1)[0])
    return Timing(first, statistics.median(times), answer)


def measure_apart(name: str, library: str, scale: float, warm: bool) -> Timing | None:
    with tempfile.TemporaryDirectory() as scratch:
        env = {k: v for k, v in os.environ.items() if k not in BLAS_OVERRIDES}
        env |= {"PULLBACK_CACHE_DIR": scratch, "TORCHINDUCTOR_CACHE_DIR": scratch}
        out = Path(scratch, "timing")
        command = [sys.executable, __file__, name, f"--scale={scale}", "--child", library, str(out)]
        for _ in range(1 + warm):
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return pickle.loads(out.read_bytes())
    last_words = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    print(f"{name}: {library} failed: {last_words}")
    return None


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    bound = TOLERANCE[theirs.real.itemsize] * np.linalg.norm(theirs.ravel())
    return bool(np.linalg.norm((ours - theirs).ravel()) <= bound)


def compare(name: str, options: argparse.Namespace) -> float:
    """Print one workload's row and return its ratio: 0 if a library fails or disagrees."""
    libraries = [x for x in (*WORKLOADS[name].peers, "pullback") if x not in options.without]
    best: dict[str, Timing] = {}
    for library in libraries * options.rounds:
        timing = measure_apart(name, library, options.scale, options.warm)
        if timing and (library not in best or timing.steady < best[library].steady):
            best[library] = timing
    cells = (f"{x} {t.steady * 1e3:.4g} ({t.first * 1e3:.0f})" for x, t in best.items())
    print(f"{name:18} " + " | ".join(cells), flush=True)
    reference = next(iter(best.values()), None)
    wrong = [x for x, t in best.items() if reference and not agree(t.answer, reference.answer)]
    if wrong:
        print(f"{name}: {', '.join(wrong)} disagree with {next(iter(best))}")
    if wrong or len(best) < len(libraries) or "pullback" not in best:
        return 0.0
    ours = best.pop("pullback")
    if options.first_call:
        return best["jax"].first / ours.first
    return min(t.steady for t in best.values()) / ours.steady


def available(name: str) -> bool:
    missing = [needed for needed in WORKLOADS[name].needs if not offered(needed)]
    if missing:
        print(f"{name:18} not available: pullback has no {', '.join(missing)}")
    return not missing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or groups; all of them by default")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the sizes by this")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each library gets")
    parser.add_argument("--without", action="append", default=[], choices=LIBRARIES)
    parser.add_argument("--first-call", action="store_true", help="rate the first call against JAX")
    parser.add_argument("--warm", action="store_true", help="fill the compile caches beforehand")
    parser.add_argument("--mean", type=float, default=0.0, help="least geometric mean to pass")
    parser.add_argument("--each", type=float, default=0.0, help="least single ratio to pass")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        library, out = options.child
        Path(out).write_bytes(pickle.dumps(measure(options.names[0], library, options.scale)))
        return 0

    asked = set(options.names)
    if unknown := asked - {*WORKLOADS, *(w.group for w in WORKLOADS.values())}:
        parser.error(f"no such workload or group: {', '.join(sorted(unknown))}")
    names = [name for name, w in WORKLOADS.items() if not asked or asked & {name, w.group}]
    print("milliseconds: median call (first call)")
    runnable = [name for name in names if "pullback" in options.without or available(name)]
    ratios = {name: compare(name, options) for name in runnable}
    if "pullback" in options.without:
        return 0
    # A target holds for all that was asked for, so leaving some out cannot meet it.
    incomplete = len(runnable) < len(names) and bool(options.mean or options.each)
    if not ratios:
        return int(incomplete)
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values()) if ratios[worst] else 0.0
    print(", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items()))
    print(f"geometric mean {mean:.2f}x, worst {worst} {ratios[worst]:.2f}x")
    return int(incomplete or not mean or mean < options.mean or ratios[worst] < options.each)


if __name__ == "__main__":
    sys.exit(main())

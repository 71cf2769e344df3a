"""Time a jitted einsum beside opt_einsum on NumPy, PyTorch and JAX, along the same path.

Each argument is a JSON file with an `equation`, its `shapes`, a `dtype` and a `path`, such as
those of the einsum benchmark (benchmark.einsum.org). Each library runs in a process of its own.
Aims: a geometric mean of 1.5, and none below 1.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from run import BLAS_OVERRIDES, agree

LIBRARIES = ("numpy", "torch", "jax", "pullback")
SECONDS_PER_TIMING = 1.5


def contraction(library: str, network: dict, arrays: list[np.ndarray]):
    """A function of no arguments that contracts the network."""
    equation, path = network["equation"], [tuple(step) for step in network["path"]]
    if library == "pullback":
        import pullback as pb

        return partial(
            pb.jit(partial(pb.einsum, equation, optimize=path)), *map(pb.asarray, arrays)
        )
    import opt_einsum

    expression = opt_einsum.contract_expression(equation, *(x.shape for x in arrays), optimize=path)
    if library == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        return partial(jax.jit(partial(expression, backend="jax")), *map(jax.numpy.asarray, arrays))
    if library == "torch":
        import torch

        arrays = list(map(torch.from_numpy, arrays))
    return partial(expression, *arrays, backend=library)


def measure(file: Path, library: str, out: str) -> None:
    network, rng = json.loads(file.read_text(encoding="utf-8")), np.random.default_rng(0)
    # Scaled so that a product of hundreds neither overflows nor vanishes.
    arrays = [
        (rng.uniform(0.5, 1.5, s) / np.prod(s) ** 0.5).astype(network["dtype"])
        for s in network["shapes"]
    ]
    f, times = contraction(library, network, arrays), []
    answer = np.array(f())
    deadline = time.perf_counter() + SECONDS_PER_TIMING
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        np.asarray(f())
        times.append(time.perf_counter() - start)
    np.savez(
        out,
        seconds=statistics.median(times),
        answer=answer / np.abs(answer).max(),
        scale=np.abs(answer).max(),
    )


def compare(file: Path) -> float:
    environment = {k: v for k, v in os.environ.items() if k not in BLAS_OVERRIDES}
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for library in LIBRARIES:
            out = Path(scratch, f"{library}.npz")
            command = [sys.executable, __file__, str(file), "--child", library, str(out)]
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, check=False
            )
            if done.returncode:
                print(f"{file.stem}: {library} failed: {done.stderr.strip().splitlines()[-1:]}")
            else:
                with np.load(out) as saved:
                    found[library] = dict(saved)
    print(
        f"{file.stem:40}",
        " | ".join(f"{x} {r['seconds'] * 1e3:.4g}" for x, r in found.items()),
        flush=True,
    )
    if (ours := found.pop("pullback", None)) is None or not found:
        return 0.0
    for library, theirs in found.items():
        if not agree(ours["answer"] * (ours["scale"] / theirs["scale"]), theirs["answer"]):
            print(f"{file.stem}: pullback disagrees with {library}")
            return 0.0
    return float(min(r["seconds"] for r in found.values()) / ours["seconds"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(options.files[0], *options.child)
        return 0
    print("milliseconds: median call")
    ratios = {file.stem: compare(file) for file in options.files}
    print(", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items()))
    if not all(ratios.values()):
        return 1
    print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())

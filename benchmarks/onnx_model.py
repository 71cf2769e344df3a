"""Time `pb.jit` of an ONNX text encoder beside onnxruntime, from NumPy inputs to NumPy outputs.

Each library runs in a process of its own, with its default threads and options. One jitted
function serves all the shapes, so all but the first run the code that is made for any size.

A quantised model rounds its activations, which turns a last bit into a whole step, so two correct
runs differ. It is checked by its distance from the float32 original, beside onnxruntime's distance.
The aim is to be level with onnxruntime.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from run import BLAS_OVERRIDES, agree

LIBRARIES = ("onnxruntime", "pullback")
SHAPES = ("1x16", "1x128", "8x32", "8x128", "32x64", "2x512")
MAX_DISTANCE = 1.25


def download(name: str) -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def runner(library: str, path: str):
    """A function from a dict of inputs to the first output."""
    if library == "pullback":
        import pullback as pb

        model = pb.jit(pb.onnx.load(path))
        return lambda inputs: np.asarray(model(**inputs)[0])
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def tokens(shape: str) -> dict[str, np.ndarray]:
    """A padded batch, whose first row is full."""
    (batch, length), rng = map(int, shape.split("x")), np.random.default_rng(0)
    lengths = np.append(length, rng.integers(length // 2 + 1, length + 1, batch - 1))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def measure(options: argparse.Namespace, library: str, out: str) -> None:
    start = time.perf_counter()
    run, found = runner(library, options.model), {}
    for shape in options.shapes:
        inputs, times = tokens(shape), []
        found[shape] = np.array(run(inputs))
        found.setdefault("start", time.perf_counter() - start)
        deadline = time.perf_counter() + options.seconds
        while len(times) < 5 or time.perf_counter() < deadline:
            before = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - before)
        found[f"{shape} seconds"] = statistics.median(times)
    np.savez(out, **found)


def measure_apart(options: argparse.Namespace, library: str) -> dict[str, np.ndarray]:
    environment = {k: v for k, v in os.environ.items() if k not in BLAS_OVERRIDES}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "found.npz")
        command = [sys.executable, __file__, *sys.argv[1:], "--model", options.model]
        subprocess.run([*command, "--child", library, str(out)], env=environment, check=True)
        with np.load(out) as saved:
            return dict(saved)


def is_as_near(ours: np.ndarray, theirs: np.ndarray, exact: np.ndarray) -> bool:
    return bool(np.linalg.norm(ours - exact) <= MAX_DISTANCE * np.linalg.norm(theirs - exact))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="batch x length, such as 8x128")
    parser.add_argument("--model", help="a file; by default, that of Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--quantized", action="store_true", help="time MiniLM's 8-bit file")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing")
    parser.add_argument("--rounds", type=int, default=2, help="the best median counts")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(options, *options.child)
        return 0
    options.model, original = options.model or download("model"), None
    if options.quantized:
        original = measure_apart(options, "onnxruntime")
        options.model = download("model_quantized")
    rounds = [[measure_apart(options, x) for x in LIBRARIES] for _ in range(options.rounds)]
    ratios = []
    print(f"{'milliseconds':14}{'onnxruntime':>12}{'pullback':>12}")
    for shape in options.shapes:
        check = partial(is_as_near, exact=original[shape]) if original else agree
        if not all(check(ours[shape], theirs[shape]) for theirs, ours in rounds):
            print(f"{shape}: pullback disagrees with onnxruntime")
            return 1
        theirs, ours = np.min([[x[f"{shape} seconds"] for x in pair] for pair in rounds], axis=0)
        ratios.append(theirs / ours)
        print(f"{shape:14}{theirs * 1e3:12.2f}{ours * 1e3:12.2f}{ratios[-1]:8.2f}x")
    theirs, ours = (x["start"] for x in rounds[-1])
    print(f"{'first answer':14}{theirs * 1e3:12.0f}{ours * 1e3:12.0f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())

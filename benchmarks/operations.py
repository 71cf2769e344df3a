"""Time each function and layer alone, and its gradient, beside NumPy, PyTorch and JAX.

A ratio is the best peer's time over pullback's. The operations are in `operation_table.py`.
Aims, at the middling and large sizes: under `jit`, a mean of 1.5 and none below 0.8; without it, 1.
"""

import argparse
import importlib
import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from operation_table import INPUTS, OPERATIONS, SIDES, Operation

PEERS, OURS = ("numpy", "torch", "jax"), ("jit", "eager")
SECONDS, MIN_CALLS, MAX_CALLS = 0.02, 3, 40
PATIENCE = 8  # seconds for one case. JAX can deadlock on a stack of matrices
Fn = Callable[..., Any]
Results = dict[str, dict[str, list[float]]]  # seconds and a digest, by case and library


class NumPy:
    """Each library makes its inputs, wraps a function, and waits for a contiguous result."""

    name = "numpy"

    def __init__(self) -> None:
        scipy = {"sp": "special", "la": "linalg", "ft": "fft", "sg": "signal", "im": "ndimage"}
        self.names = {key: importlib.import_module(f"scipy.{x}") for key, x in scipy.items()}
        self.names |= {"xp": np, "rng": np.random.default_rng(0)}
        self.array = np.asarray

    def forward(self, f: Fn) -> Fn:
        return lambda *xs: np.asarray(f(*xs), order="C")


class Torch:
    name = "torch"

    def __init__(self) -> None:
        self.torch = torch = importlib.import_module("torch")
        self.names = {"xp": torch, "nn": torch.nn.functional, "sp": torch.special}
        self.names |= {"la": torch.linalg, "ft": torch.fft, "modules": torch.nn}
        self.array = torch.tensor

    def forward(self, f: Fn) -> Fn:
        return self.torch.no_grad()(lambda *xs: f(*xs).contiguous())

    def backward(self, f: Fn, weights: list[Any]) -> Fn:
        def run(cotangent: Any, *xs: Any) -> Any:
            wanted = [x.requires_grad_() for x in xs if x.is_floating_point()] + weights
            grads = self.torch.autograd.grad(f(*xs), wanted, cotangent, allow_unused=True)
            return [x.contiguous() for x in grads if x is not None]

        return run


def by_vjp(vjp: Fn, f: Fn, weights: list[Any]) -> Fn:
    def run(cotangent: Any, *xs: Any) -> Any:
        floats = {at: x for at, x in enumerate(xs) if x.dtype.kind == "f"}
        _, pull = vjp(
            lambda own, _: f(*(own.get(*pair) for pair in enumerate(xs))), floats, weights
        )
        grads, of_weights = pull(cotangent)
        return [*grads.values(), *of_weights]

    return run


class Jax:
    name = "jax"

    def __init__(self) -> None:
        self.jax = jax = importlib.import_module("jax")
        jax.config.update("jax_enable_x64", True)
        self.names = {"xp": jax.numpy, "nn": jax.nn, "lax": jax.lax, "ft": jax.numpy.fft}
        self.names |= {"sp": jax.scipy.special, "la": jax.scipy.linalg, "rng": jax.random}
        self.names |= {"sg": jax.scipy.signal, "im": jax.scipy.ndimage, "js": jax.scipy}
        self.array = jax.numpy.asarray

    def forward(self, f: Fn) -> Fn:
        jitted = self.jax.jit(f)
        return lambda *xs: self.jax.block_until_ready(jitted(*xs))

    def backward(self, f: Fn, weights: list[Any]) -> Fn:
        return self.forward(by_vjp(self.jax.vjp, f, weights))


class Pullback:
    name = "pullback"

    def __init__(self, jitted: bool) -> None:
        self.pb = pb = importlib.import_module("pullback")
        self.names = {"xp": pb, "nn": pb.nn, "sp": pb, "la": pb.linalg, "ft": pb.fft}
        self.names |= {"rng": pb.random, "modules": pb.nn, "sg": pb.signal, "im": pb.ndimage}
        self.array, self.jitted = pb.array, jitted

    def forward(self, f: Fn) -> Fn:
        g = self.pb.jit(f) if self.jitted else f

        def run(*xs: Any) -> Any:
            with self.pb.no_grad():
                return self.pb.realize(g(*xs))

        return run

    def backward(self, f: Fn, weights: list[Any]) -> Fn:
        return self.forward(by_vjp(self.pb.vjp, f, weights))


LIBRARIES: dict[str, Callable[[], Any]] = {"numpy": NumPy, "torch": Torch, "jax": Jax}
LIBRARIES |= {"jit": lambda: Pullback(True), "eager": lambda: Pullback(False)}


@lru_cache(24)
def make_input(name: str, n: int) -> Any:
    return INPUTS[name](np.random.default_rng(zlib.crc32(name.encode())), n)


def make_layer(lib: Any, text: str) -> Any:
    layer, rng = eval(f"modules.{text}", lib.names), np.random.default_rng(0)
    shapes = sorted((key, tuple(x.shape)) for key, x in layer.state_dict().items())
    values = {key: rng.uniform(-0.1, 0.1, shape).astype("float32") for key, shape in shapes}
    layer.load_state_dict({key: lib.array(x) for key, x in values.items()})
    return layer


def prepare(lib: Any, operation: Operation, n: int, gradient: bool) -> tuple[Fn, list[Any]]:
    """What to call, and its arguments."""
    text, names = operation.peers.get(lib.name, operation.text), lib.names | {"n": n}
    used = [x for x in dict.fromkeys(re.findall(r"(?<![.'\w])\w+\b(?!=)", text)) if x in INPUTS]
    arguments, weights = [lib.array(make_input(name, n)) for name in used], []
    if "seed" in text:
        used, arguments = [*used, "seed"], [*arguments, names["rng"].key(0)]
    if operation.layer:
        names["layer"] = make_layer(lib, operation.layer)
        weights = list(names["layer"].parameters())
    f = eval(f"lambda {', '.join(used)}: {text}", names)
    if not gradient:
        return lib.forward(f), arguments
    result = np.asarray(lib.forward(f)(*arguments))
    cotangent = np.cos(np.arange(result.size)).astype(result.dtype).reshape(result.shape)
    return lib.backward(f, weights), [lib.array(cotangent), *arguments]


def time_calls(f: Fn, arguments: list[Any]) -> list[float]:
    """The best time, and the mean size of the first result's elements."""
    first = f(*arguments)
    digest = np.abs(np.asarray(first[0] if isinstance(first, list) else first)).mean(dtype="f8")
    times: list[float] = []
    del first
    while len(times) < (MIN_CALLS if sum(times) < 5 * SECONDS else 1) or (
        sum(times) < SECONDS and len(times) < MAX_CALLS
    ):
        start = time.perf_counter()
        f(*arguments)
        times.append(time.perf_counter() - start)
    return [min(times), float(digest)]


def list_cases(options: argparse.Namespace) -> Iterator[tuple[str, Operation, str, bool]]:
    for size in options.sizes:
        for name, operation in OPERATIONS.items():
            if re.search(options.only, f"{operation.kind}: {name}"):
                for gradient in (False, True)[: 1 + operation.smooth]:
                    yield f"{name}{' gradient' * gradient}, {size}", operation, size, gradient


def measure(library: str, path: Path, options: argparse.Namespace) -> None:
    """Add the cases that `path` lacks to it. One that hangs ends the process, and has no time."""
    lib, found = LIBRARIES[library](), json.loads(path.read_text())
    warnings.simplefilter("ignore")
    for case, operation, size, gradient in list_cases(options):
        lacks = operation.peers.get(lib.name, "") is None or (gradient and library == "numpy")
        if lacks or case in found:
            continue
        found[case] = None
        path.write_text(json.dumps(found))
        signal.alarm(PATIENCE)
        try:
            n = round(SIDES[size] * options.scale)
            found[case] = time_calls(*prepare(lib, operation, n, gradient))
        except Exception as error:
            if library in OURS or not isinstance(error, AttributeError | NameError):
                print(f"{case}: {library} failed: {str(error)[:150]!r}", flush=True)
        signal.alarm(0)
    path.write_text(json.dumps(found))


def measure_apart(library: str, skipped: list[str]) -> dict[str, list[float]]:
    """In a process of its own, since the idle threads of another library would spin."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "times")).write_text(json.dumps(dict.fromkeys(skipped)))
        while status := subprocess.call([sys.executable, *sys.argv, "--child", library, path]):
            if status != -signal.SIGALRM:
                sys.exit(f"{library} ended with the status {status}")
            print(f"{list(json.loads(path.read_text()))[-1]}: {library} hung", flush=True)
        return {case: x for case, x in json.loads(path.read_text()).items() if x}


def rate(results: Results, ours: str, options: argparse.Namespace) -> dict[str, float]:
    """A case counts as 0 if pullback fails, or if no peer agrees with it."""
    ratios = {}
    for case, operation, _, _ in list_cases(options):
        if peers := [x for library, x in results.get(case, {}).items() if library in PEERS]:
            seconds, digest = results[case].get(ours, (np.inf, np.nan))
            agrees = any(np.isclose(x[1], digest, 0.01) for x in peers)
            ratios[case] = min(peers)[0] / seconds * (agrees or operation.kind == "sampling")
    return ratios


def report(results: Results, options: argparse.Namespace) -> None:
    for ours in (x for x in OURS if x in options.libraries):
        ratios = rate(results, ours, options)
        print(f"\n{ours}: milliseconds of the cases below {options.below}")
        for case in sorted(
            (x for x in ratios if ratios[x] < options.below), key=ratios.__getitem__
        ):
            cells = (f"{library} {x[0] * 1e3:.3g}" for library, x in results[case].items())
            print(f"{ratios[case]:5.2f} {case:42} {', '.join(cells)}")
        for sizes in (*([x] for x in options.sizes), ["middling", "large"]):
            if own := [x for case, x in ratios.items() if case.split()[-1] in sizes and x]:
                mean, behind = statistics.geometric_mean(own), sum(x < 0.8 for x in own)
                print(f"{' and '.join(sizes)}: mean {mean:.2f}; {behind} of {len(own)} below 0.8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for 'kind: name'")
    parser.add_argument("--sizes", nargs="+", default=list(SIDES), choices=SIDES)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the sides by this")
    parser.add_argument("--libraries", nargs="+", default=list(LIBRARIES), choices=LIBRARIES)
    parser.add_argument("--save", type=Path, help="keeps the times, also of those not run now")
    parser.add_argument("--below", type=float, default=0.8, help="list the ratios under this")
    parser.add_argument("--again", action="store_true", help="time those, and keep the better")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(options.child[0], Path(options.child[1]), options)
        return
    saved = options.save and options.save.exists()
    results: Results = json.loads(options.save.read_text()) if saved else {}
    ratios = rate(results, "jit", options) if options.again else {}
    skipped = [case for case, ratio in ratios.items() if ratio >= options.below]
    for library in options.libraries:
        found = measure_apart(library, skipped)
        for case, *_ in list_cases(options):
            old = results.setdefault(case, {}).pop(library, None)
            times = [x for x in (found.get(case), old if options.again else None) if x]
            results[case] |= {library: min(times)} if times else {}
        if options.save:
            options.save.write_text(json.dumps(results))
    report(results, options)


if __name__ == "__main__":
    main()

"""NPBench's NumPy programs, unchanged under `pb.jit(pb.script(f))`, beside its other versions.

    python benchmarks/corpus.py CHECKOUT [--jax PYTHON] [--numba PYTHON] [NAME ...]

CHECKOUT is a copy of github.com/spcl/npbench. Each library runs each program in a process of its
own, and counts with the best of its versions, which for Numba are those in nopython mode.
Copying the arguments is not timed.

Aims: 2.5x the better of NumPy and JAX, 1.5x Numba, none below 0.7x, and first calls under 2 s.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

VERSIONS = {
    "numpy": ["numpy"],
    "jax": ["jax", "jax_lib"],
    "numba": ["numba_n", "numba_np", "numba_npr"],
}
SECONDS, MOST_CALLS, TIMEOUT = 0.25, 20, 40  # for the calls of one version, and for a process


class Program:
    def __init__(self, checkout: Path, name: str) -> None:
        sys.path.insert(0, str(checkout))
        self.info = json.loads((checkout / f"bench_info/{name}.json").read_text())["benchmark"]
        folder = self.info["relative_path"].replace("/", ".")
        self._module = f"npbench.benchmarks.{folder}.{self.info['module_name']}"

    def list_versions(self, library: str) -> Iterator[Callable[..., Any]]:
        for suffix in VERSIONS[library]:
            module = importlib.util.find_spec(name := f"{self._module}_{suffix}")
            if f := module and getattr(importlib.import_module(name), self.info["func_name"], None):
                yield f

    def make_arguments(self, preset: str, **changes: Any) -> list[Any]:
        values = self.info["parameters"][preset] | changes
        if init := self.info.get("init"):
            make = getattr(importlib.import_module(self._module), init["func_name"])
            made, names = make(*(values[x] for x in init["input_args"])), init["output_args"]
            values |= dict(zip(names, made if len(names) > 1 else [made], strict=True))
        return [values[name] for name in self.info["input_args"]]


def convert(arguments: list[Any], to_array: Callable[[Any], Any]) -> list[Any]:
    return [to_array(x) if isinstance(x, np.ndarray) else x for x in arguments]


def list_outputs(result: Any, arguments: list[Any]) -> list[Any]:
    """A program may give its results, or leave them in its arguments."""
    results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    return results + [x for x in arguments if getattr(x, "ndim", 0)]


def time_calls(f: Callable[..., Any], prepare: Callable[[], Any], finish: Any) -> list[float]:
    """The first call compiles."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < SECONDS and len(times) <= MOST_CALLS):
        arguments, start = prepare(), time.perf_counter()
        finish(f(*arguments), arguments)
        times.append(time.perf_counter() - start)
    return times


def measure_peer(program: Program, library: str, presets: list[str]) -> Iterator[dict[str, Any]]:
    to_array, wait = np.copy, lambda outputs: outputs
    if library == "jax":
        jax = importlib.import_module("jax")
        jax.config.update("jax_enable_x64", True)
        to_array, wait = jax.numpy.array, jax.block_until_ready
    for preset in presets:
        arguments = program.make_arguments(preset)
        for f in program.list_versions(library):
            try:
                times = time_calls(
                    f,
                    lambda x=arguments: wait(convert(x, to_array)),
                    lambda result, _: wait(result),
                )
            except Exception as error:
                print(f"{f.__module__} fails: {type(error).__name__}", file=sys.stderr)
            else:
                yield {"preset": preset, "seconds": min(times[1:])}


def find_error(actual: list[Any], expected: list[Any]) -> float:
    pairs = [map(np.asarray, pair) for pair in zip(actual, expected, strict=True)]
    norms = ((np.linalg.norm(x - y * 1.0), np.linalg.norm(y * 1.0)) for x, y in pairs)
    return max(float(gap / (size or 1)) for gap, size in norms)


def realize(result: Any, arguments: list[Any]) -> None:
    """A jitted call may leave its results to be computed when they are read."""
    pb = sys.modules["pullback"]
    for x in (*(result if isinstance(result, tuple | list) else [result]), *arguments):
        if type(x) is pb.Tensor:
            pb.realize(x)


def measure_ours(program: Program, presets: list[str]) -> Iterator[dict[str, Any]]:
    pb = importlib.import_module("pullback")
    (plain,) = program.list_versions("numpy")
    for preset in presets:
        arguments, f = program.make_arguments(preset), pb.jit(pb.script(plain))
        times = time_calls(f, lambda x=arguments: pb.realize(convert(x, pb.array)), realize)
        ours, theirs = convert(arguments, pb.array), convert(arguments, np.copy)
        error = find_error(list_outputs(f(*ours), ours), list_outputs(plain(*theirs), theirs))
        yield {"preset": preset, "seconds": min(times[1:]), "first": times[0], "error": error}


def run_worker(python: str, library: str, name: str, options: Any) -> dict[str, Any]:
    """For each preset, its best record."""
    command = [python, __file__, options.checkout, name, "--worker", library]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        try:
            subprocess.run(
                [*command, "--presets", options.presets],
                env=os.environ | {"PULLBACK_CACHE_DIR": cache},
                stdout=output,
                timeout=TIMEOUT,
                check=False,
            )
        except subprocess.TimeoutExpired:
            print(f"{name}: {library} ran out of time", file=sys.stderr)
        output.seek(0)
        records = [json.loads(line) for line in output if line.startswith(b"{")]
    return {x["preset"]: x for x in sorted(records, key=lambda x: -x["seconds"])}


def report(results: dict[str, Any], preset: str) -> None:
    groups = {"NumPy or JAX": ["numpy", "jax"], "Numba": ["numba"], "the best": list(VERSIONS)}
    ratios: dict[str, list[float]] = {group: [] for group in groups}
    print(f"\n{preset:26}first, s    error  ours, ms     NumPy       JAX     Numba  best/ours")
    for name, found in results.items():
        if (ours := found["pullback"].get(preset)) is None:
            print(f"{name:26}fails")
            continue
        seconds = {x: found[x][preset]["seconds"] for x in found if preset in found[x]}
        for group, members in groups.items():
            if best := min((seconds[x] for x in members if x in seconds), default=None):
                ratios[group].append(best / ours["seconds"])
        cells = "".join(f"{seconds.get(x, np.nan) * 1e3:10.3f}" for x in ("pullback", *VERSIONS))
        last = ratios["the best"][-1]
        print(f"{name:26}{ours['first']:8.2f} {ours['error']:8.0e}{cells} {last:10.2f}")
    for group, found in ratios.items():
        if found:
            mean, least = statistics.geometric_mean(found), min(found)
            print(f"over {group}, in {len(found)}: geometric mean {mean:.2f}, least {least:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--presets", default="S,M")
    parser.add_argument("--jax", help="a Python that has JAX")
    parser.add_argument("--numba", help="a Python that has Numba")
    parser.add_argument(
        "--save", type=Path, help="a JSON file of times, whose peers need not run again"
    )
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    presets = options.presets.split(",")
    if library := options.worker:
        program = Program(options.checkout, *options.names)
        is_ours = library == "pullback"
        for x in (
            measure_ours(program, presets) if is_ours else measure_peer(program, library, presets)
        ):
            print(json.dumps(x), flush=True)
        return
    pythons = dict.fromkeys(["pullback", "numpy"], sys.executable)
    pythons |= {x: getattr(options, x) for x in ("jax", "numba") if getattr(options, x)}
    results = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    for name in options.names or sorted(x.stem for x in options.checkout.glob("bench_info/*.json")):
        found = results.setdefault(name, {})
        for library in pythons.keys() - (found.keys() - {"pullback"}):
            found[library] = run_worker(pythons[library], library, name, options)
        if options.save:
            options.save.write_text(json.dumps(results))
    for preset in presets:
        report(results, preset)


if __name__ == "__main__":
    main()

"""The gradients of NPBench's real programs: their errors, and their cost over the function's.

    python benchmarks/corpus_gradients.py CHECKOUT [--presets S,M] [NAME ...]

The loss is a weighted sum of all outputs, as a function of all floating arrays. Its slope in one
direction is compared with central differences of the NumPy program, in float64.
The aim is a cost of at most 8.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from corpus import Program, convert, list_outputs, realize, time_calls

import pullback as pb


def is_real(x: Any) -> bool:
    return getattr(x, "dtype", None) in (np.float32, np.float64)


class Loss:
    def __init__(self, f: Any, arguments: list[Any]) -> None:
        self.f, self.places = f, [at for at, x in enumerate(arguments) if is_real(x) and x.ndim]
        # Each call would otherwise compare these arrays with what they were, and that be timed.
        self.arguments = [None if at in self.places else x for at, x in enumerate(arguments)]

    def run(self, reals: list[Any], copy: Any) -> list[Any]:
        given = dict(enumerate(self.arguments)) | dict(zip(self.places, reals, strict=True))
        arguments = [copy(x) if getattr(x, "ndim", 0) else x for x in given.values()]
        return [x for x in list_outputs(self.f(*arguments), arguments) if is_real(x)]

    def __call__(self, reals: list[Any], weights: list[Any], copy: Any = pb.array) -> Any:
        return sum((x * w).sum() for x, w in zip(self.run(reals, copy), weights, strict=True))


def find_error(plain: Loss, ours: Loss, reals: list[Any], weights: list[Any]) -> float:
    """The least over several steps, since a long one may cross a kink, and a short one rounds."""
    rng, reals = np.random.default_rng(1), [x.astype(np.float64) for x in reals]
    directions = [x * rng.normal(size=x.shape) for x in reals]
    grads = pb.jit(pb.grad(ours))(reals, weights)
    slope = sum(np.vdot(g, d) for g, d in zip(grads, directions, strict=True))

    def move(step: float) -> float:
        moved = [x + step * d for x, d in zip(reals, directions, strict=True)]
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            return float(plain(moved, weights, np.copy))
        return np.nan

    slopes = [(move(h) - move(-h)) / (2 * h) for h in np.logspace(-3, -12, 10)]
    return np.nanmin([abs(slope - x) / max(abs(x), abs(slope), 1e-300) for x in slopes])


def measure(program: Program, preset: str, checks: bool) -> str:
    (f,), arguments = program.list_versions("numpy"), program.make_arguments(preset)
    plain, ours = Loss(f, arguments), Loss(pb.script(f), arguments)
    reals = [arguments[at] for at in plain.places]
    if not reals or any(np.iscomplexobj(x) for x in arguments):
        return "it is not real"
    rng, outputs = np.random.default_rng(0), pb.eval_shape(lambda x: ours.run(x, pb.array), reals)
    weights = [rng.uniform(size=x.shape).astype(x.dtype) for x in outputs]
    given = pb.realize([convert(x, pb.array) for x in (reals, weights)])
    value, gradient = (time_calls(pb.jit(g), lambda: given, realize) for g in (ours, pb.grad(ours)))
    error = f"{find_error(plain, ours, reals, weights):.0e}" if checks else ""
    first, own, cost = gradient[0], min(value[1:]), min(gradient[1:])
    return f"{first:8.2f}{own * 1e3:10.3f}{cost * 1e3:10.3f}{cost / own:7.1f}{error:>7}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--presets", default="S,M")
    options = parser.parse_intermixed_args()
    print(f"{'':28}first, s     f, ms  grad, ms  ratio  error")
    for name in options.names or sorted(x.stem for x in options.checkout.glob("bench_info/*.json")):
        for preset in options.presets.split(","):
            line = measure(Program(options.checkout, name), preset, checks=preset == "S")
            print(f"{name:26}{preset:2}{line}", flush=True)


if __name__ == "__main__":
    main()

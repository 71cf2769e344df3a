"""Time a transformer's training step compiled for any length, beside one for that length alone.

The two take turns in one process. The exit status is 1 if the general step misses its target.
"""

import statistics
import sys
import time
from collections.abc import Callable

from libraries import Pullback
from workloads import labels, transformer

import pullback as pb

MAX_RATIO = 1.15
LENGTHS = (17, 64, 100, 128, 250)
BATCH, WIDTH, VOCABULARY, TURNS = 8, 128, 256, 60


def new_step(lib: Pullback) -> Callable[[pb.Tensor], pb.Tensor]:
    loss, params = transformer(lib, layers=2, width=WIDTH, vocabulary=VOCABULARY)
    optimizer = pb.optim.Adam(params)

    def step(tokens: pb.Tensor) -> pb.Tensor:
        value, grads = pb.value_and_grad(loss)(params, tokens, tokens)
        optimizer.step(grads)
        return value

    return step


def main() -> int:
    lib, worst = Pullback(), 0.0
    named = pb.compile(new_step(lib), pb.Spec((BATCH, "length"), pb.int64))
    plain = pb.jit(new_step(lib))
    for length in (72, 96, 80):
        plain(labels(lib, VOCABULARY, BATCH, length)).item()
    for length in LENGTHS:
        steps = {"fixed": pb.jit(new_step(lib)), "jit": plain, "compile": named}
        tokens, times = labels(lib, VOCABULARY, BATCH, length), {name: [] for name in steps}
        for _ in range(TURNS):
            for name, step in steps.items():
                start = time.perf_counter()
                step(tokens).item()
                times[name].append(time.perf_counter() - start)
        fixed, *general = map(statistics.median, times.values())
        worst = max(worst, *(each / fixed for each in general))
        ratios = "jit {:.2f}x, compile {:.2f}x".format(*(each / fixed for each in general))
        print(f"length {length:3}: fixed {fixed * 1e3:6.2f} ms, {ratios}", flush=True)
    return int(worst > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())

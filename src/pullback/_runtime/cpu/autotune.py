"""Autotuning: planning a program as if for slightly different machines, and timing the plans."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from pullback._loops.machine import Machine
from pullback._runtime.cpu.execution_plan import ExecutionPlan
from pullback._support import memory
from pullback._support.dtypes import Array

Run = Callable[[list[Array]], Any]

SECONDS = 0.1  # for each comparison
MIN_TURNS = 3
LONGEST_RUN = 2.0  # seconds; tuning a slower program would take minutes
MARGIN = 0.97  # a smaller gain is as likely to be noise


def _with_target(machine: Machine, **changes: int) -> Machine:
    return machine._replace(target=machine.target._replace(**changes))


def _blocks(machine: Machine) -> Iterator[Machine]:
    """Of the nests that run together."""
    for size in (machine.block_bytes // 4, machine.block_bytes * 4):
        yield machine._replace(block_bytes=size)


def _panels(machine: Machine) -> Iterator[Machine]:
    """Of products."""
    for quarters in (1, 2, 6):
        yield _with_target(machine, cache_bytes=machine.target.cache_bytes * quarters // 4)


def _vectors(machine: Machine) -> Iterator[Machine]:
    """Short rows fill narrow vectors better, and some processors slow down for the widest."""
    if machine.target.vector_bytes == 64:
        yield _with_target(machine, vector_bytes=32, registers=16)


def _threads(machine: Machine) -> Iterator[Machine]:
    if machine.threads > 1:
        yield machine._replace(threads=machine.threads // 2)


CHOICES = _blocks, _panels, _vectors, _threads


def _seconds(run: Run, arrays: list[Array]) -> float:
    copies = list(map(memory.copy, arrays))  # a plan may write over its inputs
    start = time.perf_counter()
    run(copies)
    return time.perf_counter() - start


def _beats(new: Run, old: Run, arrays: list[Array]) -> bool:
    """They take turns, so that a busy spell of the machine hits both."""
    ratios, end = list[float](), time.perf_counter() + SECONDS
    while len(ratios) < MIN_TURNS or time.perf_counter() < end:
        ratios.append(_seconds(new, arrays) / max(_seconds(old, arrays), 1e-9))
    return sorted(ratios)[len(ratios) * 3 // 4] < MARGIN


def fastest(
    best: ExecutionPlan,
    script_for: Callable[[Machine], ExecutionPlan],
    runner: Callable[[ExecutionPlan], Run],
    arrays: list[Array],
) -> ExecutionPlan:
    """Each choice is made once, with the winners of those before it."""
    if _seconds(runner(best), arrays) > LONGEST_RUN:
        return best
    for choice in CHOICES:
        for script in map(script_for, choice(best.machine)):
            if _beats(runner(script), runner(best), arrays):
                best = script
    return best

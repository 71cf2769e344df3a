"""The NumPy interpreter: the tier for small graphs, and the meaning of every program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback._ir.node import Node, Step
from pullback._ir.program import Program, memoize_on_program
from pullback._support import memory
from pullback._support.dtypes import INEXACT, Array, canonical
from pullback._support.options import options


class Interpreter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._plans: dict[bool, list[tuple[Any, ...]]] = {}  # by whether they look for NaNs

    def _plan(self, check_nans: bool) -> list[tuple[Any, ...]]:
        """For each step: a function, its one or two operands, and the values last used there."""
        program, plan = self.program, list[tuple[Any, ...]]()
        last_use = {index: at for at, step in enumerate(program.steps) for index in step.inputs}
        for index in program.outputs:
            last_use.pop(index, None)
        for at, step in enumerate(program.steps):
            function, op = step.op.numpy(step), step.op
            dead = [index for index in step.inputs if last_use.get(index) == at]
            if check_nans and step.dtype in INEXACT and not op.takes_over:
                function = partial(_add_nan_check, step, function)
            if op.overwrites or op.takes_over or not 0 < len(step.inputs) <= 2:
                plan.append((partial(_any_step, step, function, dead), None, None, ()))
            else:
                plan.append((function, *(*step.inputs, None)[:2], dead))
        return self._plans.setdefault(check_nans, plan)

    def __call__(self, values: list[Any]) -> list[Any]:
        """Takes over the list `values`. An array that nothing else holds may be overwritten."""
        plan = self._plans.get(options.check_nans) or self._plan(options.check_nans)
        for function, first, second, dead in plan:
            if second is not None:
                values.append(function(values[first], values[second]))
            else:
                values.append(function(values if first is None else values[first]))
            for index in dead:
                values[index] = None
        return [values[index] for index in self.program.outputs]


def _any_step(step: Step, function: Callable[..., Any], dead: list[int], values: list[Any]) -> Any:
    operands = [values[index] for index in step.inputs]
    for index in dead:
        values[index] = None
    if step.op.overwrites and not memory.is_exclusive(operands, 0):
        operands[0] = memory.copy(operands[0])
    return function(operands) if step.op.takes_over else function(*operands)


def _add_nan_check(step: Step, function: Callable[..., Any], *operands: Any) -> Any:
    return run_checking_nans(step, function, list(operands))


def run_checking_nans(step: Step, function: Callable[..., Any], operands: list[Any]) -> Any:
    sources = [x for x in operands if not isinstance(x, list) and x.dtype in INEXACT]
    innocent = not sources or any(np.isnan(x).any() for x in sources)
    result = function(*operands)
    if not innocent and np.isnan(result).any():
        raise FloatingPointError(f"{step.op.name} made a NaN, at {step.source.quote()}")
    return result


@memoize_on_program
def interpreter(program: Program) -> Interpreter:
    return Interpreter(program)


def run(program: Program, arrays: list[Any]) -> list[Array]:
    """The results as contiguous arrays. It takes over the list, as `Interpreter` does."""
    with np.errstate(all="ignore"):
        return [compact(value) for value in interpreter(program)(arrays)]


def compact(value: Any) -> Any:
    """A contiguous array. A small view is copied: it would keep its base alive and unwritable."""
    array = np.asarray(value)
    base = array.base
    if array.flags.c_contiguous and (
        base is None or 2 * array.nbytes >= getattr(base, "nbytes", 0)
    ):
        return array
    return memory.copy(array)


def through_graph(body: Callable[[list[Node]], Sequence[Node]], arrays: Sequence[Any]) -> list[Any]:
    """The NumPy implementation of a primitive that `body` defines by other primitives."""
    types = [(x.shape, canonical(x.dtype)) for x in arrays]
    return interpreter(Program.build(types, body))(list(arrays))

"""Primitives that stand for a formula in other primitives, and have a derivative of their own."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from pullback._ir.node import Node, Params, Primitive, Step, Type
from pullback._ir.program import Program
from pullback._primitives.views import raise_rank, shift_axes, with_batch
from pullback._support.dtypes import canonical


class Composite(Primitive):
    """Its `expansion` is its meaning on both tiers, and is never differentiated.

    So the formula may rescale and select freely, and eager code makes one node for all of it. The
    first parameter is a tuple of axes. Further inputs broadcast against the first.
    """

    def numpy(self, step: Step) -> Callable[..., Any]:
        def run(*arrays: Any) -> Any:
            types = tuple([(x.shape, canonical(x.dtype)) for x in arrays])
            steps, result = _plan(self, step.params, types)
            values = list(arrays)
            for function, inputs in steps:
                values.append(function(*[values[at] for at in inputs]))
            return values[result]

        return run

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        x = with_batch(inputs[0], batched[0], inputs[batched.index(True)].shape[0])
        pairs = zip(inputs[1:], batched[1:], strict=True)
        rest = (raise_rank(y, x.ndim) if has else y for y, has in pairs)
        return self.bind((x, *rest), (shift_axes(params[0]), *params[1:]))


@lru_cache(256)
def _plan(op: Any, params: Params, types: tuple[Type, ...]) -> tuple[list[Any], int]:
    """The steps of the formula. An `Interpreter` would let `check_nans` see discarded NaNs."""
    program = Program.build(types, lambda inputs: [op.expansion(inputs, params)])
    return [(step.op.numpy(step), step.inputs) for step in program.steps], program.outputs[0]

"""Making a function of many nodes cost one node, and on small matrices one call of NumPy."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Type
from pullback._ir.program import Program, emit
from pullback._ir.sizes import Shape
from pullback._ir.source import Source, here
from pullback._primitives.higher_order import Batch, HigherOrder, call
from pullback._primitives.linalg.matrices import stack_work
from pullback._primitives.masks import Mask
from pullback._support.dtypes import Array
from pullback._tensor.tensor import Tensor, wrap
from pullback._transforms.batching import batch_program

# From the operands and then the options, to one result or several.
Build = Callable[..., Node | Sequence[Node]]


class Shortcut(HigherOrder):
    """A program on inputs that are not traced, and so have no tangents. Its other parameters are
    a NumPy function that does the same, if there is one, and the options for that.
    """

    inlined = True

    def numpy(self, step: Step) -> Callable[..., Any]:
        program, quick, *options = step.params
        if quick is None:
            return interpreter(program)

        def run(arrays: list[Array]) -> Any:
            try:
                found = quick(*arrays, *options)
            except np.linalg.LinAlgError:
                pass  # the program words the error
            else:
                return found if isinstance(found, tuple) else [found]
            return interpreter(program)(arrays)

        return run

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        program, marks = batch_program(params[0], batched, batch)  # vmap batches random draws too
        return program.apply(*inputs), marks

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        shapes = [*inputs, *(shape for shape, _ in step.shape)]
        return max(
            stack_work(shape, 128) if step.params[1] else stack_work(shape) for shape in shapes
        )


SHORTCUT = Shortcut("shortcut")


@lru_cache(maxsize=512)
def _program(build: Build, options: Params, line: Source, *types: Type) -> Program:
    """Its steps name the user's `line`, so each line needs its own."""

    def body(inputs: list[Node]) -> Sequence[Node]:
        built = build(*inputs, *options)
        return [built] if isinstance(built, Node) else built

    return Program.build(types, body)


def computed(
    build: Build, operands: Sequence[Node], *options: Any, quick: Callable[..., Any] | None = None
) -> list[Tensor]:
    """The results of `build(*operands, *options)`, which `quick` gives for NumPy arrays."""
    program = _program(build, options, here(), *[x.type for x in operands])
    if any(x.flags for x in operands):
        return list(map(wrap, call(program, operands)))
    return list(map(wrap, emit(SHORTCUT, operands, program, quick, *options)))

"""`pb.kernel`."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import update_wrapper
from types import FrameType
from typing import Any

from pullback._array.arguments import shape_of
from pullback._control.kernel_loops import CUSTOM_KERNEL
from pullback._ir.loop_ops import IF, LOOP
from pullback._ir.node import constant, placeholder
from pullback._ir.source import here
from pullback._primitives.arithmetic import add, cast, maximum, minimum
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.opaque import Use
from pullback._primitives.reductions import identity
from pullback._support.dtypes import KIND, accumulator_type, int64, uint64
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import assign, read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, is_array, rebuild
from pullback._tracing.callback import name_of, place_results, results_like
from pullback._tracing.custom_kernel.recording import (
    Elements,
    KernelScope,
    Nested,
    jumps_out,
    running,
    scalar,
)
from pullback._tracing.custom_kernel.translation import Translation, from_outside


class kernel:  # noqa: N801 (it reads as a function)
    """Compile a function of single elements into a kernel that runs over a grid.

    `f(*point, *args, *outputs)` runs once for each point of the grid, in no set order, on the
    device of the arguments. It reads and writes single elements, computes with the elementwise
    functions, and returns nothing. It loops with `kernel.range` and branches with `kernel.when`.
    Kernels work under `jit`, `vmap` and `grad`. See docs/custom.md.

    >>> @pb.kernel
    ... def row_norms(i, x, out):
    ...     out[i] = pb.sqrt(pb.kernel.sum(x[i, j] ** 2 for j in pb.kernel.range(x.shape[1])))
    >>> x = pb.asarray([[3.0, 4.0], [5.0, 12.0]])
    >>> row_norms(x, grid=2, out=pb.Spec(2, x.dtype)).tolist()
    [5.0, 13.0]
    """

    def __init__(self, f: Callable[..., None], /) -> None:
        if not callable(f):
            raise TypeError(f"kernel: expected a function, not {type(f).__name__}")
        update_wrapper(self, f, updated=())
        self._f = f

    def __call__(self, *args: Any, grid: Any, out: Any) -> Any:
        """Run the kernel.

        Args:
            *args: The inputs, which are read-only. A kernel cannot close over tensors.
            grid: A shape. `f` gets one index for each of its axes.
            out: A `Spec`, or a tuple of them, for the outputs, which start as zeros.

        Returns:
            The outputs, in the structure of `out`.

        Raises:
            TypeError: If `f` returns a value, or uses Python's `if` on one.
            IndexError: If an index is out of range when the kernel runs.
        """
        extents, (structure, types) = shape_of("kernel", grid), results_like("kernel", out)
        given = FlatTree(args, is_array, whole=True)
        inputs = list(map(node_of, given.leaves))
        point = [placeholder((), int64) for _ in extents]
        with (root := KernelScope("a kernel")):
            arrays = [
                Elements(root, number, *type_, output=number >= len(inputs))
                for number, type_ in enumerate([*(x.type for x in inputs), *types])
            ]
            read_only = (x if x.ndim else x[()] for x in arrays[: len(inputs)])
            outputs = rebuild(structure, iter(arrays[len(inputs) :]))
            returned = self._f(
                *map(wrap, point),
                *rebuild(given.structure, read_only),
                *(outputs if isinstance(outputs, tuple | list) else [outputs]),
            )
            root.check_is_innermost()
        if returned is not None:
            raise TypeError(f"kernel: {name_of(self._f)} must store its results, not return them")
        if written := [cell for cell in root.cells.values() if cell._node is not cell.first]:
            raise from_outside(written[0].first.source)
        (translation := Translation(point, len(inputs))).block(root)
        code = translation.code(name_of(self._f), [dtype for _, dtype in types])
        use = Use(code, extents, tuple(shape for shape, _ in types), tuple(translation.sizes))
        return rebuild(structure, place_results(CUSTOM_KERNEL(*inputs, params=tuple(use)), inputs))

    @staticmethod
    def range(start: Any, stop: Any = None, step: int = 1, /) -> Iterator[Tensor]:
        """Python's `range`, as a loop of the kernel. Its bounds may be computed or loaded there."""
        running("pb.kernel.range")
        if not (step := operator.index(step)):
            raise ValueError("kernel: the step of a range must not be zero")
        bounds = (0, start) if stop is None else (start, stop)
        first, last = (wrap(cast(scalar("a bound", x, "iu"), int64)) for x in bounds)
        return _loop(first, last, step)

    @staticmethod
    def when(condition: Any, /) -> AbstractContextManager[None]:
        """`with pb.kernel.when(condition):` runs its block only where the condition holds."""
        running("pb.kernel.when")
        return _When(condition)

    @staticmethod
    def sum(terms: Iterable[Any], /) -> Tensor:
        """The sum of a generator expression, which may loop with `pb.kernel.range`."""
        return _reduced("sum", add, terms)

    @staticmethod
    def max(terms: Iterable[Any], /) -> Tensor:
        """Like `sum`, for the greatest term. After no steps, it is the least value of its type."""
        return _reduced("max", maximum, terms)

    @staticmethod
    def min(terms: Iterable[Any], /) -> Tensor:
        """Like `sum`, for the least term. After no steps, it is the greatest value of its type."""
        return _reduced("min", minimum, terms)


def _loop(first: Tensor, last: Tensor, step: int) -> Iterator[Tensor]:
    bounds: Any = (first, last) if step == 1 else (0, -((first - last) // step))
    node = placeholder((), int64)
    body = Nested(LOOP, list(map(node_of, bounds)), node, sys._getframe(1))
    yield (counter := wrap(node) if step == 1 else first + wrap(node) * step)
    body.close(counter)


class _When(AbstractContextManager[None]):
    def __init__(self, condition: Any) -> None:
        self._condition = wrap(scalar("a condition", condition, "b"))

    def __enter__(self) -> None:
        frame: FrameType = sys._getframe(1)
        if jumps_out(frame.f_code, frame.f_code.co_filename, frame.f_lineno):
            raise TypeError(
                f"kernel: return, break and continue cannot leave the block at {here().quote()}\n"
                "Put the rest under the opposite condition."
            )
        self._body = Nested(IF, [read(self._condition)], None, frame)

    def __exit__(self, kind: Any, *error: object) -> None:
        if kind is None:
            self._body.close()


def _reduced(name: str, combine: Elementwise, terms: Iterable[Any]) -> Tensor:
    block, total = running(f"pb.kernel.{name}"), None
    for term in terms:  # this runs inside the loops that the terms come from
        node = scalar("a term", term)
        if total is None:
            own = dtype = node.dtype
            if combine is add and KIND[own] in "biu":
                dtype = uint64 if KIND[own] == "u" else int64
            total = wrap(
                constant(identity(combine, accumulator_type(dtype)), accumulator_type(dtype))
            )
            total._scope = block
        elif node.dtype is not own:
            raise TypeError(f"kernel: the terms of a {name} are both {own} and {node.dtype}")
        assign(total, combine(read(total), cast(node, accumulator_type(dtype))))
    if total is None:
        raise ValueError(f"kernel: a {name} has no terms, and so no type, at {here().quote()}")
    return wrap(cast(read(total), dtype))

"""Rewriting a program so that it needs no Python, or saying which step does."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pullback._control.attention import FlashAttention
from pullback._control.dynamic_loop import DYNAMIC_WHILE
from pullback._control.kernel_loops import CUSTOM_KERNEL
from pullback._control.scan import scan
from pullback._export.capture import Captured, refuse
from pullback._export.factorizations import LOOPS, factorize_in_loops
from pullback._export.fourier import transform_in_loops
from pullback._export.native.targets import OWN_SIDE, BuildTarget
from pullback._export.rewrites import (
    describe_step,
    fail_at_limit,
    find_capacity,
    fold_empty,
    rewrite,
)
from pullback._ir.data_sizes import measure
from pullback._ir.loop_ops import Invocation
from pullback._ir.node import Node, Step, constant
from pullback._ir.program import Program, emit, replay
from pullback._ir.sizes import Dim, Shape, ceiling, find_bounded, names_in
from pullback._loops.plan import find_symbolic_sizes
from pullback._loops.simplify import expand
from pullback._primitives.arithmetic import minimum
from pullback._primitives.extern import DecomposableCall, ExternCall
from pullback._primitives.fourier import Fourier
from pullback._primitives.higher_order import types_of
from pullback._primitives.indexing import gather
from pullback._primitives.sorting import Sort
from pullback._primitives.views import (
    concat,
    full,
    inverse,
    iota,
    narrow,
    permute,
    reshape,
    update,
    whole,
    zeros,
)
from pullback._runtime.cpu.extern import has_native, make_native
from pullback._runtime.cpu.native import Address
from pullback._support.dtypes import KIND, extremes, int64
from pullback._tensor.degeneracy.extrapolation import LIMIT

CHUNK, MAX_CHUNKED = 16, 4096  # small problems that fill a vector, and the elements of such a one


def _sort_padded(step: Step, x: Node) -> Node:
    """The padding sorts last, since the sort is stable. Its axis is the last."""
    axis, descending, count = step.params
    lowest, highest = extremes(x.dtype)
    fill = lowest if descending else math.nan if KIND[x.dtype] == "f" else highest
    padded = update(full(map(find_capacity, x.shape), fill, x.dtype), x, whole(x.shape))
    result = step.op.bind((padded,), (axis, descending, padded.shape[axis]))
    for at, size in enumerate((*x.shape[:-1], count)):
        result = narrow(result, at, 0, size)
    return result


class _Legalizer:
    def __init__(self, target: BuildTarget) -> None:
        self._target = target

    def __call__(self, step: Step, operands: list[Node]) -> Any:
        op, title = step.op, self._target.title
        if op is DYNAMIC_WHILE:
            refuse(title, "a loop whose carry changes its size", step, "Pad it to a fixed size.")
        if op is measure and not step.params[0].atom.most:
            remedy = "Its memory is planned beforehand. Use a fixed or a named size."
            refuse(title, "a size that depends on data and has no bound", step, remedy)
        shapes = step.shape if step.dtype is not None else tuple(x for x, _ in step.shape)
        if step.dtype is not None and None in map(find_capacity, shapes):
            refuse(title, f"`{op.name}` at a size that has no bound", step)
        varies = find_bounded((shapes, *(x.shape for x in operands)))
        if op is LIMIT:
            return fail_at_limit(step)
        if isinstance(op, Sort) and varies:
            return _sort_padded(step, *operands)
        if isinstance(op, FlashAttention):
            if varies:
                return self._inline(lambda xs: op.definition(xs, *step.params), operands)
        elif isinstance(op, ExternCall) and op is not CUSTOM_KERNEL:
            return self._call_extern(step, operands)
        return replay(step, operands)

    def _call_extern(self, step: Step, operands: list[Node]) -> list[Node]:
        """Its code and tables are made for known sizes."""
        if not has_native(step):
            refuse(self._target.title, f"{describe_step(step)}, which calls Python", step)
        types = tuple(types_of(operands))
        is_symbolic, is_empty = names_in((types, step.params)), [0 in x for x, _ in types]
        if all(0 in shape for shape, _ in step.shape):
            return [zeros(*type_) for type_ in step.shape]
        if isinstance(step.op, DecomposableCall) and (is_symbolic or any(is_empty)):
            return step.op.decompose(operands, step.params)
        if any(is_empty) and not is_symbolic:
            return fold_empty(step, operands)
        if is_symbolic:
            return self._call_in_chunks(step, operands)
        native = make_native(Invocation(step, types), self._target.describe(self._target.cpus[0]))
        assert native
        if any(type(x) is Address and type(x.target) is str for x in native.constants):  # LAPACK
            is_small = min(types[-1][0][-2:]) <= OWN_SIDE
            if step.op.name in LOOPS and (is_small or not self._target.is_hosted):
                return self._inline(partial(factorize_in_loops, step), operands)
            if not self._target.is_hosted:
                refuse(self._target.title, f"{describe_step(step)}, which needs LAPACK", step)
        return emit(step.op, operands, *step.params)

    def _inline(
        self, build: Callable[[list[Node]], list[Node]], operands: list[Node]
    ) -> list[Node]:
        return rewrite(expand(Program.build(types_of(operands), build)), self).apply(*operands)

    def _call_in_chunks(self, step: Step, operands: list[Node]) -> list[Node]:
        """A loop over a stack of any length, with a fixed number of its elements in each step."""
        x, params = operands[0], step.params
        if isinstance(step.op, Fourier) and names_in(params):
            return self._inline(lambda xs: transform_in_loops(step, *xs), operands)
        if isinstance(step.op, Fourier) and (kept := params[2]):
            order = [*range(x.ndim - kept, x.ndim), *range(x.ndim - kept)]
            moved = step.op.bind((permute(x, order),), (*params[:2], 0))
            step = step._replace(params=moved.params, shape=moved.shape)
            return [permute(self._call_extern(step, [*moved.inputs])[0], inverse(order))]
        rank = x.ndim - (len(params[0]) if isinstance(step.op, Fourier) else 2)
        stack, cores = x.shape[:rank], [y.shape[rank:] for y in operands]
        if names_in((*cores, params)):
            if step.op.name in LOOPS:
                return self._inline(partial(factorize_in_loops, step), operands)
            remedy = "Only the axes that it maps over may vary. Give the others fixed sizes."
            refuse(self._target.title, f"{describe_step(step)} at a size that varies", step, remedy)
        count, width = math.prod(stack), CHUNK if math.prod(cores[0]) <= MAX_CHUNKED else 1
        steps = ceiling(count, width)
        rows = reshape(minimum(iota(steps * width), constant(count - 1, int64)), (steps, width))
        flat = [reshape(y, (count, *core)) for y, core in zip(operands, cores, strict=True)]

        def run(carry: list[Node], index: list[Node]) -> tuple[list[Node], list[Node]]:
            chunk = [gather(y, index, [0]) for y in flat]
            shapes = step.op.infer(tuple(chunk), params)[0]
            return carry, self._call_extern(step._replace(shape=shapes), chunk)

        def join(y: Node) -> Node:
            core: Shape = y.shape[2:]
            return reshape(narrow(reshape(y, (steps * width, *core)), 0, 0, count), stack + core)

        return list(map(join, scan(run, [], [rows], flat, steps, False)[1]))


def legalize(captured: Captured, target: BuildTarget) -> Program:
    """A result whose size depends on data comes flat, at the start of the most that it can have.
    The shapes of those follow the other outputs.
    """
    program = rewrite(expand(captured.program), _Legalizer(target))

    def run(inputs: list[Node]) -> list[Node]:
        outputs, shapes = program.apply(*inputs), []
        for at, x in enumerate(outputs):
            if find_bounded(x.shape):
                room = zeros((math.prod(map(find_capacity, x.shape)),), x.dtype)
                outputs[at] = update(room, reshape(x, (x.size,)), whole((x.size,)))
                shapes.append(concat([reshape(constant(n, int64), (1,)) for n in x.shape], 0))
        return outputs + shapes

    return Program.build(program.inputs, run)


def find_limits(target: BuildTarget, captured: Captured) -> list[Dim]:
    """Sizes such as `n - 1` must be positive too, since kernels never meet empty tensors."""
    sizes = find_symbolic_sizes(legalize(captured, target))
    return [*captured.conditions, *(size - 1 for size in sizes)]

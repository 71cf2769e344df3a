"""Turning each root, with all that is inlined into it, into loop nests."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._control.attention import FlashAttention, attention_forward
from pullback._ir.node import CONSTANT, Node, Step
from pullback._ir.sizes import broadcast_shapes, row_major
from pullback._loops.affine import (
    Form,
    Index,
    SplitLoop,
    broadcast_index,
    combination,
    flatten,
    unflatten,
)
from pullback._loops.ir import ATTENTION_LOOPS, Access, Buffer, Invocation, Nest
from pullback._loops.materialize import unshaped, views_of_product
from pullback._primitives.arithmetic import barrier, where
from pullback._primitives.contraction import matmul
from pullback._primitives.custom_kernel import CUSTOM_KERNEL
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import check_index, gather, scatter
from pullback._primitives.opaque import Use
from pullback._primitives.reductions import Cumulative, Reduce, argsort
from pullback._primitives.views import (
    along,
    broadcast,
    concat,
    inverse,
    iota,
    permute,
    replace_axes,
    reshape,
    slice_,
    update,
    without,
    zeros,
)
from pullback._primitives.windows import windows
from pullback._support import dtypes
from pullback._support.dtypes import DType


class _NeedsMemory(Exception):  # noqa: N818 (it is a request, not an error)
    """The nodes in `args` cannot be inlined here."""


class _Body:
    """Builds one nest. Each axis is one loop, or several where a reshape splits it."""

    def __init__(
        self,
        buffers: dict[Node, Buffer],
        root: Node,
        factors: list[list[int]],
        reduced: Sequence[int],
    ) -> None:
        self.buffers, self.root = buffers, root
        self.loops = [(axis, extent) for axis, own in enumerate(factors) for extent in own]
        self.nest = Nest([n for _, n in self.loops], [axis in reduced for axis, _ in self.loops])
        self.nest.sources[root.source] = None
        self.ranges: dict[int, int] = {}  # of the computed indices
        self.made: dict[tuple[Node, Index], int] = {}
        counters = iter(range(len(self.loops)))
        self.index = tuple(
            Form(0, tuple((next(counters), step) for step in row_major(tuple(own))))
            for own in factors
        )

    def addressed(
        self, kind: str, dtype: DType, buffer: Buffer | None, at: Form, *value: int
    ) -> int:
        strides, computed = [0] * len(self.loops), []
        for atom, coefficient in at.terms:
            if atom < 0:
                computed.append((~atom, coefficient))
            else:
                strides[atom] = coefficient
        access = Access(buffer, at.constant, tuple(strides), tuple(scale for _, scale in computed))
        return self.nest.add(kind, dtype, [*(op for op, _ in computed), *value], access)

    def store(self, buffer: Buffer, at: Form, value: int) -> None:
        self.addressed("store", buffer.dtype, buffer, at, value)

    def apply(self, name: str, dtype: DType, *args: int, params: tuple[Any, ...] = ()) -> int:
        return self.nest.add("apply", dtype, args, (name, params))

    def converted(self, value: int, dtype: DType) -> int:
        return value if self.nest.ops[value].dtype is dtype else self.apply("convert", dtype, value)

    def value(self, node: Node, index: Index) -> int:
        """The op that gives the element of `node` at `index`."""
        stored = node if node in self.buffers else unshaped(node)
        if stored in self.buffers and stored is not self.root:
            return self.addressed(
                "load", node.dtype, self.buffers[stored], flatten(index, node.shape)
            )
        if (node, index) not in self.made:
            self.made[node, index] = self._computed(node, index)
        return self.made[node, index]

    def _computed(self, node: Node, index: Index) -> int:
        op = node.op
        if op is CONSTANT and node.value is None:  # a symbolic size
            size = self.addressed("index", dtypes.int64, None, Form(node.params[0]))
            return self.converted(size, node.dtype)
        if op is CONSTANT:
            return self.nest.add("constant", node.dtype, (), node.params[0])
        if op is iota:
            return self.addressed(
                "index", node.dtype, None, combination([(index[0], node.params[2])], node.params[1])
            )
        if not isinstance(op, Elementwise):
            return self.value(node.inputs[0], self.source_index(node, index))
        if op is where and node.inputs[1] is node.inputs[2]:  # a check in its test still runs
            return self.value(node.inputs[1], broadcast_index(index, node.inputs[1].shape))
        args = [self.value(x, broadcast_index(index, x.shape)) for x in node.inputs]
        if op is barrier:
            return args[0]
        self.nest.sources[node.source] = None
        if op is check_index:
            return self.nest.add("check", node.dtype, args, (*node.params, node.source))
        return self.apply(
            op.name, node.dtype, *args, params=tuple(p for p in node.params if type(p) is int)
        )

    def source_index(self, node: Node, index: Index) -> Index:
        """Where a view or gather reads its input."""
        x = node.inputs[0]
        if node.op is permute:
            return tuple(index[axis] for axis in inverse(node.params[0]))
        if node.op is broadcast:
            return broadcast_index(index, x.shape)
        if node.op is slice_:
            return windowed(index, node.params[0])
        if node.op is windows:
            axis, _, stride, _, dilation = node.params
            place = combination(zip(index[axis : axis + 2], (stride, dilation), strict=True))
            return replace_axes(index, axis, place, count=2)
        if node.op is gather:
            return self.selected(x, node.inputs[1:], node.params[0], index)
        assert node.op is reshape, node.op
        found = unflatten(
            flatten(index, node.shape),
            x.shape,
            lambda a: self.ranges[a] if a < 0 else self.loops[a][1],
        )
        if found is None:
            raise _NeedsMemory(x)
        return found

    def selected(
        self, x: Node, indices: Sequence[Node], axes: Sequence[int], index: Index
    ) -> Index:
        """The element of `x` that a gather or scatter has at `index`."""
        count = len(broadcast_shapes("index", *(i.shape for i in indices)))
        forms = dict(zip(without(range(x.ndim), axes), index[count:], strict=True))
        for axis, node in zip(axes, indices, strict=True):
            forms[axis] = self._as_form(
                self.value(node, broadcast_index(index[:count], node.shape)), x.shape[axis]
            )
        return tuple(forms[axis] for axis in range(x.ndim))

    def _as_form(self, number: int, size: int) -> Form:
        op = self.nest.ops[number]
        if op.kind == "constant":
            return Form(int(np.frombuffer(op.detail, np.int64)[0]))
        if op.kind == "index" and not op.args:  # a range, which is as good as a slice
            return Form(
                op.detail.offset, tuple(term for term in enumerate(op.detail.strides) if term[1])
            )
        self.ranges[~number] = size
        return Form(0, ((~number, 1),))


def windowed(index: Index, window: Sequence[tuple[int, int, int]]) -> Index:
    return tuple(
        combination([(form, step)], start)
        for form, (start, step, _) in zip(index, window, strict=True)
    )


class Lowering:
    """`buffers` has one for each root. Lowering adds those that turn out to be needed."""

    def __init__(self, buffers: dict[Node, Buffer]) -> None:
        self.buffers = buffers

    def nests(self, root: Node) -> list[Nest]:
        if root.op is update or root.op is scatter:
            return [self.fill(root.inputs[0], self.buffers[root], root), self._overwrite(root)]
        if root.op is concat:
            return self._concat(root)
        if isinstance(root.op, Reduce):
            return [self._reduce(root, root.op)]
        if isinstance(root.op, Cumulative) or root.op is argsort:
            return [self._along_axis(root)]
        if (chain := views_of_product(root)) and (
            root.op is matmul or chain[-1] not in self.buffers
        ):
            return [self._contract(root)]
        return [self.fill(root, self.buffers[root], root)]

    def _build(
        self,
        root: Node,
        shape: Sequence[int],
        reduced: Sequence[int],
        write: Callable[[_Body], None],
        intact: int = 0,
    ) -> Nest:
        """The last `intact` axes are one loop each, even if their size is 1."""

        def unsplit() -> list[list[int]]:
            return [[n] * (n != 1 or at >= len(shape) - intact) for at, n in enumerate(shape)]

        factors = unsplit()
        while True:
            body = _Body(self.buffers, root, factors, reduced)
            try:
                write(body)
            except SplitLoop as split:
                loop, period = split.args
                axis, extent = body.loops[loop]
                at = loop - sum(map(len, factors[:axis]))
                factors[axis][at : at + 1] = extent // period, period
            except _NeedsMemory as needs:
                self.buffers.update((x, Buffer(x.size, x.dtype)) for x in needs.args)
                factors = unsplit()
            else:
                return body.nest.keeping(lambda _: True).coarsened()

    def fill(self, node: Node, target: Buffer, root: Node) -> Nest:
        """Write all of `node` to `target`."""
        return self._build(
            root,
            node.shape,
            (),
            lambda b: b.store(target, flatten(b.index, node.shape), b.value(node, b.index)),
        )

    def routine(self, node: Node, results: Sequence[Buffer]) -> Nest:
        """A user's kernel has a loop over its points, and also reads its results."""
        own = node.op is CUSTOM_KERNEL
        nest = Nest([math.prod(Use(*node.params).grid)] if own else [], [False] * own)
        nest.sources[node.source] = None
        read = [*(self.buffers[unshaped(x)] for x in node.inputs), *(results if own else ())]
        inputs = [nest.add("load", x.dtype, (), Access(x, 0, (0,) * own)) for x in read]
        step = Step(node.op, (), node.params, node.shape, node.dtype, node.source)
        call = nest.add(
            "routine", dtypes.bool_, inputs, Invocation(step, [x.type for x in node.inputs])
        )
        for buffer in results:
            nest.add("store", buffer.dtype, [call], Access(buffer, 0, (0,) * own))
        return nest

    def cleared(self, node: Node, results: Sequence[Buffer]) -> list[Nest]:
        """The outputs of a user's kernel start as zeros, unless it surely stores all of one."""
        use = Use(*node.params)
        outputs = zip(results, use.shapes, use.code.covered, strict=True)
        return [
            self.fill(zeros((buffer.size,), buffer.dtype), buffer, node)
            for buffer, shape, covered in outputs
            if buffer.size and not (covered and shape == use.grid)
        ]

    def attention(self, node: Node, op: FlashAttention, results: Sequence[Buffer]) -> Nest:
        """Loops over the stack, then the queries, the keys, and the features of keys and values."""
        (*stack, m, d), (n, e) = node.inputs[0].shape, node.inputs[2].shape[-2:]
        inputs, outputs = op.axes(*node.params)

        def write(b: _Body) -> None:
            def index(axes: str) -> Index:
                own = dict(zip("mnde", b.index[len(stack) :], strict=True))
                return (*b.index[: len(stack)], *map(own.__getitem__, axes))

            def operand(x: Node, axes: str) -> int:
                try:
                    return b.value(x, index(axes))
                except SplitLoop as split:
                    if b.loops[split.args[0]][0] < len(stack):
                        raise
                    raise _NeedsMemory(x) from None

            args = list(map(operand, node.inputs, inputs))
            for at, (buffer, axes) in enumerate(zip(results, outputs, strict=True)):
                result = b.nest.add("attend", buffer.dtype, args, at)
                b.store(buffer, flatten(index(axes), node.shape[at][0]), result)

        shared = range(len(stack) + (op is attention_forward), len(stack) + ATTENTION_LOOPS)
        return self._build(node, (*stack, m, n, d, e), shared, write, ATTENTION_LOOPS)

    def _concat(self, root: Node) -> list[Nest]:
        (axis,), start, nests = root.params, 0, []
        for x in root.inputs:
            window = along(root.shape, axis, start, x.shape[axis])
            start += x.shape[axis]

            def write(b: _Body, x: Node = x, window: Any = window) -> None:
                b.store(
                    self.buffers[root],
                    flatten(windowed(b.index, window), root.shape),
                    b.value(x, b.index),
                )

            nests.append(self._build(root, x.shape, (), write))
        return nests

    def _overwrite(self, root: Node) -> Nest:
        (x, new, *indices), target = root.inputs, self.buffers[root]

        def write(b: _Body) -> None:
            value = b.value(new, b.index)
            place = (
                windowed(b.index, root.params[0])
                if root.op is update
                else b.selected(x, indices, root.params[0], b.index)
            )
            # If the old tensor is read first, into memory, it can then be updated in place.
            late = [y for y in map(unshaped, (new, *indices)) if y not in self.buffers and y.inputs]
            if late and self.buffers.get(unshaped(x)) in b.nest.reads:
                raise _NeedsMemory(*late)
            at = flatten(place, root.shape)
            if root.op is scatter and (combine := root.params[1]):
                value = b.apply(
                    combine.name, root.dtype, b.addressed("load", root.dtype, target, at), value
                )
            b.store(target, at, value)

        return self._build(root, new.shape, (), write)

    def _reduce(self, root: Node, op: Reduce) -> Nest:
        (x,), (axes,) = root.inputs, root.params

        def write(b: _Body) -> None:
            term = b.converted(b.value(x, b.index), dtypes.accumulator_type(x.dtype))
            total = b.nest.add("reduce", dtypes.accumulator_type(x.dtype), [term], op.combine.name)
            b.store(
                self.buffers[root],
                flatten(without(b.index, axes), root.shape),
                b.converted(total, x.dtype),
            )

        return self._build(root, x.shape, axes, write)

    def _along_axis(self, root: Node) -> Nest:
        (x,), op = root.inputs, root.op

        def write(b: _Body) -> None:
            value = b.value(x, b.index)
            if isinstance(op, Cumulative):
                carried = op.carried(x.dtype)
                value = b.nest.add(
                    "running", carried, [b.converted(value, carried)], op.combine.name
                )
            elif sum(b.nest.reduced) > 1:
                raise _NeedsMemory(unshaped(x))
            else:
                value = b.nest.add("sort", root.dtype, [value])
            b.store(
                self.buffers[root], flatten(b.index, root.shape), b.converted(value, root.dtype)
            )

        return self._build(root, x.shape, root.params, write)

    def _contract(self, root: Node) -> Nest:
        *views, product = views_of_product(root)
        a, b = product.inputs

        def write(body: _Body) -> None:
            index, k = body.index[:-1], body.index[-1]
            for view in views:
                index = body.source_index(view, index)
            *stack, m, n = index
            terms = body.value(a, (*stack, m, k)), body.value(b, (*stack, k, n))
            total = body.nest.add("reduce", root.dtype, terms, "dot")
            body.store(self.buffers[root], flatten(body.index[:-1], root.shape), total)

        return self._build(root, (*root.shape, a.shape[-1]), [root.ndim], write)

"""Lowering: each materialised node, with all that is inlined into it, becomes loop nests."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pullback._control.attention import FlashAttention, attention_forward
from pullback._ir.loop_ops import (
    ATTEND,
    DOT,
    EXTERN,
    LOAD,
    REDUCE,
    SCAN,
    SORT,
    STORE,
    Access,
    Combiner,
    Invocation,
    Op,
    Ranking,
)
from pullback._ir.node import Node, Step, walk
from pullback._ir.sizes import Name, size_hint
from pullback._loops import tuning
from pullback._loops.affine import (
    Index,
    SplitLoop,
    flatten,
    index_into_window,
)
from pullback._loops.custom_kernel import lower_custom_kernel
from pullback._loops.expressions import NeedsMemory, NestBuilder
from pullback._loops.heuristics.contraction import as_contraction
from pullback._loops.in_place import strip_reshape
from pullback._loops.ir import ATTENTION_LOOPS, Buffer, Nest, Stage
from pullback._loops.materialize import (
    find_views_of_matmul,
    has_long_piece,
    is_interleaved,
)
from pullback._loops.stages import Pieces
from pullback._primitives.contraction import matmul
from pullback._primitives.indexing import may_repeat, scatter
from pullback._primitives.opaque import Use
from pullback._primitives.reductions import Cumulative, Reduce
from pullback._primitives.sorting import Sort, argsort
from pullback._primitives.views import (
    along,
    are_apart,
    concat,
    is_blank,
    slice_,
    update,
    without,
    zeros,
)
from pullback._support import dtypes


class Lowering:
    """`buffers` has one for each materialised node, and gets those that turn out to be needed.

    The concatenations and updates that are `by_pieces` get a nest for each operand. `names` has
    the value of each local name.
    """

    def __init__(
        self, buffers: dict[Node, Buffer], by_pieces: Collection[Node], names: Mapping[Name, Buffer]
    ) -> None:
        self.buffers, self._by_pieces, self.names = buffers, by_pieces, names

    def lower(self, root: Node) -> Sequence[Stage]:
        if root.op is scatter or (root.op is update and root in self._by_pieces):
            return [*self.start(root.inputs[0], self.buffers[root], root), self._overwrite(root)]
        if root.op is concat and (root in self._by_pieces or has_long_piece(root)):
            nests = self._concat(root)
            return [Pieces(nests)] if len(nests) > tuning.MAX_STAGES else nests
        if isinstance(root.op, Reduce):
            return [self._reduce(root, root.op)]
        if isinstance(root.op, Cumulative | Sort):
            return [self._along_axis(root)]
        if (chain := find_views_of_matmul(root)) and (
            root.op is matmul or chain[-1] not in self.buffers
        ):
            with suppress(NeedsMemory):  # if the views are not affine, they read a stored matmul
                return [self._contract(root)]
        return [self.fill(root, self.buffers[root], root)]

    def _build(
        self,
        root: Node,
        shape: Sequence[int],
        reduced: Sequence[int],
        write: Callable[[NestBuilder], None],
        intact: int = 0,
    ) -> Nest:
        """The last `intact` axes are one loop each, even if their size is 1."""

        def unsplit() -> list[list[int]]:
            return [[n] * (n != 1 or at >= len(shape) - intact) for at, n in enumerate(shape)]

        factors = unsplit()
        while True:
            body = NestBuilder(self.buffers, root, factors, reduced)
            try:
                write(body)
            except SplitLoop as split:
                loop, period = split.args
                axis, extent = body.loops[loop]
                at = loop - sum(map(len, factors[:axis]))
                factors[axis][at : at + 1] = extent // period, period
            except NeedsMemory as needs:
                if all(x in self.buffers for x in needs.args):
                    raise
                self.buffers.update((x, Buffer(x.size, x.dtype)) for x in needs.args)
                factors = unsplit()
            else:
                return body.nest.prune().coalesce().bind_names(self.names)

    def fill(self, node: Node, target: Buffer, root: Node) -> Nest:
        """Write all of `node` to `target`."""
        return self._build(
            root,
            node.shape,
            (),
            lambda b: b.store(target, flatten(b.index, node.shape), b.value(node, b.index)),
        )

    def start(self, node: Node, target: Buffer, root: Node) -> list[Nest]:
        """`fill`, if there is anything to write."""
        return [] if is_blank(node) or not node.size else [self.fill(node, target, root)]

    def extern(self, node: Node, results: Sequence[Buffer]) -> Nest:
        nest = Nest([], [])
        nest.sources[node.source] = None
        read = (self.buffers[strip_reshape(x)] for x in node.inputs)
        inputs = [nest.add(LOAD, x.dtype, (), Access(x, 0, ())) for x in read]
        step = Step(node.op, (), node.params, node.shape, node.dtype, node.source)
        call = nest.add(
            EXTERN, dtypes.bool_, inputs, Invocation(step, [x.type for x in node.inputs])
        )
        for buffer in results:
            nest.add(STORE, buffer.dtype, [call], Access(buffer, 0, ()))
        return nest

    def custom_kernel(self, node: Node, results: Sequence[Buffer]) -> list[Nest]:
        """Its outputs start as zeros, unless it surely stores all of one."""
        use, inputs = Use(*node.params), (self.buffers[strip_reshape(x)] for x in node.inputs)
        outputs = zip(results, use.shapes, use.code.covered, strict=True)
        fills = [
            self.fill(zeros((buffer.size,), buffer.dtype), buffer, node)
            for buffer, shape, covered in outputs
            if buffer.size and not (covered and shape == use.grid)
        ]
        return [*fills, lower_custom_kernel(node, [*inputs, *results])]

    def attention(self, node: Node, op: FlashAttention, results: Sequence[Buffer]) -> Nest:
        """Loops over the stack, then the queries, the keys, and the features of keys and values."""
        (*stack, m, d), (n, e) = node.inputs[0].shape, node.inputs[2].shape[-2:]
        inputs, outputs = op.axes(*node.params)

        def write(b: NestBuilder) -> None:
            def index(axes: str) -> Index:
                own = dict(zip("mnde", b.index[len(stack) :], strict=True))
                return (*b.index[: len(stack)], *map(own.__getitem__, axes))

            def operand(x: Node, axes: str) -> int:
                try:
                    return b.value(x, index(axes))
                except SplitLoop as split:
                    if b.loops[split.args[0]][0] < len(stack):
                        raise
                    raise NeedsMemory(x) from None

            args = list(map(operand, node.inputs, inputs))
            for at, (buffer, axes) in enumerate(zip(results, outputs, strict=True)):
                result = b.nest.add(ATTEND, buffer.dtype, args, at)
                b.store(buffer, flatten(index(axes), node.shape[at][0]), result)

        shared = range(len(stack) + (op is attention_forward), len(stack) + ATTENTION_LOOPS)
        return self._build(node, (*stack, m, n, d, e), shared, write, ATTENTION_LOOPS)

    def _concat(self, root: Node) -> list[Nest]:
        (axis,), start, nests = root.params, 0, []
        for x in root.inputs:
            window = along(root.shape, axis, start, x.shape[axis])
            start += x.shape[axis]

            def write(b: NestBuilder, x: Node = x, window: Any = window) -> None:
                b.store(
                    self.buffers[root],
                    flatten(index_into_window(b.index, window), root.shape),
                    b.value(x, b.index),
                )

            nests.append(self._build(root, x.shape, (), write))
        # The longest goes first: it streams the rows into the cache for the borders.
        return sorted(nests, key=lambda nest: -size_hint(nest.size) * is_interleaved(root))

    def _overwrite(self, root: Node) -> Nest:
        (x, new, *indices), target = root.inputs, self.buffers[root]

        old = self.buffers.get(strip_reshape(x))

        def find_alias(part: Node) -> Buffer | None:
            """What the update leaves alone is read from the result, so that `x` may be dead."""
            is_apart = (
                root.op is update and part.inputs[0] is x and are_apart(*part.params, *root.params)
            )
            return target if old and is_apart else None

        def write(b: NestBuilder) -> None:
            b.find_alias = find_alias
            value = b.value(new, b.index)
            place = (
                index_into_window(b.index, root.params[0])
                if root.op is update
                else b.select_element(x, indices, root.params[0], b.index)
            )
            at = flatten(place, root.shape)
            combine = root.params[1] if root.op is scatter else None
            reaches = [scale * (b.ranges[atom] - 1) for atom, scale in at.terms if atom < 0]
            combiner, span = combine and Combiner(combine.name), sum(reaches, bool(reaches))
            how = Access(target, 0, (), combiner=combiner, span=span)
            b.store(target, at, value, how)
            if old in b.nest.reads:
                b.nest = self._read_in_place(b.nest, root)

        return self._build(root, new.shape, (), write)

    def _read_in_place(self, nest: Nest, root: Node) -> Nest:
        """If each step of an update only reads the element that it writes, that can be the new one.

        Otherwise the old tensor has to be read first, into memory.
        """
        (x, *operands), target = root.inputs, self.buffers[root]
        old, (store,) = self.buffers[strip_reshape(x)], nest.find(STORE)
        loads = [op for op in nest.find(LOAD) if op.attr.buffer is old]
        alike = all(op.attr[1:4] == store.attr[1:4] and op.indices == store.indices for op in loads)
        if nest.size == 1 or (alike and not (root.op is scatter and may_repeat(operands[1:]))):

            def change(op: Op) -> Op:
                is_old = op.opcode is LOAD and op.attr.buffer is old
                return op._replace(attr=op.attr._replace(buffer=target)) if is_old else op

            nest.copy_into(
                new := nest.blank(nest.extents, nest.reduced), range(len(nest.ops)), change
            )
            return new
        inlined = [y for y in walk(operands, self.buffers.__contains__) if y not in self.buffers]
        parts = [
            y for y in inlined if y.op is slice_ and y.inputs[0] is x and y.params != root.params
        ]
        if parts and 2 * sum(size_hint(y.size) for y in parts) <= size_hint(nest.size):
            raise NeedsMemory(*parts)
        if late := [y for y in map(strip_reshape, operands) if y in inlined and y.inputs]:
            raise NeedsMemory(*late)
        return nest

    def _reduce(self, root: Node, op: Reduce) -> Nest:
        (x,), (axes,) = root.inputs, root.params

        def write(b: NestBuilder) -> None:
            term = b.convert(b.value(x, b.index), dtypes.accumulator_type(x.dtype))
            total = b.nest.add(
                REDUCE, dtypes.accumulator_type(x.dtype), [term], Combiner(op.combine.name)
            )
            b.store(
                self.buffers[root],
                flatten(without(b.index, axes), root.shape),
                b.convert(total, x.dtype),
            )

        nest = self._build(root, x.shape, axes, write)
        return as_contraction(nest) if size_hint(nest.size) >= tuning.MIN_GEMM else nest

    def _along_axis(self, root: Node) -> Nest:
        (x,), op = root.inputs, root.op

        def write(b: NestBuilder) -> None:
            value = b.value(x, b.index)
            if isinstance(op, Cumulative):
                carried = op.choose_accumulator(x.dtype)
                value = b.nest.add(
                    SCAN, carried, [b.convert(value, carried)], Combiner(op.combine.name)
                )
            else:
                ranking = Ranking(root.params[1], op is argsort, root.params[2])
                value = b.nest.add(SORT, root.dtype, [value], ranking)
            b.store(self.buffers[root], flatten(b.index, root.shape), b.convert(value, root.dtype))

        return self._build(root, x.shape, root.params[:1], write)

    def _contract(self, root: Node) -> Nest:
        *views, result = find_views_of_matmul(root)
        a, b = result.inputs

        def write(body: NestBuilder) -> None:
            index, k = body.index[:-1], body.index[-1]
            for view in views:
                index = body.source_index(view, index)
            *stack, m, n = index
            terms = body.value(a, (*stack, m, k)), body.value(b, (*stack, k, n))
            total = body.nest.add(REDUCE, root.dtype, terms, DOT)
            body.store(self.buffers[root], flatten(body.index[:-1], root.shape), total)

        return self._build(root, (*root.shape, a.shape[-1]), [root.ndim], write)

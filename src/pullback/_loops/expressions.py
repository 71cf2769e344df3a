"""Lowering the expression for one element of a node, with all that is inlined into it.

A view is index arithmetic. A concatenation or an update selects among its operands, whose loads
are predicated where they might leave their buffers.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from pullback._ir.loop_ops import (
    APPLY,
    CHECK,
    CONST,
    INDEX,
    LOAD,
    STORE,
    Access,
    Bounds,
    Function,
    Op,
    Opcode,
)
from pullback._ir.node import CONSTANT, Node, Params, Primitive
from pullback._ir.shapes import broadcast_shapes, row_major
from pullback._ir.sizes import Dim, Shape, ceiling, exact_ratio, size_hint, surely_at_most
from pullback._loops.affine import (
    Form,
    Index,
    address,
    broadcast_index,
    combine_forms,
    find_range,
    flatten,
    index_into_window,
    is_within,
    unflatten,
)
from pullback._loops.in_place import strip_reshape
from pullback._loops.ir import Buffer, Nest
from pullback._primitives import arithmetic as ops
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import check_index, gather
from pullback._primitives.rolling import roll
from pullback._primitives.views import (
    blank,
    broadcast,
    concat,
    inverse,
    iota,
    permute,
    replace_axes,
    reshape,
    slice_,
    update,
    whole,
    without,
)
from pullback._primitives.windows import windows
from pullback._support.dtypes import DType, bool_, int64

Predicate = int | bool  # the op that gives it, or its value if that is sure


class NeedsMemory(Exception):  # noqa: N818 (it is a request, not an error)
    """The nodes in `args` cannot be inlined here."""


class NestBuilder:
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
        self.ranges: dict[int, Dim] = {}  # of the computed indices
        self.find_alias: Callable[[Node], Buffer | None] = lambda _: None  # to read a slice from
        self._made: dict[tuple[Node, Index, tuple[int, ...]], int] = {}
        self._predicates: tuple[int, ...] = ()  # under which the value at hand is used
        counters = iter(range(len(self.loops)))
        self.index = tuple(
            Form(0, tuple((next(counters), step) for step in row_major(tuple(own))))
            for own in factors
        )

    def access(self, opcode: Opcode, dtype: DType, access: Access, at: Form, *more: int) -> int:
        return self.nest.add(opcode, dtype, *address(at, len(self.loops), access, more))

    def store(self, buffer: Buffer, at: Form, value: int, access: Access | None = None) -> None:
        self.access(STORE, buffer.dtype, access or Access(buffer, 0, ()), at, value)

    def apply(self, op: Primitive, dtype: DType, *args: int, params: Params = ()) -> int:
        return self.nest.add(APPLY, dtype, args, Function(op, params))

    def convert(self, value: int, dtype: DType) -> int:
        same = self.nest.ops[value].dtype is dtype
        return value if same else self.apply(ops.convert, dtype, value, params=(dtype,))

    def _number(self, form: Form) -> int:
        return self.access(INDEX, int64, Access(None, 0, ()), form)

    def _find_range(self, form: Form) -> tuple[Dim, Dim] | None:
        """A computed index is only in its range where it is used, so it proves nothing."""
        return find_range(form, lambda atom: None if atom < 0 else (0, self.loops[atom][1] - 1))

    def _load(self, buffer: Buffer, dtype: DType, at: Form) -> int:
        if self._predicates and not is_within(self._find_range(at), buffer.size):
            access = Access(buffer, 0, (), predicated=True)
            return self.access(LOAD, dtype, access, at, self._conjoin(self._predicates))
        return self.access(LOAD, dtype, Access(buffer, 0, ()), at)

    def value(self, node: Node, index: Index) -> int:
        """The op that gives the element of `node` at `index`."""
        stored = node if node in self.buffers else strip_reshape(node)
        if stored in self.buffers and stored is not self.root:
            return self._load(self.buffers[stored], node.dtype, flatten(index, node.shape))
        for count in range(len(self._predicates) + 1):
            if (key := (node, index, self._predicates[:count])) in self._made:
                return self._made[key]
        self._made[key] = value = self._compute(node, index)
        return value

    def _compute(self, node: Node, index: Index) -> int:
        op = node.op
        if op is CONSTANT and node.value is None:  # a symbolic size
            return self.convert(self._number(Form(node.params[0])), node.dtype)
        if op is CONSTANT or op is blank:
            content = bytes(node.dtype.itemsize) if op is blank else node.params[0]
            return self.nest.add(CONST, node.dtype, (), content)
        if op is slice_ and (buffer := self.find_alias(node)):
            place = flatten(self.source_index(node, index), node.inputs[0].shape)
            return self._load(buffer, node.dtype, place)
        if op is iota:
            return self._number(combine_forms([(index[0], node.params[2])], node.params[1]))
        if op is concat or op is update:
            return (self._concat if op is concat else self._update)(node, index)
        if not isinstance(op, Elementwise):
            return self.value(node.inputs[0], self.source_index(node, index))
        if op is ops.where and node.inputs[1] is node.inputs[2]:  # a check in its test still runs
            return self.value(node.inputs[1], broadcast_index(index, node.inputs[1].shape))
        args = [self.value(x, broadcast_index(index, x.shape)) for x in node.inputs]
        if op is ops.barrier:
            return args[0]
        self.nest.sources[node.source] = None
        if op is check_index:
            return self.nest.add(CHECK, node.dtype, args, Bounds(*node.params, node.source))  # type: ignore[call-arg]
        return self.apply(op, node.dtype, *args, params=node.params)

    def _is_below(self, form: Form, bound: Dim) -> Predicate:
        ends = self._find_range(form)
        if ends and (surely_at_most(ends[1] + 1, bound) or surely_at_most(bound, ends[0])):
            return surely_at_most(ends[1] + 1, bound)
        rest = self._number(form._replace(constant=form.constant - bound))
        return self.apply(ops.less, bool_, rest, self.nest.add(CONST, int64, (), bytes(8)))

    def _find_bounds(self, form: Form, start: Dim, count: Dim, size: Dim) -> list[int] | None:
        """The predicates that put an index in a range of its axis. None if it never is."""
        early = start != 0 and self._is_below(form, start)
        inside = start + count == size or self._is_below(form, start + count)
        if early is True or inside is False:
            return None
        after = [] if early is False else [self.apply(ops.bitwise_invert, bool_, early)]
        return after if inside is True else [*after, inside]

    def _conjoin(self, predicates: Sequence[int]) -> int:
        return reduce(lambda a, b: self.apply(ops.bitwise_and, bool_, a, b), predicates)

    def _value_if(self, predicates: Sequence[int], node: Node, index: Index) -> int:
        """Of an operand that is only used where these hold. There, a unit axis has the index 0."""
        outer, self._predicates = self._predicates, (*self._predicates, *predicates)
        value = self.value(node, broadcast_index(index, node.shape))
        self._predicates = outer
        return value

    def _select(self, arms: Sequence[tuple[list[int], int]], dtype: DType) -> int:
        """The value of the arm whose predicates hold, or else of the last."""
        value = arms[-1][1]
        for predicates, other in reversed(arms[:-1]):
            test = predicates and [self._conjoin(predicates)]
            value = self.apply(ops.where, dtype, *test, other, value) if test else other
        return value

    def _concat(self, node: Node, index: Index) -> int:
        (axis,), arms = node.params, []
        starts = accumulate((x.shape[axis] for x in node.inputs), initial=0)
        for x, start in zip(node.inputs, starts, strict=False):
            tests = self._find_bounds(index[axis], start, x.shape[axis], node.shape[axis])
            if tests is not None:
                arms.append((tests, x, index[axis]._replace(constant=index[axis].constant - start)))
        if not arms:  # then nothing uses it
            return self.nest.add(CONST, node.dtype, (), bytes(node.dtype.itemsize))
        self.nest.sources[node.source] = None
        sources, lines = zip(*(self._find_line(x, axis) for _, x, _ in arms), strict=True)
        # Pieces of one tensor, as in a border that wraps or reflects, only select the index.
        alike = axis < node.ndim - 1 or len({step for _, step in lines}) == 1
        if len(arms) > 1 and len(set(sources)) == 1 and alike:
            places = [
                (tests, self._number(combine_forms([(form, step)], first)))
                for (tests, _, form), (first, step) in zip(arms, lines, strict=True)
            ]
            form = self._as_form(self._select(places, int64), sources[0].shape[axis])
            return self.value(sources[0], replace_axes(index, axis, form))
        values = [(p, self._value_if(p, x, replace_axes(index, axis, form))) for p, x, form in arms]
        return self._select(values, node.dtype)

    def _find_line(self, x: Node, axis: int) -> tuple[Node, tuple[Dim, Dim]]:
        """What `x` is a slice of along this axis alone, with its first index and its step."""
        factor, others = 1, without(x.shape, [axis])
        if x.op is broadcast and x.inputs[0].shape == replace_axes(x.shape, axis, 1):
            x, factor = x.inputs[0], 0
        if x.op is not slice_ or x in self.buffers or without(x.params[0], [axis]) != whole(others):
            return x, (0, factor)
        (start, step, _), source = x.params[0][axis], x.inputs[0]
        is_whole = without(source.shape, [axis]) == others
        return (source, (start, step * factor)) if is_whole else (x, (0, factor))

    def _update(self, node: Node, index: Index) -> int:
        (x, new), (window,), tests = node.inputs, node.params, list[int]()
        for form, (start, _, count), size in zip(index, window, node.shape, strict=True):
            if (found := self._find_bounds(form, start, count, size)) is None:
                return self.value(x, index)
            tests += found
        self.nest.sources[node.source] = None
        inner = index_into_window(index, [(-start, 1, count) for start, _, count in window])
        arms = [(tests, self._value_if(tests, new, inner))]
        return self._select([*arms, ([], self.value(x, index))] if tests else arms, node.dtype)

    def source_index(self, node: Node, index: Index) -> Index:
        """Where a view, a roll or a gather reads its input."""
        x = node.inputs[0]
        if node.op is permute:
            return tuple(index[axis] for axis in inverse(node.params[0]))
        if node.op is broadcast:
            return broadcast_index(index, x.shape)
        if node.op is slice_:
            return index_into_window(index, node.params[0])
        if node.op is windows:
            axis, _, stride, _, dilation = node.params
            place = combine_forms(zip(index[axis : axis + 2], (stride, dilation), strict=True))
            return replace_axes(index, axis, place, count=2)
        if node.op is roll:
            (axis,), shift = node.params, self._as_form(self.value(node.inputs[1], ()), 1)
            moved, size = combine_forms([(index[axis], 1), (shift, -1)]), Form(x.shape[axis])
            rest = self.apply(ops.remainder, int64, self._number(moved), self._number(size))
            self.nest.sources[node.source] = None
            return replace_axes(index, axis, self._as_form(rest, x.shape[axis]))
        if node.op is gather:
            return self.select_element(x, node.inputs[1:], node.params[0], index)
        assert node.op is reshape, node.op
        return self._reshape_index(x, node, index)

    def _reshape_index(self, x: Node, node: Node, index: Index) -> Index:
        if [n for n in x.shape if n != 1] == [n for n in node.shape if n != 1]:
            forms = (form for form, size in zip(index, node.shape, strict=True) if size != 1)
            return tuple(Form() if size == 1 else next(forms) for size in x.shape)
        flat = flatten(index, node.shape)
        found = unflatten(flat, x.shape, self._find_extent)
        # A few gathered elements are cheaper to find by division than all are to store.
        if found is None and 4 * math.prod(size_hint(n) for _, n in self.loops) < size_hint(x.size):
            found = unflatten(self._cut_into_digits(flat, x.shape), x.shape, self._find_extent)
        if found is None:
            raise NeedsMemory(x)
        return found

    def _find_extent(self, atom: int) -> Dim:
        return self.ranges[atom] if atom < 0 else self.loops[atom][1]

    def _cut_into_digits(self, flat: Form, shape: Shape) -> Form:
        """The same position, where no computed index spans several axes of `shape`."""
        terms = []
        for atom, step in flat.terms:
            for stride in row_major(shape)[::-1] if atom < 0 else ():
                period, extent = exact_ratio(stride, step), self.ranges[atom]
                if type(period) is int and type(extent) is int and 1 < period < extent:
                    operands = ~atom, self.nest.add(CONST, int64, (), np.int64(period).tobytes())
                    low = self._as_atom(self.apply(ops.remainder, int64, *operands), period)
                    terms.append((low, step))
                    high = self.apply(ops.floor_divide, int64, *operands)
                    atom, step = self._as_atom(high, ceiling(extent, period)).terms[0][0], stride
            terms.append((Form(0, ((atom, 1),)), step))
        return combine_forms(terms, flat.constant)

    def select_element(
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

    def _as_form(self, number: int, size: Dim) -> Form:
        op = self.nest.ops[number]
        if op.opcode is CONST:
            return Form(int(np.frombuffer(op.attr, np.int64)[0]))
        if op.opcode is INDEX and not op.args:  # a range, which is as good as a slice
            strides = enumerate(op.attr.strides)
            return Form(op.attr.offset, tuple(term for term in strides if term[1]))
        if op.applies("add") and any(self.nest.ops[x].opcode is INDEX for x in op.args):
            # A range that starts anywhere. Its start is in range, as the first index is.
            return (
                combine_forms((self._as_form(x, size), 1) for x in op.args)
                if self._starts_at_zero(op)
                else self._as_atom(number, size)
            )
        return self._as_atom(number, size)

    def _starts_at_zero(self, op: Op) -> bool:
        """Whether a sum is of ranges, or of one from 0 and a scalar."""
        parts = [self.nest.ops[x] for x in op.args]
        ranges = [x for x in parts if x.opcode is INDEX and not x.args]
        varies = self.nest.varies_along()
        others = [x for x in op.args if self.nest.ops[x] not in ranges]
        return not others or (
            ranges[0].attr.offset == 0 and not varies[others[0]] if ranges else False
        )

    def _as_atom(self, number: int, size: Dim) -> Form:
        known = self.ranges.setdefault(~number, size)
        self.ranges[~number] = known if surely_at_most(size, known) else size
        return Form(0, ((~number, 1),))

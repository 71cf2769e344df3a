"""Dynamic shapes: traces that hold for many sizes of the arguments."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pullback._ir.formulas import Evaluator, solve
from pullback._ir.node import Node, placeholder
from pullback._ir.sizes import (
    Dim,
    Name,
    Shape,
    Size,
    Sizes,
    at_most,
    names_in,
    set_origin,
    substitute,
)
from pullback._runtime.stages import is_staged
from pullback._tensor.symint import Pinned, SizeGuards
from pullback._tracing.entry import Entry
from pullback._tracing.inspection import monitor_users_code

MAX_TRACES = 8  # for one kind of arguments
MAX_FAILURES = 2

Tracer = Callable[[list[Node]], Entry]


def dims(shapes: Sequence[Shape]) -> tuple[Dim, ...]:
    return tuple([size for shape in shapes for size in shape])


class DynamicTrace:
    """A trace with symbolic sizes, and its guards (`assumed`). It takes no size below `least`."""

    def __init__(self, entry: Entry, count: int, assumed: list[Dim], least: int) -> None:
        self.entry, self.assumed, program = entry, assumed, entry.trace.program
        self._dims = dims([shape for shape, _ in program.inputs[:count]])
        given = names_in(self._dims)
        shapes = (step.shape for step in program.all_steps() if step.dtype is not None)
        inner = {*self._dims, *dims(list(shapes))}
        self._limits = [n - least for n in inner if type(n) is Size and n.names <= given]
        self._checked: tuple[int, Any] = -1, None
        self.is_doubtful = isinstance(assumed, SizeGuards) and assumed.is_inspected

    def at(self, nodes: Sequence[Node], sources: list[Any]) -> Entry | None:
        """Its entry for these arguments, if it holds for them."""
        actual = dims([node.shape for node in nodes])
        sizes = solve(zip(self._dims, actual, strict=True))
        if substitute(self._dims, sizes) != actual or not self._allows(sizes):
            return None
        entry = self.entry.at(sizes)
        return entry if entry.holds(sources) else None

    def reproduces(self, concrete: Entry, sources: list[Any]) -> bool:
        """Whether it holds for the sizes of a `concrete` trace, and is the same trace there."""
        types = concrete.trace.program.inputs[: len(sources)]
        if not (entry := self.at([placeholder(*type_) for type_ in types], sources)):
            return False
        return entry.is_same_as(concrete)

    def _allows(self, sizes: Sizes) -> bool:
        if names_in(tuple(sizes.values())):  # the trace around this one takes on the conditions
            return all(at_most(0, n, likely=True) for n in substitute(tuple(self.assumed), sizes))
        if self._checked[0] != len(self.assumed):
            self._checked = len(self.assumed), Evaluator((*self.assumed, *self._limits))
        try:
            return min(self._checked[1](sizes)[0], default=0) >= 0
        except ZeroDivisionError:
            return False


def _expect_change(entry: Entry, nodes: list[Node]) -> tuple[Dim, ...]:
    """Sizes that a later call is likely to have, if it is worth compiling for those at once.

    Where sizes depend on data, code for the first call's very sizes would be little faster.
    """
    varying = entry.trace.varying
    if varying and not is_staged(entry.trace.program, False):
        varying = set()
    return tuple(n + ((at, n) in varying) for at, x in enumerate(nodes) for n in x.shape)


class Family:
    """The calls of a jitted function whose arguments differ only in their sizes.

    The sizes that have been seen to change get names, one for all that have always been equal. If
    the function could have told those from ints, its trace has to reproduce one with ints.
    """

    def __init__(self) -> None:
        self._samples: list[tuple[int, ...]] = []
        self._concrete: deque[Entry] = deque(maxlen=MAX_TRACES)
        self._dynamic: list[DynamicTrace] = []
        self._failures = 0

    def entry(self, nodes: list[Node], sources: list[Any], trace: Tracer) -> Entry:
        actual = dims([node.shape for node in nodes])
        if names_in(actual) or 0 in actual:
            return trace(nodes)
        for dynamic in self._dynamic:
            if entry := dynamic.at(nodes, sources):
                return entry
        if self._failures >= MAX_FAILURES or len(self._dynamic) >= MAX_TRACES:
            self._concrete.clear()
            return trace(nodes)
        self._samples += [actual] * (actual not in self._samples)
        if len(self._samples) == 1:
            first = self._trace_concrete(nodes, trace)
            if (expected := _expect_change(first, nodes)) == actual:
                return first
            self._samples.append(expected)
        if not (found := self._trace_dynamic(nodes, trace)) or not (
            entry := found.at(nodes, sources)
        ):
            self._failures += 1
            return self._trace_concrete(nodes, trace)
        earlier = (x for x in self._concrete if x.holds(sources))
        if found.is_doubtful and not any(found.reproduces(x, sources) for x in earlier):
            concrete = self._trace_concrete(nodes, trace)
            if not found.reproduces(concrete, sources):
                self._failures = MAX_FAILURES
                return concrete
        self._dynamic.append(found)
        return entry

    def _trace_concrete(self, nodes: list[Node], trace: Tracer) -> Entry:
        self._concrete.append(entry := trace(nodes))
        return entry

    def _trace_dynamic(self, nodes: list[Node], trace: Tracer) -> DynamicTrace | None:
        guards, named = SizeGuards(), dict[Any, Dim]()
        columns = zip(*self._samples, strict=True)

        def symbolic(size: int) -> Dim:
            if len(set(column := next(columns))) == 1:
                return size
            return named.setdefault(column, Name(f"n{len(named) or ''}", guards, size).size)

        inputs = [
            placeholder(tuple(map(symbolic, node.shape)), node.dtype, node.device) for node in nodes
        ]
        for number, x in enumerate(inputs, 1):
            for axis, size in enumerate(x.shape):
                set_origin(size, f"axis {axis} of array argument {number}")
        try:
            with monitor_users_code(guards):
                entry = trace(inputs)
        except (Exception, Pinned):  # a trace with ints will work, or raise what it should
            entry = None
        finally:
            guards.tracing = False
        if guards.pinned:
            self._failures = MAX_FAILURES
        return DynamicTrace(entry, len(nodes), guards, 1) if entry and not guards.pinned else None

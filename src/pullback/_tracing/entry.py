"""One trace of a jitted function: when it still holds, and how it runs."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback._ir.node import ABSTRACT, DATA, SPENT, TAPED, Node, data, placeholder, walk
from pullback._ir.program import Program, memoize_on_program, number_outputs
from pullback._ir.sizes import Sizes
from pullback._primitives.higher_order import call, find_active_outputs, inline_calls, may_fail
from pullback._runtime.execute import Executable, executable, protection
from pullback._runtime.transaction import Reuse, Transaction
from pullback._support import memory
from pullback._support.cache import cached_property
from pullback._support.devices import CPU, common
from pullback._support.options import options
from pullback._tensor.data_sizes import with_new_names
from pullback._tensor.evaluation import evaluate, updates
from pullback._tensor.in_place import run_in_place
from pullback._tensor.scope import assign, identity, read, tracing
from pullback._tensor.stateful import Stateful, attributes, note_use
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import Tally, Tensor, peek, wrap
from pullback._tensor.trees import LEAF, FlatTree, Static, TreeDef, is_array
from pullback._tracing.boundary import Slot, Trace
from pullback._tracing.guards import Guards
from pullback._tracing.owners import set_owners, sole_primal


def state_pairs(trace: Trace) -> Reuse:
    """Each written input whose new value fits in its place, with that output."""
    types, results = trace.program.inputs, trace.program.results
    pairs = ((index, at) for at, index in enumerate(trace.written, trace.count))
    return tuple((index, at) for index, at in pairs if types[index] == results[at])


class Entry:
    def __init__(
        self, trace: Trace, sources: list[Any], slots: list[Slot], guards: Guards, jitted: bool
    ) -> None:
        """Unless it is `jitted`, its program is only compiled if it is large."""
        self.trace, self.guards, self.is_current = trace, guards, guards.hold
        self._jitted, self._tape_state = jitted, trace.tape and trace.tape.describe(sources)
        self.sizes: Sizes = {}
        self.modules = [module for module, _ in trace.used]
        self._free = {(id(module), name) for module, name in slots}
        self._captured = {identity(x): ~index for index, x in enumerate(trace.seen)}
        self.conditions, self.aliases = list(self._conditions()), self._aliases(sources)
        self.epoch: object = None
        self.reuse = state_pairs(trace)
        # An argument that comes back updated is free to overwrite once the caller drops it,
        # which is after the call. So such a call waits until its result is needed.
        self.waits = any(at < trace.count for _, at in updates(trace.program))
        self.waits |= len(self.reuse) < len(trace.written)
        self.dtypes = [dtype for _, dtype in trace.program.results]
        self.gives_tensor = trace.structure == TreeDef(LEAF) and not (trace.settings or trace.tape)
        kind, _, items = trace.structure
        is_flat = kind in (tuple, list) and items and all(x == TreeDef(LEAF) for x in items)
        self.sequence = kind if is_flat and not (trace.settings or trace.tape) else None
        self.primal = sole_primal(trace.routes)  # the argument whose gradient a plain call gives
        is_single = self.gives_tensor and (not trace.routes or self.primal is not None)
        self.is_plain = bool(is_single or self.sequence) and not (trace.written or self.waits)
        self.run: Executable | None = None
        self.plain: Executable | None = None  # the same, if a call needs nothing else
        self.device = CPU  # that it was made for

    def at(self, sizes: Sizes) -> "Entry":
        """The same trace, with values for its names."""
        entry = copy.copy(self)
        entry.sizes = sizes
        return entry

    @cached_property
    def _program(self) -> Program:
        return self.trace.program.with_sizes(self.sizes)

    def is_same_as(self, other: "Entry") -> bool:
        ours, theirs, numbers = self.trace, other.trace, dict[Any, int]()
        return (
            (ours.structure, ours.written, ours.settings, ours.tape)
            == (theirs.structure, theirs.written, theirs.settings, theirs.tape)
            and list(map(_describe_input, ours.captured))
            == list(map(_describe_input, theirs.captured))
            and number_outputs(self._program, numbers) == number_outputs(other._program, numbers)
        )

    def _conditions(self) -> Iterator[Any]:
        """Modules come first: a tensor that one no longer holds may not be readable."""
        for module in self.modules:
            fields = attributes(module).items()
            yield [(name, Static(x)) for name, x in fields if (id(module), name) not in self._free]
        yield options.default_float, [(peek(x).type, x._frozen) for x in self.trace.captured]

    def _aliases(self, sources: list[Any]) -> list[int] | None:
        """Which tensors are the same one. That only matters if something is written."""
        if tape := self.trace.tape:
            sources = sources + tape.find_grads(sources)
        elif not self.trace.written:
            return None
        captured, passed = self._captured, dict[int, int]()
        for x in sources:  # an optimiser checks whose gradients it is given, but only when traced
            if x is not None and x._owner:
                sources = [*sources, *(y._owner() for y in sources if y is not None and y._owner)]
                break
        return [
            i if x is None else captured.get(key := identity(x)) or passed.setdefault(key, i)
            for i, x in enumerate(sources)
        ]

    def holds(self, sources: list[Any]) -> bool:
        if (epoch := options.epoch) is not self.epoch:
            if any(map(operator.ne, self._conditions(), self.conditions)):
                return False
            self.epoch, self.run, self.plain = epoch, None, None
        if (tape := self.trace.tape) and (
            tracing.scope
            or tape.describe(sources) != self._tape_state
            or not tape.fits_grads(sources)
        ):
            return False
        return (
            self.aliases is None or self.aliases == self._aliases(sources)
        ) and self.is_current()

    def __call__(self, nodes: list[Node], sources: list[Any], modules: list[Stateful]) -> Any:
        trace, dtypes = self.trace, self.dtypes
        if trace.tape and (grads := trace.tape.find_grads(sources)):
            nodes += map(read, grads)
            sources = sources + grads
        nodes += map(read, trace.captured)
        if tracing.scope or self.waits or not _ready(trace.program, nodes):
            return self._call_lazily(nodes, sources, modules)
        found = {node.device for node in nodes}
        device = (found.pop() if len(found) == 1 else common(found, "jit")) or trace.device
        device = device or options.device
        if (run := self.run) is None or device is not self.device:
            self.run, self.plain, self.device = None, None, device
            self._protection = protection(
                *(request := (trace.program, self.reuse, self._jitted, self.sizes, device))
            )
            run = self.run = executable(*request)
            self.plain = run if self.is_plain else None
        if self.reuse:
            handles = [*sources, *trace.captured]
            arrays = self._run_in_place(run, nodes, [x.value for x in nodes], handles, device)
        else:
            arrays = run([node.value for node in nodes])
        if self.gives_tensor:
            result = wrap(data(arrays[0], dtypes[0], trace.source, device))
            return set_owners([result], trace.routes, sources)[0] if trace.routes else result
        source, count, rest = trace.source, trace.count, trace.count + len(trace.written)
        outputs = [data(arrays[at], dtypes[at], source, device) for at in range(count)]
        outputs += [nodes[index] for index in trace.written]
        outputs += [data(arrays[at], dtypes[at], source, device) for at in range(rest, len(arrays))]
        trace.set_attributes(outputs[rest:], modules)
        return self._finish(outputs, sources)

    def pack(self, arrays: list[Any], sources: list[Tensor]) -> Any:
        """The result of a plain call that gives a tuple or a list of tensors."""
        trace, device = self.trace, self.device
        pairs = zip(arrays[: trace.count], self.dtypes, strict=False)
        results = [wrap(data(x, dtype, trace.source, device)) for x, dtype in pairs]
        assert self.sequence
        return self.sequence(set_owners(results, trace.routes, sources))

    def repeat(self, sources: list[Tensor], count: int) -> Callable[..., Tensor] | None:
        """After a call, a function for more like it, if they can skip all checks.

        It takes the first `count` arguments. The caller vouches that those are computed, plain
        and of the same types, that the others change only where the program writes them, and that
        no gradient is wanted.
        """
        trace, run, device = self.trace, self.run, self.device
        handles, written = [*sources, *trace.captured], [index for index, _ in self.reuse]
        if not (run and self.gives_tensor) or self.waits or min(written, default=count) < count:
            return None
        if not _ready(trace.program, given := list(map(read, handles))):
            return None
        values = [None if at < count or at in written else x.value for at, x in enumerate(given)]

        def call(*first: Tensor) -> Tensor:
            nodes, arrays = list[Any]([None] * len(values)), list[Any](values)
            for at, x in (*enumerate(first), *((at, handles[at]) for at in written)):
                nodes[at], arrays[at] = x._node, x._node.value
            found = (
                self._run_in_place(run, nodes, arrays, handles, device) if written else run(arrays)
            )
            return wrap(data(found[0], self.dtypes[0], trace.source, device))

        return call

    def _finish(self, outputs: list[Node], sources: list[Any]) -> Any:
        """Give the result, once all writes are made, and do to the tape what the function did."""
        result = (trace := self.trace).result(outputs, sources)
        if tape := trace.tape:
            for at in tape.spent:
                if (node := self._find_output(at, outputs, sources)).flags & TAPED == 0:
                    node.flags |= SPENT
            tape.apply(outputs, sources, FlatTree(result, is_array).leaves if tape.results else ())
        return result

    def _find_output(self, at: int, outputs: list[Node], sources: list[Any]) -> Node:
        if 0 <= (number := at - self.trace.count) < len(self.trace.written):
            handle = [*sources, *self.trace.captured][self.trace.written[number]]
            return outputs[at] if handle is None else peek(handle)
        return outputs[at]

    def _call_lazily(self, nodes: list[Node], sources: list[Any], modules: list[Stateful]) -> Any:
        trace = self.trace
        for module in self.modules:
            note_use(module)
        symbolic = any(node.flags & ABSTRACT for node in nodes)
        program = with_new_names(self._program) if symbolic else self._program
        outputs, handles = call_on_tape(program, nodes, self._jitted), [*sources, *trace.captured]
        only_counts = all(isinstance(handles[index], Tally) for index in trace.written)
        start, count = trace.count, len(trace.written)
        if (
            only_counts
            and not tracing.scope
            and (apart := _extract_counter_update(program, start, count))
        ):
            outputs[start : start + count] = call(apart[0], [nodes[index] for index in apart[1]])
        trace.write_back(outputs, sources, modules)
        return self._finish(outputs, sources)

    def _run_in_place(
        self, run: Executable, nodes: list[Node], arrays: list[Any], handles: list[Any], device: str
    ) -> list[Any]:
        """Run with the written tensors updated in their own memory.

        Each that shares its memory first moves to a copy. Then nothing is left to do after the
        run, so an interrupt cannot leave some of the state old and some new.
        """
        source = self.trace.source
        for index, at in self.reuse:
            if device is not CPU and not nodes[index].device:
                continue  # the GPU gets a copy in any case
            # The handle holds the node, and the node holds the array.
            shared = memory.is_held_elsewhere(nodes, index, 1) or nodes[index].op is not DATA
            if shared or not memory.is_exclusive(arrays, index, 1):
                arrays[index] = memory.copy(arrays[index])
                nodes[index] = data(arrays[index], self.dtypes[at], source, nodes[index].device)
                if handles[index] is not None:
                    assign(handles[index], nodes[index])

        def commit(results: list[Any]) -> None:
            for index, at in self.reuse:
                if (handle := handles[index]) is None:
                    continue
                if results[at] is not nodes[index].value:  # the NumPy tier gives new arrays
                    there = nodes[index].device if device is CPU else device
                    assign(handle, data(results[at], self.dtypes[at], source, there))
                if handle._link:
                    self.trace.note_write(handle, at)

        return run_in_place(run, Transaction(arrays, self._protection), nodes, commit)


@memoize_on_program
def _extract_counter_update(
    program: Program, start: int, count: int
) -> tuple[Program, list[int]] | None:
    """The `count` outputs from `start` by themselves, and the inputs that they take.

    A call that may fail has to run before it assigns to state. But if that state is only a
    generator's count, then this program updates it, and the call can stay lazy.
    """
    if not count or not may_fail(program) or program.bound:
        return None
    inputs = [placeholder(*type_) for type_ in program.inputs]
    outputs = inline_calls(program).apply(*inputs)[start : start + count]
    order = walk(outputs)
    if any(x.dtype is None or x.op.fallible or x.size != 1 for x in order):
        return None
    taken = [index for index, node in enumerate(inputs) if node in order]
    return Program.of([inputs[index] for index in taken], outputs), taken


def _describe_input(x: Tensor) -> Any:
    """Data that the function made itself is new in each trace."""
    return np.asarray(x._node.value).tobytes() if x._timeless else id(x)


def _ready(program: Program, nodes: list[Node]) -> bool:
    """Evaluate `nodes` and return True, unless the tape has to go on through `program`."""
    pending = flags = 0
    for node in nodes:
        flags |= node.flags
        if node.value is None:
            pending = True
    if flags & ~(TAPED | SPENT):
        return False
    if flags and any(find_active_outputs(program, tuple([x.flags != 0 for x in nodes]))):
        return False
    if pending:
        evaluate(nodes)
    return True

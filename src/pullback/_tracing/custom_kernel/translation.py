"""From the statements of a traced kernel to its numbered ops."""

from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pullback._ir.loop_ops import (
    APPLY,
    ATOMIC,
    CHECK,
    CONST,
    GET,
    IF,
    INDEX,
    LOAD,
    LOOP,
    SET,
    STORE,
    VARIABLE,
    Bounds,
    Function,
    Op,
    Opcode,
)
from pullback._ir.node import CONSTANT, DATA, INPUT, Node, Step, walk
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, Size
from pullback._ir.source import Source
from pullback._loops.simplify import simplify
from pullback._primitives.arithmetic import Identity, convert
from pullback._primitives.custom_kernel import KernelSource, Slot
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import check_index
from pullback._support.dtypes import DType, bool_, int64
from pullback._tracing.custom_kernel.recording import KernelScope, Statement


def from_outside(source: Source) -> TypeError:
    return TypeError(
        f"kernel: a tensor from outside is used at {source.quote()}\nPass it as an argument. A "
        "kernel cannot draw random numbers, and writes only to its outputs."
    )


class Translation:
    """`inputs` is the number of arrays before the outputs."""

    def __init__(self, point: Sequence[Node], inputs: int) -> None:
        self.ops: list[Op] = []
        self.sizes: dict[Dim, int] = {}
        # The ops that are in reach, by their node or by what they compute.
        self.known: ChainMap[Any, int] = ChainMap()
        self.inputs, self.axes = inputs, len(point)
        for axis, node in enumerate(point, -len(point)):
            self.known[node] = self._add(INDEX, int64, (), Slot(False, axis))

    def _add(self, opcode: Opcode, dtype: DType, args: Sequence[int], attr: Any = None) -> int:
        self.ops.append(Op(opcode, dtype, tuple(args), attr))
        return len(self.ops) - 1

    def _once(self, key: Any, opcode: Opcode, dtype: DType, args: Sequence[int], attr: Any) -> int:
        if (key := (key, opcode, dtype, *args)) not in self.known:
            self.known[key] = self._add(opcode, dtype, args, attr)
        return self.known[key]

    def _size(self, size: Dim) -> int:
        return self.sizes.setdefault(size, len(self.sizes))

    def _values(self, nodes: Sequence[Node]) -> list[int]:
        order = walk(nodes, self.known.__contains__)
        for node in (x for x in order if x not in self.known):
            if node.op is INPUT:
                raise from_outside(node.source)
            if node.op is DATA:
                step = Step(
                    CONSTANT, (), (np.asarray(node.value).tobytes(),), *node.type, node.source
                )
                self.known[node] = self._step(step, [])
        leaves = [node for node in order if node in self.known]
        program = simplify(Program.of(leaves, nodes, order))
        numbers: list[int] = program.interpret([self.known[x] for x in leaves], self._step)
        self.known.update(zip(nodes, numbers, strict=True))
        return numbers

    def _step(self, step: Step, args: list[int]) -> int:
        op, dtype = step.op, step.dtype
        if step.shape or not (op is CONSTANT or isinstance(op, Elementwise)):
            raise TypeError(
                f"kernel: only elementwise functions of scalars work in a kernel, at "
                f"{step.source.quote()}\nPass arrays as arguments. Loop with pb.kernel.range, and "
                "branch with pb.kernel.when."
            )
        if op is CONSTANT and type(size := step.params[0]) is Size:
            whole = self._once(size, INDEX, int64, (), Slot(True, self._size(size)))
            if dtype is int64:
                return whole
            step, args = step._replace(op=convert, params=(dtype,)), [whole]
        elif op is CONSTANT:
            return self._once(step.params[0], CONST, dtype, (), step.params[0])
        elif isinstance(op, Identity):
            return args[0]
        elif op is check_index:
            size, lowest = map(self._size, step.params[:2])
            bounds = Bounds(size, lowest, step.params[2], step.source)
            return self._once(bounds[:3], CHECK, dtype, args, bounds)
        function = Function(step.op, step.params, step.source)
        return self._once(function[:2], APPLY, dtype, args, function)

    def block(self, block: KernelScope) -> None:
        loaded: dict[tuple[int, ...], int] = {}  # the elements that have not changed since
        for statement in block.statements:
            kind, nodes, result, target = statement
            args, start = self._values(nodes), len(self.ops)
            if kind is LOAD:
                assert result
                if (element := (target, *args)) not in loaded:
                    loaded[element] = self._add(kind, result.dtype, args, target)
                self.known[result] = loaded[element]
            elif kind is STORE:
                if chain := self._chain(loaded.get((target, *args[:-1])), args[-1]):
                    self._add(ATOMIC, nodes[-1].dtype, (), chain)
                self._add(kind, nodes[-1].dtype, args, target)
            else:
                self._nested(statement, args)
            if stored := {op.attr for op in self.ops[start:] if op.opcode is STORE}:
                loaded = {element: at for element, at in loaded.items() if element[0] not in stored}

    def _chain(self, load: int | None, value: int) -> tuple[int, ...]:
        """The arithmetic that leads from one op to another, with both."""
        if load is None:
            return ()
        reached, needed = {load}, {value}
        for at in range(load, value + 1):
            if self.ops[at].opcode is APPLY and not reached.isdisjoint(self.ops[at].args):
                reached.add(at)
        for at in sorted(reached, reverse=True):
            needed.update(self.ops[at].args if at in needed else ())
        return tuple(sorted(reached & needed))

    def _nested(self, statement: Statement, args: list[int]) -> None:
        kind, _, counter, block = statement
        carried = []
        for capture in block.captures:
            if capture.after:
                variable = self._add(VARIABLE, capture.after.dtype, self._values([capture.before]))
                carried.append((variable, capture))
            elif capture.before.op is not INPUT or capture.before in self.known:
                self.known[capture.first] = self._values([capture.before])[0]
        head = self._add(kind, int64 if counter else bool_, args)
        self.known = self.known.new_child({counter: head})
        for variable, capture in carried:
            self.known[capture.first] = self._add(GET, capture.first.dtype, [variable])
        self.block(block)
        for variable, capture in carried:
            self._add(SET, capture.last.dtype, [variable, *self._values([capture.last])])
        self.known = self.known.parents
        self.ops[head] = self.ops[head]._replace(attr=len(self.ops))
        for variable, capture in carried:
            self.known[capture.after] = self._add(GET, capture.first.dtype, [variable])

    def _point_in(self, op: Op) -> tuple[int | None, ...]:
        """For each index of a load or store, the axis of the grid that it is, if it is one."""
        indices = (self.ops[at] for at in op.args[: -1 if op.opcode is STORE else None])
        plain = (x.args[0] if x.opcode is CHECK else self.axes for x in indices)
        return tuple(at if at < self.axes else None for at in plain)

    def _only_updates(self, uses: Collection[int]) -> bool:
        """Whether these loads and stores pair up into updates that can each be atomic."""
        paired = set()
        for store in (at for at in uses if self.ops[at - 1].opcode is ATOMIC):
            chain = self.ops[store - 1].attr
            between = (self.ops[at] for at in range(chain[0], store) if at not in chain)
            if not any(arg in chain for op in between for arg in op.args):
                paired |= {chain[0], store}
        return paired == set(uses)

    def code(self, name: str, dtypes: Sequence[DType]) -> KernelSource:
        """Points cannot meet in an output whose indices always hold the whole point, in one way."""
        ops, covered, grid = list(self.ops), [], tuple(range(self.axes))
        in_order = serial = False
        heads = [(at, x.attr) for at, x in enumerate(ops) if x.opcode in (LOOP, IF)]
        for array in range(self.inputs, self.inputs + len(dtypes)):
            uses = {
                at: self._point_in(op)
                for at, op in enumerate(ops)
                if op.opcode in (LOAD, STORE) and op.attr == array
            }
            steady = {axes[0] for axes in zip(*uses.values(), strict=True) if len(set(axes)) == 1}
            meet, read = not steady >= set(grid), any(ops[at].opcode is LOAD for at in uses)
            in_order |= meet and read
            serial |= meet and read and not self._only_updates(uses)
            sure = (at for at in uses if not any(start < at < end for start, end in heads))
            covered.append(not read and any(uses[at] == grid for at in sure))
            for at in (at - 1 for at in uses if not meet and ops[at - 1].opcode is ATOMIC):
                ops[at] = Op(CONST, bool_, (), b"\0")  # the store alone will do
        return KernelSource(name, tuple(dtypes), tuple(ops), in_order, serial, tuple(covered))

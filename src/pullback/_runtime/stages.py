"""Running a program whose sizes depend on data: in pieces, reading each size as it is found.

Each piece is an ordinary program with named sizes. Python also steps the loops and branches that
find sizes which compiled code cannot follow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from pullback._control.attention import FlashAttention
from pullback._control.branch import COND
from pullback._control.dynamic_loop import DYNAMIC_WHILE
from pullback._ir.data_sizes import find_names, measure, shown_by
from pullback._ir.node import PICK, Node, Step, placeholder, walk
from pullback._ir.program import Program, inner_programs, memoize_on_program
from pullback._ir.sizes import Dim, Name, Sizes, names_in, upper_bound
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import uses
from pullback._primitives.masks import cut
from pullback._primitives.sorting import Sort
from pullback._support.cache import Cache
from pullback._support.dtypes import Array

MAX_SIZES = 256  # for each piece

_Action: TypeAlias = Callable[[list[Array], dict[Name, Dim]], list[Array]]


class PieceRunner(Protocol):
    @property
    def is_native(self) -> bool: ...

    def __call__(self, piece: Program, sizes: Sizes, /) -> Callable[[list[Array]], list[Array]]:
        """What runs a piece at some sizes."""


@memoize_on_program
def is_staged(program: Program, natively: bool) -> bool:
    """`natively`, a loop or branch finds its sizes in compiled code, if they have bounds."""
    if not uses(program, measure, DYNAMIC_WHILE):
        return False
    from pullback._loops.simplify import expand  # the compiler is slow to import

    return not natively or any(_needs_python(step) for step in expand(program).steps)


def _needs_python(step: Step | Node) -> bool:
    if step.op in (measure, DYNAMIC_WHILE):
        return True
    steps = [x for inner in inner_programs(step.params) for x in inner.all_steps()]
    names = frozenset().union(*(x.op.binds(x.params) for x in steps))
    if not all(name.most for name in names) or any(x.op is DYNAMIC_WHILE for x in steps):
        return True
    return bool(names) and not all(_suits_native(x, names) for x in inner_programs(step.params))


def _suits_native(program: Program, names: frozenset[Name]) -> bool:
    """Memory is planned for the greatest sizes, and libraries and sorts only for fixed ones."""
    for step in program.steps:
        shapes = [program.types[x][0] for x in step.inputs if program.types[x][1] is not None]
        shapes += [step.shape] if step.dtype is not None else [shape for shape, _ in step.shape]
        is_rigid = isinstance(step.op, ExternCall | FlashAttention | Sort)
        if is_rigid and names & (names_in(tuple(shapes)) | find_names(step)):
            return False
        if any(upper_bound(size, names) is None for shape in shapes for size in shape):
            return False
    return all(_suits_native(x, names) for s in program.steps for x in inner_programs(s.params))


def _has_stages(step: Step | Node) -> bool:
    inner = inner_programs(step.params)
    return step.op in (measure, DYNAMIC_WHILE) or any(is_staged(x, False) for x in inner)


def _is_free(node: Node) -> bool:
    """Views and constants are made again in each piece that reads them."""
    return not node.inputs or (node.op.view and node.op is not PICK)


class Stages:
    """`program` is expanded, so its only higher-order primitives are loops and branches."""

    def __init__(self, program: Program, backend: PieceRunner) -> None:
        from pullback._loops.simplify import scans_as_while_loops

        self._backend, self._shown = backend, shown_by(program.inputs)
        self._in_python = _needs_python if backend.is_native else _has_stages
        program = scans_as_while_loops(program, self._in_python)
        self._inputs = [placeholder(*type_) for type_ in program.inputs]
        self._outputs, nodes = program.apply_all(self._inputs)
        self._binders = {name: node for node in nodes for name in node.op.binds(node.params)}
        # Each stage is a node that Python runs, or the results of a piece, with what it reads.
        self._stages: list[tuple[Any, list[Node]]] = []
        self._homes: dict[Node, list[Node] | None] = dict.fromkeys(self._inputs)
        self._compute(self._outputs)
        self._steps = [self._step(*stage) for stage in self._stages]
        last = {x: at for at, (_, reads, _) in enumerate(self._steps) for x in reads}
        self._dead = [
            [x for x in set(reads) if last[x] == at and x not in self._outputs]
            for at, (_, reads, _) in enumerate(self._steps)
        ]

    def _has_home(self, node: Node) -> bool:
        return node in self._homes or (node.op is PICK and self._ran(node.inputs[0]))

    def _ran(self, node: Node) -> bool:
        return node in self._homes and self._homes[node] is None

    def _compute(self, wanted: Sequence[Node]) -> None:
        """Add the stages that give `wanted` their values."""
        for node in walk(wanted, self._has_home):
            if not self._has_home(node):
                for name in find_names(node) & self._binders.keys():
                    self._run_in_python(self._binders[name])
                if self._in_python(node):
                    self._run_in_python(node)
        order = walk(wanted, self._has_home)
        reads = [node for node in order if self._has_home(node)]
        for node in reads:
            if (results := self._homes.get(node)) is not None and node not in results:
                results.append(node)
        if results := [node for node in dict.fromkeys(wanted) if node not in reads]:
            made = (x for x in order if not (self._has_home(x) or _is_free(x) or x.dtype is None))
            self._homes.update(dict.fromkeys([*made, *results], results))
            self._stages.append((results, reads))

    def _run_in_python(self, node: Node) -> None:
        if node not in self._homes:
            for name in find_names(node) & self._binders.keys():
                self._run_in_python(self._binders[name])
            self._compute(node.inputs)
            self._homes[node] = None
            self._stages.append((node, list(node.inputs)))

    def _step(self, what: Any, reads: list[Node]) -> tuple[_Action, list[Node], list[Any]]:
        if not isinstance(what, Node):
            return self._piece(Program.of(reads, what, walk(what, reads.__contains__))), reads, what
        if what.op is measure:
            return _measurer(what.params[0].atom), reads, []
        inner = [stages(program, self._backend) for program in inner_programs(what.params)]
        action = _branch(*inner) if what.op is COND else _loop(what, *inner)
        return action, reads, [pick() for pick in what.picks]

    def _piece(self, program: Program) -> _Action:
        names, ready = tuple(program.free), Cache[Any](MAX_SIZES)

        def run(arrays: list[Array], sizes: dict[Name, Dim]) -> list[Array]:
            values = tuple([sizes[name] for name in names])
            if (found := ready.get(values)) is None:
                found = self._backend(program, dict(zip(names, values, strict=True)))
                ready.put(values, found)
            return list(found(arrays))

        return run

    def run(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        known = {**sizes, **{n: arrays[at].shape[axis] for n, (at, axis) in self._shown.items()}}
        values = dict(zip(self._inputs, arrays, strict=True))
        for (action, reads, results), dead in zip(self._steps, self._dead, strict=True):
            operands = [values[node] for node in reads]
            for node in dead:
                del values[node]
            values.update(zip(results, action(operands, known), strict=True))
        return [values[node] for node in self._outputs]


def _measurer(name: Name) -> _Action:
    def run(arrays: list[Array], sizes: dict[Name, Dim]) -> list[Array]:
        sizes[name] = int(arrays[0])
        return []

    return run


def _branch(yes: Stages, no: Stages) -> _Action:
    return lambda arrays, sizes: (yes if arrays[0] else no).run(arrays[1:], sizes)


def _loop(node: Node, body: Stages, test: Stages) -> _Action:
    found = {
        name: at for name, at in shown_by(node.shape).items() if name in node.op.binds(node.params)
    }

    def run(arrays: list[Array], sizes: dict[Name, Dim]) -> list[Array]:
        carry, fixed = cut(arrays, len(node.shape))
        while test.run(carry + fixed, sizes)[0]:
            carry = body.run(carry + fixed, sizes)
        sizes.update((name, carry[at].shape[axis]) for name, (at, axis) in found.items())
        return carry

    return run


@memoize_on_program
def stages(program: Program, backend: PieceRunner) -> Stages:
    return Stages(program, backend)

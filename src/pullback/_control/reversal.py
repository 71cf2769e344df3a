"""Reversing one step of a loop, or one side of a branch: what it saves, and its backward pass.

The backward pass computes most values again. It saves the carries that it reads, unless one is a
large tensor with small updates. Then it saves only the elements that are overwritten, and puts
them back as it goes (an undo log), through inner loops too.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pullback._control.flow import ControlFlow, Unsavable
from pullback._control.updates import MIN_IN_PLACE, read_place, walk_chain
from pullback._ir.data_sizes import find_names, find_needed
from pullback._ir.local_sizes import bound_hint, find_worst
from pullback._ir.node import INPUT, PICK, Node, Step, Type, placeholder, walk
from pullback._ir.program import Program, inner_programs, memoize_on_program, replay
from pullback._ir.sizes import Dim, find_bounded, names_in, serial, size_hint
from pullback._ir.source import attributed_to
from pullback._primitives.contraction import matmul
from pullback._primitives.higher_order import find_active_outputs, inline_calls, origins
from pullback._primitives.indexing import scatter
from pullback._primitives.masks import Mask, present, select_masked, spread
from pullback._primitives.squares import smooth_squares
from pullback._primitives.views import blank, or_zeros, slice_, update, whole
from pullback._support.dtypes import accumulator_type
from pullback._transforms.autodiff import Adjoint, Dual, by_adjoint, differentiate, transpose, widen

MAX_CARRIES = 8  # a step saves its matmuls if they are at most this many times its carry


def count_bytes(types: Iterable[Type]) -> Dim:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)


class _Cycle(Exception):  # noqa: N818 (it is a request, not an error)
    """The nodes in `args` need each other's values."""


class Reversal:
    """The first `lost` inputs of `body` are gone by the backward pass, and the first `moving`
    differ from step to step. Those `held` get their cotangents added to a total.

    `forward` gives the outputs, and then what is saved, whose types are `saved`.
    """

    def __init__(
        self,
        body: Program,
        active: Mask,
        held: Mask,
        restored: Mask,
        lost: int = 0,
        moving: int = 0,
    ) -> None:
        self._since, self._free = serial(), body.free
        self._body = body = smooth_squares(inline_calls(body), active)
        self._active, self._held, self._lost = active, held, lost
        self.restored = restored
        self._restored = {at: origins(body)[at] for at, wanted in enumerate(restored) if wanted}
        self._inputs = [placeholder(*type_) for type_ in body.inputs]
        self._seeds = [placeholder(*type_) for type_ in select_masked(body.inputs, active)]
        self._saved: dict[Node, None] = {}
        self._backward: dict[Mask, Program] = {}
        self._linearize()
        self._kept = {*self._inputs[:lost], *self._overwritten.values()}
        self._products = self._find_products(moving)
        self.seeded = find_active_outputs(body, active)
        self._build_backward(self.seeded)
        padded = [self._pad(x) for x in self._saved]
        self.saved = [x.type for x in padded]
        self.forward = self._close(self._inputs, [*self._outputs, *padded])

    def _close(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
        return Program.of(
            inputs, outputs, find_needed(outputs, set(inputs).__contains__, self._since)
        )

    def _linearize(self) -> None:
        body, chains = self._body, {at: list(walk_chain(self._body, at)) for at in self._restored}
        undone = {(id(step), result) for chain in chains.values() for _, step, result, _ in chain}
        self._adjoints: dict[int, Adjoint] = {}

        def rule(step: Step, operands: list[Dual]) -> Any:
            mask = (
                ()
                if step.dtype is not None
                else [(id(step), i) in undone for i in range(len(step.shape))]
            )
            if not any(mask):
                return differentiate(step, operands, reverse=True)
            if not isinstance(step.op, ControlFlow):
                raise Unsavable
            inputs, seeds = [x.primal for x in operands], [x.tangent for x in operands]
            outputs, back = step.op.reverse(inputs, present(seeds), tuple(mask), step.params)
            self._adjoints[id(step)] = back
            return list(map(Dual, outputs, by_adjoint(step, seeds, back)))

        duals = list(map(Dual, self._inputs, spread(self._seeds, self._active)))
        values = body.interpret(duals, rule, range(len(body.types)))
        self._outputs = [values[at].primal for at in body.outputs]
        self._tangents = [values[at].tangent for at in body.outputs]
        self._chains = [
            (values[new].primal, id(step), result, values[old].primal)
            for chain in chains.values()
            for new, step, result, old in chain
        ]
        self._loops = {new.inputs[0] for new, _, result, _ in self._chains if result is not None}
        writes = ((new, old) for new, _, result, old in self._chains if result is None)
        self._overwritten = {x: read_place(x, old, list(x.inputs[2:])) for x, old in writes}

    def _find_products(self, moving: int) -> set[Node]:
        changing = set(self._inputs[:moving])
        for node in walk(self._outputs) if moving else ():
            changing.update([node] * (not changing.isdisjoint(node.inputs)))
        return {x for x in changing if x.op is matmul and names_in(x.shape) <= self._free}

    @property
    def saved_inputs(self) -> list[int]:
        return [at for at, x in enumerate(self._inputs) if x in self._saved]

    def _pad(self, x: Node) -> Node:
        """A size that is found in the step is saved at its bound."""
        if not (own := names_in(x.shape) - self._free):
            return x
        shape = [find_worst(size, 0, (own | find_bounded(size)) - self._free) for size in x.shape]
        if math.inf in shape:
            raise Unsavable
        return update(blank(shape, x.dtype), x, whole(x.shape))

    def backward(self, given: Mask) -> tuple[Program, Mask]:
        """The backward pass for the cotangents of the `given` outputs, and those that it takes.

        Its inputs are those of the body that are not lost, the restored outputs, what was saved,
        the cotangents and the totals. It gives the restored inputs, and then the cotangents.
        """
        given = self.seeded if self._restored else tuple(map(min, given, self.seeded))
        return self._backward.get(given) or self._build_backward(given), given

    def _build_backward(self, given: Mask) -> Program:
        body, is_first = self._body, not self._backward
        cotangents = [placeholder(*type_) for type_ in select_masked(body.results, given)]
        totals = [
            placeholder(n, accumulator_type(t)) for n, t in select_masked(body.inputs, self._held)
        ]
        held = select_masked(self._held, self._active)
        parts = transpose(
            self._seeds, self._tangents, spread(cotangents, given), spread(totals, held)
        )
        outputs = [self._inputs[origin] for origin in self._restored.values()]  # type: ignore[index]
        outputs += [
            widen(x) if wide else x
            for x, wide in zip(map(or_zeros, parts, self._seeds), held, strict=True)
        ]
        finals = [placeholder(*body.results[at]) for at in self._restored]
        earlier = self._undo_updates(finals)
        order = self._sort(outputs, earlier, {*cotangents, *totals, *finals})
        if is_first:
            products = [x.type for x in order if x in self._products]
            if size_hint(count_bytes(products)) > MAX_CARRIES * size_hint(
                count_bytes(body.inputs[: self._lost])
            ):
                self._products = set()
                order = self._sort(outputs, earlier, {*cotangents, *totals, *finals})
            self._saved = {x: None for x in order if self._is_saved(x, earlier)}
        saved = {x: placeholder(*self._pad(x).type) for x in self._saved}
        copies = self._copy(order, earlier, saved)
        inputs = [*self._inputs[self._lost :], *finals, *saved.values(), *cotangents, *totals]
        self._backward[given] = program = self._close(inputs, [copies[x] for x in outputs])
        return program

    def _undo_updates(self, finals: Sequence[Node]) -> dict[Node, Node]:
        """Each version of a restored tensor, in terms of the next."""
        earlier = {self._outputs[at]: x for at, x in zip(self._restored, finals, strict=True)}
        for new, step, result, old in self._chains:
            if result is not None:
                earlier[old] = self._adjoints[step].find_restored(result)
            elif new.op is update:
                earlier[old] = update.bind((new, self._overwritten[new]), new.params)
            else:
                earlier[old] = scatter(new, self._overwritten[new], new.inputs[2:], new.params[0])
        return earlier

    def _is_saved(self, node: Node, earlier: dict[Node, Node]) -> bool:
        if node in earlier:
            return False
        is_result = node.op is PICK and node.inputs[0] in self._loops
        return is_result or node in self._kept or node in self._products

    def _sort(self, outputs: list[Node], earlier: dict[Node, Node], late: set[Node]) -> list[Node]:
        """The nodes of the backward pass, in order.

        An inner loop's backward pass may need a value that was read before the loop overwrote its
        source, which only that pass would restore. The smallest value on such a cycle is saved.
        """
        graph = find_needed([*outputs, *earlier.values()], lambda x: x.op is INPUT, self._since)
        binders = {name: x for x in graph for name in x.op.binds(x.params)}
        for node in walk(graph):
            late.update([node] * (not late.isdisjoint(node.inputs)))

        def list_needs(node: Node) -> Iterator[Node]:
            if node in earlier:
                yield earlier[node]
                return
            is_saved = self._is_saved(node, earlier)
            yield from () if is_saved else node.inputs
            names = binders and (names_in(node.shape) if is_saved else find_names(node))
            yield from (binders[x] for x in sorted(names, key=lambda x: x.serial) if x in binders)

        while True:
            try:
                return _sort_acyclic(outputs, list_needs)
            except _Cycle as cycle:
                plain = [
                    x for x in cycle.args if not (x in late or x in earlier or x.dtype is None)
                ]
                if not (plain := [x for x in plain if x.size and x not in self._kept]):
                    raise Unsavable from None
                self._kept.add(min(plain, key=lambda x: size_hint(x.size)))

    def _copy(
        self, order: list[Node], earlier: dict[Node, Node], saved: dict[Node, Node]
    ) -> dict[Node, Any]:
        copies: dict[Node, Any] = {}
        for node in order:
            with attributed_to(node.source):
                if node in earlier:
                    copies[node] = copies[earlier[node]]
                elif self._is_saved(node, earlier):
                    copies[node] = slice_(saved[node], whole(node.shape))
                elif node.op is PICK:
                    copies[node] = copies[node.inputs[0]][node.params[0]]
                else:
                    inputs = [copies[x] for x in node.inputs]
                    copies[node] = node if node.op is INPUT else replay(node, inputs)  # type: ignore[arg-type]
        return copies


def _sort_acyclic(outputs: Sequence[Node], list_needs: Any) -> list[Node]:
    done: dict[Node, None] = {}
    path: dict[Node | None, Iterator[Node]] = {None: iter(outputs)}
    while path:
        node = next(reversed(path))
        if (need := next(path[node], None)) is None:
            del path[node]
            done.update({} if node is None else {node: None})
        elif need in path:
            nodes = list(path)
            raise _Cycle(*nodes[nodes.index(need) :])
        elif need not in done:
            path[need] = list_needs(need)
    return list(done)


reverse_program = memoize_on_program(Reversal)


def _count_written(program: Program, at: int, estimate: Callable[[Any], float]) -> float:
    """How many elements the updates behind an output overwrite, given an `estimate` of sizes."""
    program, total = inline_calls(program), 0.0
    for _, step, result, _ in walk_chain(program, at):
        if result is None:
            total += estimate(math.prod(program.types[step.inputs[1]][0]))
        elif isinstance(step.op, ControlFlow):
            bodies = inner_programs(step.params)[: 1 + step.op.is_branch]
            each = max(_count_written(body, result, estimate) for body in bodies)
            steps = step.op.count_steps(step.params)
            total += each and each * (math.inf if steps is None else estimate(steps))
        else:
            return math.inf
    return total


def _is_worth_undoing(body: Program, at: int) -> bool:
    """A log takes room for the most that a step may write, and time for what it does write."""
    size = size_hint(math.prod(body.inputs[at][0]))
    most, usual = (_count_written(body, at, estimate) for estimate in (bound_hint, size_hint))
    return size >= max(MIN_IN_PLACE, 0.9 * most, min(2 * most, 1.5 * usual))


@memoize_on_program
def reverse_step(
    body: Program, active: Mask, restored: Mask, carried: int, moving: int
) -> Reversal:
    """For a loop. It restores more than it is asked to where that saves less than the carry."""
    held = tuple(varies and at >= moving for at, varies in enumerate(active))
    plain = Reversal(body, active, held, restored, carried, moving)
    wanted = list(restored)
    for at in (at for at in plain.saved_inputs if at < carried and origins(body)[at] == at):
        wanted[at] = _is_worth_undoing(body, at)
    try:
        return (
            plain
            if tuple(wanted) == restored
            else Reversal(body, active, held, tuple(wanted), carried, moving)
        )
    except Unsavable:
        return plain

"""Dependence analysis: whether the steps of a counted loop touch different elements."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from pullback._ir.node import CONSTANT, PICK, Node, Step
from pullback._ir.program import Program, inner_programs, replay
from pullback._ir.sizes import Dim, Name, find_bounded, names_in, size_hint, substitute
from pullback._primitives.higher_order import HigherOrder, inline_calls, origins
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.views import Window, are_apart, slice_, update, whole


class Touch(NamedTuple):
    window: Window
    writes: bool
    step: Step | None = None  # if it is a slice or an update of the program itself


def list_touches(program: Program, carry: int) -> Iterator[Touch]:
    """The reads and writes of an input that is only updated in place, and of its later versions."""
    first, versions, (shape, _) = len(program.inputs), {carry}, program.inputs[carry]
    loops: dict[int, list[bool]] = {}  # for each, the results that are versions
    for index, step in enumerate(program.steps, first):
        if step.op is PICK and step.inputs[0] in loops:
            versions.update([index] * loops[step.inputs[0]][step.params[0]])
        for at in (at for at, x in enumerate(step.inputs) if x in versions):
            if isinstance(step.op, HigherOrder):
                found = step.op.origins(step.params)
                loops[index] = [x is not None and step.inputs[x] in versions for x in found]
                yield from _list_inner(step, at, whole(shape))
            elif at == 0 and step.op in (slice_, update):
                yield Touch(step.params[0], step.op is update, step)
            elif at == 0 and step.op in (gather, scatter):
                yield Touch(_find_window(program, step, whole(shape)), step.op is scatter)
            else:
                yield Touch(whole(shape), False)
            versions.update([index] * (at == 0 and step.op.overwrites))
    passed = [x for x in program.outputs if x in versions]
    if len(passed) > 1 or (passed and origins(program)[program.outputs.index(passed[0])] != carry):
        yield Touch(whole(shape), False)


def _list_inner(step: Step, at: int, everything: Window) -> Iterator[Touch]:
    assert isinstance(step.op, HigherOrder)
    kept = step.op.origins(step.params)
    for inner in inner_programs(step.params):
        place = at - (len(step.inputs) - len(inner.inputs))
        passed = [result for result, x in enumerate(origins(inner)) if x == place]
        is_changed = not step.op.is_branch and place < len(inner.outputs) and kept[place] != at
        if (
            is_changed
            or any(kept[x] != at for x in passed)
            or len(inner.inputs[place][0]) != len(everything)
        ):
            yield Touch(everything, False)
        else:
            yield from (x._replace(step=None) for x in list_touches(inner, place))


def _find_window(program: Program, step: Step, everything: Window) -> Window:
    """A window around the elements that a gather or a scatter may touch."""
    window, first, axes = list(everything), len(program.inputs), step.params[0]
    for axis, index in zip(axes, step.inputs[-len(axes) :], strict=True):
        given = program.steps[index - first] if index >= first else None
        if given and given.op is CONSTANT and type(given.params[0]) is not bytes:
            window[axis] = given.params[0], 1, 1
    return tuple(window)


def never_meet(
    a: Window, b: Window, counter: Name, outer: frozenset[Name], at_once: bool = False
) -> bool:
    """Whether one window at any step is apart from the other at any other step, and `at_once`.

    The `outer` names have one value throughout the loop.
    """
    if at_once and not are_apart(a, b):
        return False
    return are_apart(a, _move_later(b, counter, outer)) and (
        a == b or are_apart(_move_later(a, counter, outer), b)
    )


def _move_later(window: Window, counter: Name, outer: frozenset[Name]) -> Window:
    """The window at any later step."""
    gap = Name("gap")
    gap.most = (counter.most[0] - 1 - counter.size,)
    sizes: dict[Name, Dim] = {counter: counter.size + 1 + gap.size}
    inner = (names_in(window) | find_bounded(window)) - outer - {counter}
    for name in sorted(inner, key=lambda name: name.serial):
        sizes[name] = name.renamed(sizes).size
    moved: Window = substitute(window, sizes)
    return moved


def find_outer(body: Program, counter: Name) -> frozenset[Name]:
    bounded = find_bounded(tuple(name.size for name in (counter, *body.free)))
    return body.free.union(bounded, *(names_in(name.most) for name in bounded)) - {counter}


def are_apart_across_steps(touches: list[Touch], body: Program, counter: Name) -> bool:
    outer, windows = find_outer(body, counter), {x.window: None for x in touches}
    written = {x.window: None for x in touches if x.writes}
    return all(never_meet(a, b, counter, outer) for a in written for b in windows)


def are_independent(body: Program, counter: Name) -> bool:
    """Whether each step only updates elements that no other step touches."""
    if any(origin != at for at, origin in enumerate(origins(body))):
        return False
    touches = (list(list_touches(body, at)) for at in range(len(body.outputs)))
    return all(are_apart_across_steps(own, body, counter) for own in touches)


def _find_early_reads(body: Program, carry: int, counter: Name, count: Dim) -> list[Step]:
    """The slices that only later steps overwrite, if nothing else orders the steps."""
    touches, outer = list(list_touches(body, carry)), find_outer(body, counter)
    written = list({x.window: None for x in touches if x.writes})
    each = sum(size_hint(math.prod(n for _, _, n in window)) for window in written)
    if 2 * each * size_hint(count) < size_hint(math.prod(body.inputs[carry][0])):
        return []  # a copy of the carry would cost more than the loop
    early = []
    for x in touches:
        if all(never_meet(window, x.window, counter, outer) for window in written):
            continue
        later = _move_later(x.window, counter, outer)
        if x.writes or not x.step:
            return []
        if not all(are_apart(y, window) for y in (x.window, later) for window in written):
            return []
        early.append(x.step)
    return early


def remove_antidependences(body: Program, counter: Name, count: Dim) -> tuple[Program, list[int]]:
    """In `x[i] = x[i + 1]`, the read can as well be of `x` before the loop. That frees the steps.

    Gives a body with more inputs at its end, and the carries whose first values those are.
    """
    flat = inline_calls(body)
    carries = (at for at, origin in enumerate(origins(flat)) if origin == at != flat.outputs[at])
    reads = {id(x): at for at in carries for x in _find_early_reads(flat, at, counter, count)}
    if not (copied := sorted(set(reads.values()))):
        return body, []

    def run(inputs: list[Node]) -> Any:
        firsts = dict(zip(copied, inputs[len(flat.inputs) :], strict=True))

        def rule(step: Step, operands: list[Node]) -> Any:
            return replay(step, [firsts[reads[id(step)]]] if id(step) in reads else operands)

        return flat.interpret(inputs[: len(flat.inputs)], rule)

    return Program.build([*flat.inputs, *(flat.inputs[at] for at in copied)], run), copied

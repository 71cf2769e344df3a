"""Computing the values of lazy nodes."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from pullback._ir.interpreter import compact
from pullback._ir.node import (
    ABSTRACT,
    DATA,
    PICK,
    SATURATED_COST,
    TAPE_COST,
    TAPED,
    TRACED,
    Node,
    data,
    pending_cost_of,
    walk,
)
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.sizes import NO_SIZES, size_hint
from pullback._primitives.higher_order import inline_calls, origins, reshape_copies
from pullback._primitives.views import MAX_AXES
from pullback._runtime.execute import LARGE, executable, has_prints, protection
from pullback._runtime.transaction import Protection, Reuse, Transaction
from pullback._support import forking, memory
from pullback._support.devices import CPU, Resident
from pullback._support.dtypes import Array, int64
from pullback._support.options import options
from pullback._tensor.in_place import UNFINISHED, run_in_place

KEEPS_INPUTS = ABSTRACT | TRACED | TAPED
MAX_DIRECT_COST = 32  # the pending cost up to which a graph skips the plan cache
MAX_EAGER_VIEW = 1 << 14  # elements
MIN_DONATED_BYTES = 4096  # a smaller array is as quickly copied


# Held while nodes change, so that another thread never walks a half-changed graph.
changing = threading.RLock()
forking.around_fork(changing)


def view_eagerly(x: Node, view: Callable[[Array], Any]) -> Node | None:
    """A small view of computed data. NumPy makes it in less time than its nodes would take."""
    if x.op is not DATA or x.flags or is_shared(x) or type(value := x.value) is not np.ndarray:
        return None
    try:
        part = view(value)
    except (IndexError, ValueError, TypeError):  # the usual way has a better message
        return None
    if part.size > MAX_EAGER_VIEW or part.ndim > MAX_AXES or options.compile == "always":
        return None
    return data(compact(part), x.dtype, None, x.device)


def is_shared(node: Node) -> bool:
    """Whether it is data in another library's memory. Its pending cost marks all that reads it."""
    return node.pending_cost == SATURATED_COST and node.op is DATA


def snapshot(node: Node) -> Node:
    """`node`, computed now and in memory of its own, since it may read memory that is shared."""
    was_shared = is_shared(node)
    evaluate([node])
    value = node.value
    is_own = value.memory.is_own if type(value) is Resident else value.flags.writeable
    return (
        node
        if is_own and not was_shared
        else data(memory.copy(value), node.dtype, None, node.device)
    )


def snapshot_inputs(root: Node) -> None:
    """Copy the shared memory that a node on the tape reads, since `backward` reads it again."""
    for node in walk([root], lambda x: x.pending_cost < SATURATED_COST or has_value(x)):
        if node.pending_cost == SATURATED_COST and node.value is None:
            node.inputs = tuple([snapshot(x) if is_shared(x) else x for x in node.inputs])
            node.pending_cost = TAPE_COST


def evaluate(nodes: Iterable[Node]) -> None:
    """Give each of `nodes`, which must not be abstract, its value."""
    places: dict[str, list[Node]] = {}
    for node in nodes:
        places.setdefault(node.device or CPU, []).append(node)
    for device, wanted in places.items():
        _evaluate_on(device, wanted)


def _evaluate_on(device: str, nodes: list[Node]) -> None:
    with changing:
        if device is CPU and _run_directly(nodes):
            return None
        program, leaves, targets, reuse = _plan([x for x in nodes if x.value is None], device)
        if reuse:  # no other thread may look at an array while it is being overwritten
            return _compute(program, leaves, targets, reuse, device)
    if targets:
        _compute(program, leaves, targets, reuse, device)


def _run_directly(wanted: list[Node]) -> bool:
    """Run a tiny graph directly on NumPy: that is faster than a cache lookup."""
    if options.compile == "always" or options.check_nans:
        return False
    if sum([node.pending_cost for node in wanted]) > MAX_DIRECT_COST:
        return False
    order = walk(wanted, has_value)
    pending = [node for node in order if node.value is None]
    for node in pending:
        if (
            (op := node.op) is UNFINISHED
            or op is PICK
            or node.dtype is None
            or op.overwrites
            or (op.view and node.size >= LARGE and reshape_copies(op, node.inputs[0].op))
            or op.work(node, [x.shape for x in node.inputs]) >= LARGE  # type: ignore[arg-type]
        ):
            return False
    values = {node: node.value for node in order}
    with np.errstate(all="ignore"):
        for node in pending:
            value = node.op.numpy(node)(*map(values.get, node.inputs))  # type: ignore[arg-type]
            if node in wanted or not _is_free(node):
                _settle(node, value := compact(value))
            values[node] = value
    return True


def _compute(
    program: Program, leaves: list[Node], targets: list[Node], reuse: Reuse, device: str
) -> None:
    run = executable(program, reuse, device=device)
    arrays = [leaf.value for leaf in leaves]
    if not reuse:
        return settle_all(targets, run(arrays))
    transaction = Transaction(arrays, _protection(program, reuse, device))
    run_in_place(run, transaction, leaves, partial(settle_all, targets))
    return None


@memoize_on_program
def _protection(program: Program, reuse: Reuse, device: str) -> Protection:
    return protection(program, reuse, False, NO_SIZES, device)


def settle_all(nodes: list[Node], values: list[Array]) -> None:
    with changing:
        for node, value in zip(nodes, values, strict=True):
            _settle(node, value)


def _settle(node: Node, value: Array) -> None:
    if node.value is None:
        node.value, node.pending_cost = value, pending_cost_of(value)
        if not node.flags & KEEPS_INPUTS:
            node.op, node.inputs, node.params = DATA, (), ()


def has_value(node: Node) -> bool:
    return node.value is not None


def _plan(wanted: list[Node], device: str) -> tuple[Program, list[Node], list[Node], Reuse]:
    order = with_siblings(walk(wanted, has_value))
    if unfinished := next((node for node in order if node.op is UNFINISHED), None):
        unfinished.params[0]()
        del order, unfinished
        return _plan([x for x in wanted if x.value is None], device)
    held = find_held(order) | _needed_by_derivatives(order)
    leaves = [node for node in order if node.value is not None]
    asked = set(wanted)
    kept = held | asked
    for node in reversed(order):
        # Keep what the user still holds, or reading it later would compute it again. A view
        # that is no smaller than its input is made again for free from that.
        if node in kept and node.value is None and node not in asked and _is_free(node):
            kept.remove(node)
            kept.update(node.inputs)
    targets = [
        node for node in order if node in kept and node.value is None and node.dtype is not None
    ]
    if device is not CPU:  # the value of a node with no device stays with the CPU
        targets = [node for node in targets if node.device]
        kept.update(x for node in order if node in kept and not node.device for x in walk([node]))
    program = Program.of(leaves, targets, order)
    if has_prints(program):  # the token of a print that a backward pass repeats must stay unread
        targets = [node for node in targets if node in asked or node.type != ((), int64)]
        program = Program.of(leaves, targets, walk(targets, has_value))
    reuse = tuple(pair for pair in updates(program) if _is_spare(leaves[pair[0]], kept))
    return program, leaves, targets, reuse


def _is_free(node: Node) -> bool:
    if not node.inputs:
        return True
    return node.op.view and node.op is not PICK and node.size >= node.inputs[0].size


def with_siblings(order: list[Node], known: Iterable[Node] = ()) -> list[Node]:
    """Add the other live results of the nodes that have several, unless they are `known`."""
    wholes = [node for node in order if node.dtype is None]
    if not wholes:
        return order
    seen = {*order, *known}
    picks = (reference() for whole in wholes for reference in whole.picks)
    return order + [pick for pick in picks if pick and pick.value is None and pick not in seen]


def count_references(nodes: list[Node]) -> list[int]:
    """How many references each has, besides that of this list."""
    nodes.append(Node.__new__(Node))  # nothing else refers to this one, so it shows the baseline
    *counts, baseline = map(sys.getrefcount, nodes)
    nodes.pop()
    return [count - baseline for count in counts]


def find_held(order: list[Node]) -> set[Node]:
    """The nodes that something outside this graph refers to."""
    inside = Counter([id(x) for node in order if node.value is None for x in node.inputs])
    counts = count_references(order)
    return {node for node, count in zip(order, counts, strict=True) if count > inside[id(node)]}


def _needed_by_derivatives(order: list[Node]) -> set[Node]:
    recorded = [node for node in order if node.flags & KEEPS_INPUTS and node.value is None]
    return {x for node in recorded for x in node.inputs if not x.flags & KEEPS_INPUTS}


def _is_spare(leaf: Node, kept: set[Node]) -> bool:
    return leaf not in kept and not leaf.flags and memory.is_exclusive([leaf.value], 0, known=1)


@memoize_on_program
def updates(program: Program) -> Reuse:
    """The large inputs that an output is a chain of small updates of, each with that output."""
    if all(origin is None for origin in origins(program)):  # spare the inlining
        return ()
    program = inline_calls(program)
    outputs = enumerate(zip(origins(program), program.outputs, strict=True))
    pairs = {
        origin: at for at, (origin, value) in outputs if origin is not None and origin != value
    }
    sizes = [size_hint(math.prod(shape)) * dtype.itemsize for shape, dtype in program.inputs]
    return tuple(pair for pair in pairs.items() if sizes[pair[0]] >= MIN_DONATED_BYTES)

"""Branches and loops. Python takes them if it knows the condition; if not, they are compiled."""

import math
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

import pullback as pb
from pullback._ir.local_sizes import find_worst
from pullback._ir.node import constant
from pullback._ir.sizes import Dim, greatest
from pullback._primitives.views import slice_, update, whole, zeros
from pullback._support.dtypes import int64
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.scope import tracing
from pullback._tensor.tensor import Tensor, wrap
from pullback._tracing.boundary import trace_closure
from pullback.onnx._registry import Flag, Unread, lowers
from pullback.onnx._signature import Declared
from pullback.onnx._values import items, tensors

_ENDLESS = 2**31 - 1  # exporters write the largest int32 or int64 for "no limit"


def _scalar(value: Any, default: Any = None) -> Any:
    """A number, a size, or a traced tensor with no axes."""
    found = [default] if value is None else items(value)
    if len(found) != 1:
        raise ValueError(f"a condition or a count must be one value, not {len(found)}")
    return found[0]


@lowers("If")
def if_(test: Unread, *, then_branch: Any, else_branch: Any) -> tuple[Any, ...]:
    if not isinstance(test := _scalar(test), Tensor):
        return tuple((then_branch if test else else_branch)())
    branches = [lambda: tensors(then_branch()), lambda: tensors(else_branch())]
    try:
        return tuple(pb.cond(test, *branches))
    except TypeError as error:
        is_nested = "\n" in str(error)  # it names a node inside a branch, and would only come again
        if is_nested or (rooms := _find_rooms(branches)) is None:
            raise
    padded = pb.cond(test, *(partial(_pad_results, branch, rooms) for branch in branches))
    return tuple(starmap(_cut_back, padded))


def _find_rooms(branches: Any) -> list[list[Dim | None]] | None:
    """For each axis of each result: a size that holds both branches', or None if they agree."""
    programs = [trace_closure("If", branch).program for branch in branches]
    inner, rooms = frozenset().union(*(x.bound for x in programs)), []
    for (a, _), (b, _) in zip(*(x.results for x in programs), strict=False):
        bounds = [[find_worst(n, 0, inner) for n in shape] for shape in (a, b)]
        if len(a) != len(b) or math.inf in (*bounds[0], *bounds[1]):
            return None
        axes = zip(a, b, *bounds, strict=True)
        rooms.append(
            [None if m == n == most else greatest(most, other) for m, n, most, other in axes]
        )
    return rooms


def _pad_results(branch: Any, rooms: Any) -> list[Any]:
    """Each with its own sizes, on the axes that are padded."""
    found = []
    for x, room in zip(map(node_of, branch()), rooms, strict=False):
        pairs = list(zip(x.shape, room, strict=True))
        padded = update(
            zeros(tuple(n if r is None else r for n, r in pairs), x.dtype), x, whole(x.shape)
        )
        found.append(
            (wrap(padded), [None if r is None else wrap(constant(n, int64)) for n, r in pairs])
        )
    return found


def _cut_back(x: Tensor, sizes: list[Tensor | None]) -> Tensor:
    pairs = zip((node := node_of(x)).shape, sizes, strict=True)
    shape = tuple(most if n is None else known_size(node_of(n), most) for most, n in pairs)
    return wrap(slice_(node, whole(shape)))


class _MayStopError(Exception):
    """The body of a loop does not always say to go on."""


def _is_abstract() -> bool:
    scope = tracing.scope
    while scope and scope.concrete:
        scope = scope.parent
    return scope is not None


@lowers("Loop")
def loop(limit: Unread = None, test: Unread = None, *initial: Any, body: Any) -> tuple[Any, ...]:
    most, goes, count = _scalar(limit, _ENDLESS), _scalar(test, True), len(initial)

    def step(index: Any, state: list[Any]) -> tuple[Any, list[Any], list[Tensor]]:
        """Whether to go on, the next state, and the rows to stack."""
        again, *results = body(index, np.array(True), *state)
        is_ignored = test is None and limit is not None  # a plain for loop
        return is_ignored or _scalar(again), results[:count], tensors(results[count:])

    types = body.graph.types[1 + count :]
    if not _is_abstract():
        return _unroll(step, most, goes, list(initial), types)
    try:
        return _compile_loop(step, most, goes, tensors(list(initial)), bool(types))
    except (TypeError, ValueError):  # such as a sequence that grows, or an axis that is the index
        if type(most) is not int or most >= _ENDLESS or isinstance(goes, Tensor):
            raise
        return _unroll(step, most, goes, list(initial), types)


def _unroll(step: Any, most: int, goes: Any, state: list[Any], types: list[Any]) -> tuple[Any, ...]:
    rows: list[list[Tensor]] = []
    while goes and (len(rows) < most or most >= _ENDLESS):
        goes, state, row = step(np.array(len(rows), np.int64), state)
        rows.append(row)
    if rows:
        return *state, *map(pb.stack, zip(*rows, strict=True))
    empty = [Declared(declared) for declared in types]
    shapes = ([n if type(n) is int else 0 for n in x.shape or ()] for x in empty)
    return *state, *(pb.zeros((0, *s), x.dtype) for s, x in zip(shapes, empty, strict=True))


def _compile_loop(
    step: Any, most: Any, goes: Any, state: list[Any], stacks: bool
) -> tuple[Any, ...]:
    is_counted = not isinstance(most, Tensor) and most != _ENDLESS and goes is True
    if is_counted and not (type(most) is int and most > _ENDLESS):
        try:
            return _scan_loop(step, most, state)
        except _MayStopError:
            pass

    def advance(carry: Any) -> Any:
        index, _, state, stacked = carry
        goes, state, row = step(index, state)
        stacked = [pb.concat([old, new[None]]) for old, new in zip(stacked, row, strict=True)]
        return index + 1, pb.asarray(goes), tensors(state), stacked

    # How many rows there are depends on data, so they are a carry that grows.
    row = pb.scan(lambda c, i: (c, step(i, c)[2]), state, pb.arange(0))[1] if stacks else []
    start = pb.asarray(0), pb.asarray(goes), state, row
    _, _, state, stacked = pb.while_loop(lambda c: c[1] & (c[0] < most), advance, start)
    return *state, *stacked


def _scan_loop(step: Any, count: Dim, state: list[Any]) -> tuple[Any, ...]:
    def advance(state: list[Any], index: Tensor) -> Any:
        goes, state, row = step(index, state)
        if goes is not True:
            raise _MayStopError
        return tensors(state), row

    state, stacked = pb.scan(advance, state, pb.arange(count))
    return *state, *stacked


@lowers("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Flag | None = None,
    scan_output_axes: Any = None,
    scan_output_directions: Flag | None = None,
) -> tuple[Any, ...]:
    count = len(inputs) - num_scan_inputs

    def advance(state: list[Tensor], row: list[Tensor]) -> Any:
        results = tensors(body(*state, *row))
        return results[:count], results[count:]

    xs = _zip_settings(inputs[count:], scan_input_axes, scan_input_directions)
    xs = [pb.moveaxis(pb.flip(x, axis) if back else x, axis, 0) for x, axis, back in xs]
    state, stacked = pb.scan(advance, list(inputs[:count]), xs)
    ys = _zip_settings(stacked, scan_output_axes, scan_output_directions)
    return *state, *(pb.moveaxis(y[::-1] if back else y, 0, axis) for y, axis, back in ys)


def _zip_settings(xs: Any, axes: Any, directions: Any) -> Any:
    return zip(xs, axes or [0] * len(xs), directions or [0] * len(xs), strict=True)

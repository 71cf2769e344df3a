"""The rewrite rules for the bodies of loops. None changes a bit of the result."""

import operator
from collections.abc import Sequence
from typing import Any

from pullback._ir.node import Node, constant
from pullback._ir.rewrite import Rule
from pullback._ir.sizes import Dim, size_hint, surely_at_most
from pullback._loops import tuning
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import check_index, gather, may_repeat, scatter, size_in
from pullback._primitives.views import (
    Window,
    are_apart,
    is_blank,
    reshape,
    slice_,
    update,
    whole,
)
from pullback._support.dtypes import KIND, bool_, int64

_ARITHMETIC = {ops.add: operator.add, ops.subtract: operator.sub, ops.multiply: operator.mul}
LARGEST_FACTOR = 1 << 24  # so that a size never wraps round, as an int64 may


def _fold_sizes(n: Node) -> Dim | None:
    a, b = map(size_in, n.inputs)
    if a is None or b is None or (n.op is ops.multiply and int not in (type(a), type(b))):
        return None
    result = _ARITHMETIC[n.op](a, b)  # type: ignore[index]
    factors = [result] if type(result) is int else result.terms.values()
    return result if max(map(abs, factors)) < LARGEST_FACTOR else None


def _decide(n: Node) -> bool | None:
    a, b = map(size_in, n.inputs)
    if a is None or b is None:
        return None
    a += n.op is ops.less
    return True if surely_at_most(a, b) else False if surely_at_most(b + 1, a) else None


def _is_in_range(n: Node, index: Node) -> bool:
    size = size_in(index)
    return size is not None and surely_at_most(0, size) and surely_at_most(size + 1, n.params[0])


def _find_window(x: Node, indices: Sequence[Node], axes: Sequence[int]) -> Window | None:
    window = list(whole(x.shape))
    for axis, start in zip(axes, map(size_in, indices), strict=True):
        if start is None or not (
            surely_at_most(0, start) and surely_at_most(start + 1, x.shape[axis])
        ):
            return None
        window[axis] = start, 1, 1
    return tuple(window)


def _as_slice(n: Node, x: Node) -> Node:
    return reshape(slice_(x, _find_window(x, n.inputs[1:], n.params[0]) or ()), n.shape)


def _as_update(n: Node, x: Node, new: Node) -> Node:
    window, combine = _find_window(x, n.inputs[2:], n.params[0]) or (), n.params[1]
    new = reshape(new, (count for _, _, count in window))
    return update(x, combine(slice_(x, window), new) if combine else new, window)


def _find_written(n: Node, x: Node) -> Node | None:
    """The value that a recent update put where the slice `n` reads, if it fits in registers."""
    if size_hint(n.size) > tuning.MAX_REGISTERS:
        return None
    for _ in range(tuning.MAX_PIECES):
        if x.op is not update or x.params == n.params:
            break
        if not are_apart(n.params[0], x.params[0]):
            return None
        x = x.inputs[0]
    return x.inputs[1] if x.op is update and x.params == n.params else None


def _reads_back(n: Node, x: Node) -> bool:
    same = x.op is scatter and x.params == (*n.params, None) and x.inputs[2:] == n.inputs[1:]
    return same and not may_repeat(n.inputs[1:])


def _skip_padding(n: Node, x: Node, padded: Node) -> Node:
    (first, *_), (inner,) = n.params[0], padded.params
    return update(x, reshape(padded.inputs[1], (1, *padded.inputs[1].shape)), (first, *inner))


def _stacks_padding(n: Node, x: Node, padded: Node) -> Any:
    is_row = x.ndim and n.params[0][0][2] == 1
    is_row = is_row and n.params[0][1:] == whole(padded.shape) == whole(x.shape[1:])
    return is_row and padded.op is update and is_blank(padded.inputs[0])


def _find_shift(n: Node, x: Node, y: Node) -> int:
    """The power of two that one integer is divided by, or 0."""
    if n.shape or KIND[n.dtype] not in "iu" or y.value is None:
        return 0
    return int(y.value).bit_length() - 1 if y.value > 0 and int(y.value).bit_count() == 1 else 0


LOOP_RULES = [
    Rule(
        "divide by a shift",
        (ops.floor_divide, "x", "y"),
        lambda n, x, y: ops.right_shift(x, _find_shift(n, x, y)),
        _find_shift,
    ),
    Rule(
        "a remainder by a mask",
        (ops.remainder, "x", "y"),
        lambda n, x, y: ops.bitwise_and(x, int(y.value) - 1),
        _find_shift,
    ),
    *(
        Rule(
            "arithmetic on counters",
            (op,),
            lambda n: constant(_fold_sizes(n), int64),
            lambda n: _fold_sizes(n) is not None,
        )
        for op in _ARITHMETIC
    ),
    *(
        Rule(
            "compare counters",
            (op,),
            lambda n: constant(_decide(n), bool_),
            lambda n: _decide(n) is not None,
        )
        for op in (ops.less, ops.less_equal)
    ),
    Rule("a counter in range", (check_index, "i"), lambda n, i: i, _is_in_range),
    Rule(
        "read at a counter",
        (gather, "x"),
        _as_slice,
        lambda n, x: _find_window(x, n.inputs[1:], n.params[0]),
    ),
    Rule(
        "write at a counter",
        (scatter, "x", "new"),
        _as_update,
        lambda n, x, new: _find_window(x, n.inputs[2:], n.params[0]),
    ),
    Rule("read what was just written", (slice_, "x"), _find_written, _find_written),  # type: ignore[arg-type]
    Rule("read what was just written", (gather, "x"), lambda n, x: x.inputs[1], _reads_back),
    Rule("stack without padding", (update, "x", (reshape, "y")), _skip_padding, _stacks_padding),
]

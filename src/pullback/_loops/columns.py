"""Rewrite rules for the columns of a last axis: `x[..., i]` if it is short, or `x[..., i::k]`.

The gradient of a function of them adds to one column after another, and each such update would be
a strided pass over memory. As a concatenation, they fuse.
"""

from pullback._ir.node import INPUT, Node
from pullback._ir.rewrite import Rule
from pullback._loops import tuning
from pullback._primitives.views import Window, along, concat, reshape, slice_, update


def _list_windows(x: Node, window: Window) -> list[Window]:
    """Those of all the columns, if `window` is one of them."""
    if not window or (x.ndim == 1 and window[-1][2] == 1):
        return []
    (_, step, count), size = window[-1], x.shape[-1]
    width = size if count == 1 else step
    if type(width) is not int or not 1 < width <= tuning.MAX_COLUMNS or width * count != size:
        return []
    windows = [along(x.shape, x.ndim - 1, at, count, step) for at in range(width)]
    return windows if window in windows else []


def _is_stack(x: Node, width: int) -> bool:
    is_joined = x.op is concat and x.params[0] == x.ndim - 1
    return is_joined and [piece.shape[-1] for piece in x.inputs] == [1] * width


def _trace_columns(x: Node, window: Window) -> tuple[dict[Window, Node], Node]:
    """The latest value of each column that was written, and the tensor that has the others.

    Updates of an input are left alone, since they may be in place.
    """
    windows, columns, base = _list_windows(x, window), dict[Window, Node](), x
    for _ in range(2 * len(windows)):  # a longer chain is not worth a search
        if base.op is not update or base.params[0] not in windows:
            break
        columns.setdefault(base.params[0], base.inputs[1])
        base = base.inputs[0]
    stack = base.inputs[0] if base.op is reshape else base
    if _is_stack(stack, len(windows)):
        columns = dict(zip(windows, stack.inputs, strict=True)) | columns
    return ({}, x) if base.op is INPUT else (columns, base)


def _read_column(n: Node, x: Node) -> Node:
    columns, base = _trace_columns(x, *n.params)
    return reshape(columns.get(n.params[0]) or slice_(base, *n.params), n.shape)


def _reads_column(n: Node, x: Node) -> bool:
    return x.op in (update, concat, reshape) and bool(_trace_columns(x, *n.params)[0])


def _join_columns(n: Node, x: Node, new: Node) -> Node:
    columns = _trace_columns(n, *n.params)[0]
    shape = new.shape if new.shape[-1] == 1 else (*new.shape, 1)
    pieces = [reshape(columns[window], shape) for window in _list_windows(n, *n.params)]
    return reshape(concat(pieces, len(shape) - 1), n.shape)


def _has_every_column(n: Node, x: Node, new: Node) -> bool:
    return 0 < len(_trace_columns(n, *n.params)[0]) == len(_list_windows(n, *n.params))


COLUMNS = [
    Rule("read a column", (slice_, "x"), _read_column, _reads_column),
    Rule("update every column", (update, "x", "new"), _join_columns, _has_every_column),
]
